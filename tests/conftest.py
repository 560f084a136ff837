import gc
import os

import pytest
from forking import preload

# Threads that spin while they wait make small models crawl on a busy machine.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session", autouse=True)
def signing_key_outside_the_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


# These start first, so that no worker is left with one of them when the others have finished.
SLOWEST = ["browser", "browser_truth", "leaks", "docs", "steering", "kills", "ranks", "quantizers", "install"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give each worker whole files, which share their fixtures, unless a test names a smaller group."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    places = {f"test_{name}": place for place, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_collection_finish(session):
    preload()
    gc.freeze()  # Otherwise each full collection walks through every object of every library.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    import torch

    torch.manual_seed(0)  # Otherwise each Trainer would take a fresh seed.
    for mark in item.iter_markers("gpus"):
        if torch.cuda.device_count() < mark.args[0]:
            pytest.skip(f"needs {mark.args[0]} CUDA devices")


@pytest.fixture(scope="module")
def browser():
    from browser import CHROMIUM, chromium

    if not CHROMIUM:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("The browser tests need chromium on the PATH.")
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def lab_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def open_notebook(browser, lab_folder):
    from browser import Notebook, jupyterlab

    with jupyterlab(lab_folder) as address:
        yield lambda name, **options: Notebook(browser, address(name), **options)
