import os

import pytest

# Threads that spin while they wait make small models crawl on a busy machine.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpus"):
        import torch

        if torch.cuda.device_count() < mark.args[0]:
            pytest.skip(f"needs {mark.args[0]} CUDA devices")
