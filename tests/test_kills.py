"""SIGKILLs at random moments of training, validating, saving and rolling back. `KILLS=1000 pytest -s` makes more."""

import functools
import itertools
import os
import random
import shutil
import signal
import time
from collections import Counter

from jobs import assert_same_run, finish, processes, start, train
from test_state import BUILDS, built

from trainlab.evaluation.validation import Validator
from trainlab.store import writer
from trainlab.trainer.engine import Engine
from trainlab.trainer.steering.commands import Commands

ACTIVITIES = {
    "training": (Engine, "_take_step", 12),
    "validating": (Validator, "validate", 1),
    "saving": (writer, "write_checkpoint", 3),
    "rolling back": (Commands, "rollback", 1),
}


def with_incidents(run_dir):
    train(run_dir, faults=True)


def with_state(build, run_dir):
    built(build, run_dir).configure(checkpoint_every="3 steps").fit(8)


JOBS = [with_incidents, *(functools.partial(with_state, build) for build in BUILDS)]


def train_and_tell(job, run_dir, inside, wanted, turn, begun):
    """Keeps a flag in `inside` for each activity, and sets `begun` when the wanted one begins for the nth time."""

    def telling(number, name, function):
        turns = itertools.count(1)

        def told(*arguments, **options):
            inside[number] = True
            if name == wanted and next(turns) == turn:
                begun.send(None)
            try:
                return function(*arguments, **options)
            finally:
                inside[number] = False

        return told

    for number, (name, (owner, method, _)) in enumerate(ACTIVITIES.items()):
        setattr(owner, method, telling(number, name, getattr(owner, method)))
    job(run_dir)


def killed_until_done(job, run_dir, chance, struck, most):
    """Run a job until it finishes, and kill it up to `most` times. Returns how many times that was."""
    for kills in itertools.count():
        possible = [name for name in reversed(ACTIVITIES) if job is with_incidents or name != "rolling back"]
        wanted = next((name for name in possible if not struck[name]), None) or chance.choice(possible)
        inside, (heard, begun) = processes.RawArray("b", len(ACTIVITIES)), processes.Pipe(duplex=False)
        turn = 0 if kills == most else chance.randint(1, ACTIVITIES[wanted][2])
        process = start(train_and_tell, job, run_dir, inside, wanted, turn, begun)
        while process.is_alive() and not heard.poll(0.05):
            pass
        time.sleep(chance.expovariate(1 / 0.005))
        process.kill()
        if (status := finish(process)) != -signal.SIGKILL:
            assert status == 0
            return kills
        struck.update([name for name, flag in zip(ACTIVITIES, inside, strict=True) if flag] or ["in between"])


def test_every_run_finishes_with_the_same_bits(tmp_path):
    chance, struck, kills = random.Random(0), Counter(), Counter()
    wanted = int(os.environ.get("KILLS", 2 * len(JOBS)))
    share = min(max(wanted // len(JOBS), 1), 10)
    for run in range(wanted + 10 * len(JOBS)):
        unreached = [number for number in range(len(JOBS)) if not kills[number]]
        if kills.total() < wanted:
            number = run % len(JOBS)
        elif unreached or not struck.keys() >= ACTIVITIES.keys():  # A kill may come too late for what it was aimed at.
            number = min(unreached, default=0)
        else:
            break
        if not (unbroken := tmp_path / f"unbroken {number}").exists():
            assert finish(start(JOBS[number], unbroken)) == 0
        kills[number] += killed_until_done(JOBS[number], tmp_path / str(run), chance, struck, share)
        assert_same_run(tmp_path / str(run), unbroken)
        shutil.rmtree(tmp_path / str(run))
    print(f"{kills.total()} kills in {run} runs struck: {dict(struck)}")
    assert kills.total() >= wanted and all(kills[number] for number in range(len(JOBS)))
    assert struck.keys() >= ACTIVITIES.keys()
