import os

# Threads that spin while they wait make small models crawl on a busy machine.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
