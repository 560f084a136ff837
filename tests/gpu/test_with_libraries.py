"""The comparisons of `libraries/differential.py`, on the GPU, for the libraries that are installed."""

import importlib

import pytest
from differential import CHECKS, run_check

pytestmark = pytest.mark.gpus(1)


def setups_in(module):
    try:
        return importlib.import_module(module).SETUPS
    except ModuleNotFoundError as error:
        return [pytest.param(None, id=module, marks=pytest.mark.skip(f"needs {error.name}"))]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("setup", [*setups_in("with_transformers"), *setups_in("with_layers")])
def test_library(setup, check, tmp_path):
    run_check(check, setup, tmp_path, "cuda")
