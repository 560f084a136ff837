"""The tests for a real GPU. Where there is none they run on the CPU, apart from those that are marked `gpus`."""

import os
import sys
from pathlib import Path

TESTS = Path(__file__).parent.parent
sys.path[:0] = [str(TESTS), str(TESTS / "libraries")]

# The plain loops here use the GPU before any Trainer is built, and cuBLAS reads this at its first call.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
