"""Run each notebook's test cells in the namespace of the module that it exports, so that coverage sees the package.

`nbdev_test` runs a notebook's own copy of the code, which leaves the package's coverage at zero.
"""

import importlib
import multiprocessing
import os
import re
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from execnb.nbio import read_nb
from execnb.shell import CaptureShell

NOTEBOOKS = Path(__file__).parent.parent / "nbs"


def failure(path):
    os.chdir(path.parent)
    os.environ["IN_TEST"] = "1"  # as nbdev_test sets it
    cells, shell = [cell for cell in read_nb(path).cells if cell.cell_type == "code"], CaptureShell(path)
    for name in re.findall(r"^# \| default_exp (\S+)", "\n".join(cell.source for cell in cells), re.MULTILINE):
        module = sys.modules["cells"] = importlib.import_module(f"trainlab.{name}")
        module.__name__ = "cells"  # so that trainlab takes what the cells define for a user's code
        shell.init_create_namespaces(module)
        shell.init_user_ns()
    for cell in cells:
        if not re.search(r"^# \| (export|notest)", cell.source, re.MULTILINE):
            shell.cell(cell)
            if shell.exc:
                return f"{path}:\n{''.join(traceback.format_exception(shell.exc))}"


def main():
    paths = [Path(name).absolute() for name in sys.argv[1:]] or sorted(NOTEBOOKS.rglob("[!.]*.ipynb"))
    (processes := multiprocessing.get_context("forkserver")).set_forkserver_preload(["torch._dynamo", "pandas"])
    with ProcessPoolExecutor(2, processes, max_tasks_per_child=1) as pool:
        sys.exit("\n".join(filter(None, pool.map(failure, paths))) or 0)


if __name__ == "__main__":
    main()
