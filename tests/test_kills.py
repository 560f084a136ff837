"""SIGKILLs at random moments of training, validating, saving and rolling back. `KILLS=200 pytest -s` makes more."""

import itertools
import os
import random
import signal
import time
from collections import Counter

from jobs import assert_same_run, finish, processes, start, train

from trainlab.loop.step import TrainStep
from trainlab.loop.validation import Validator
from trainlab.store import writer
from trainlab.trainer.commands import Commands

ACTIVITIES = {
    "training": (TrainStep, "take", 12),
    "validating": (Validator, "validate", 1),
    "saving": (writer, "write_checkpoint", 3),
    "rolling back": (Commands, "rollback", 1),
}


def train_and_tell(run_dir, inside, wanted, turn, begun):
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
    train(run_dir, faults=True)


def test_every_run_finishes_with_the_same_bits(tmp_path):
    assert finish(start(train, tmp_path / "unbroken", faults=True)) == 0
    chance, kills, struck, runs = random.Random(0), 0, Counter(), 0
    for wanted in itertools.cycle(ACTIVITIES):
        inside, (heard, begun) = processes.RawArray("b", len(ACTIVITIES)), processes.Pipe(duplex=False)
        enough = kills == int(os.environ.get("KILLS", 8))
        turn = 0 if enough else chance.randint(1, ACTIVITIES[wanted][2])
        process = start(train_and_tell, tmp_path / str(runs), inside, wanted, turn, begun)
        while process.is_alive() and not heard.poll(0.05):
            pass
        time.sleep(chance.expovariate(1 / 0.005))
        process.kill()
        if (status := finish(process)) == -signal.SIGKILL:
            kills += 1
            struck.update([name for name, flag in zip(ACTIVITIES, inside, strict=True) if flag] or ["in between"])
            continue
        assert status == 0
        assert_same_run(tmp_path / str(runs), tmp_path / "unbroken")
        runs += 1
        if enough:
            break
    print(f"{kills} kills in {runs} runs struck: {dict(struck)}")
