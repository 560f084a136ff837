"""Real ranks on loopback, each in a process of its own, with the environment that torchrun gives."""

import os
import pickle
import socket
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path

import torch
from jobs import finish, start

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def as_rank(rank, size, port, answer, work, arguments, options):
    os.environ.update(LOOPBACK, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), MASTER_PORT=str(port))
    torch.set_num_threads(1)
    try:
        result = work(*arguments, **options)
    except Exception as error:
        traceback.print_exc()
        result = error
    answer.write_bytes(pickle.dumps(result))


@contextmanager
def launched(size, work, *arguments, **options):
    """The ranks' processes, and a function that waits for what each returned or raised, or else its exit status."""
    with tempfile.TemporaryDirectory() as folder:
        port, answers = free_port(), [Path(folder, str(rank)) for rank in range(size)]
        ranks = [start(as_rank, rank, size, port, answers[rank], work, arguments, options) for rank in range(size)]

        def results():
            statuses = [finish(rank) for rank in ranks]
            return [status or pickle.loads(path.read_bytes()) for status, path in zip(statuses, answers, strict=True)]

        try:
            yield ranks, results
        finally:
            for rank in ranks:
                rank.kill()


def on_ranks(size, work, *arguments, **options):
    with launched(size, work, *arguments, **options) as (_, results):
        return results()
