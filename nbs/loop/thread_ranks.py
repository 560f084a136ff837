"""Ranks as threads of one process, for the notebooks' examples. `tests/test_ranks.py` trains real processes."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor


def in_threads(kind, size, work):
    """What `work` gives or raises on each of `size` ranks. `kind` is the `Distributed` class."""
    barrier, messages = threading.Barrier(size, timeout=60), [None] * size

    class InThread(kind):
        def gather(self, own):
            messages[self.rank] = pickle.dumps(own)
            barrier.wait()
            heard = [pickle.loads(message) for message in messages]
            barrier.wait()
            return heard

        def broadcast(self, own):
            return self.gather(own)[0]

    def attempt(rank):
        try:
            return work(InThread(rank, size))
        except Exception as error:
            return error

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(attempt, range(size)))
