"""Processes for tests, forked from one server that has already imported the slow libraries."""

import gc
import multiprocessing
import sys

processes = multiprocessing.get_context("forkserver")


def preload():
    """Have the server import trainlab, and those slow libraries that this process has needed so far."""
    libraries = ["pytest", "hypothesis", "torchmetrics", "peft", "lightning", "trainlab.cli.app"]
    loaded = [name for name in libraries if name in sys.modules]
    processes.set_forkserver_preload(["torch._dynamo", "trainlab.trainer.api", *loaded])


def in_child(function, arguments, options):
    """Call a function as a script would: its own workers start in the platform's way, and not from another server."""
    gc.freeze()
    multiprocessing.set_start_method(None, force=True)
    return function(*arguments, **options)


preload()
