"""trainlab trains other people's code as a plain loop does. See `differential.py` for the checks."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import with_data
import with_layers
import with_timm
import with_transformers
from differential import CHECKS, run_check


@pytest.fixture(scope="module")
def other_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


# The checks of one set-up share a run, so they go to one worker.
GROUPED = [
    pytest.param(setup, marks=pytest.mark.xdist_group(setup.__name__))
    for setup in [*with_transformers.SETUPS, *with_layers.SETUPS, *with_data.SETUPS]
]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("setup", GROUPED)
def test_library(setup, check, tmp_path):
    run_check(check, setup, tmp_path)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("setup", with_timm.SETUPS)
def test_timm(setup, check, tmp_path, other_process):
    other_process.submit(run_check, check, setup, tmp_path).result()
