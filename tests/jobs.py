"""Training jobs for the tests that need a process of their own, and a way to start them that skips importing torch."""

import os
import random
import signal
import time

import numpy as np
import torch
from forking import in_child, processes
from torch import nn

import trainlab as tl


class Augmented:
    """Draws from all three generators, and sums enough numbers for the thread count to show."""

    def __init__(self, size, faults=False):
        self.inputs, self.faults = torch.randn(size, 6, generator=torch.Generator().manual_seed(size)), faults

    def __len__(self):
        return len(self.inputs)

    def sample_id(self, index):
        return f"{len(self)}/{index}.wav"

    def __getitem__(self, index):
        noise = torch.randn(40_000).mean() + 0.1 * np.random.randn() + random.gauss(0, 0.1)
        inputs, target = self.inputs[index] + noise, self.inputs[index, :2] * 2
        if self.faults and index == 3:
            inputs = inputs * torch.nan
        return inputs, target + 500 * (self.faults and index == 11 and self.epoch >= 2)

    def set_epoch(self, epoch):
        self.epoch = epoch


class Count(tl.Plugin):
    seen = 0

    def on_step(self, training, step):
        self.seen += step.size
        tl.log("seen", self.seen)


class At(tl.Plugin):
    """Calls a function after one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, training, step):
        if step.number == self.step:
            self.action()


def trainer_for(run_dir, faults=False, plugins=(), **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    schedulers = [
        tl.Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)),
        torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.3),
    ]
    defaults = {
        "train": Augmented(46, faults),
        "valid": Augmented(9),
        "batch_size": 2,
        "accumulate": 2,
        "scheduler": schedulers,
        "ema": 0.9,
        "clip_norm": 5.0,
        "checkpoint_every": tl.steps(5),
        "guard": tl.Guard(on_spike="rollback" if faults else "record"),
        "plugins": [Count(), *plugins],
        "progress": False,
    }
    return tl.Trainer(model, nn.MSELoss(), optimizer, run_dir=run_dir, **defaults | options)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def train(run_dir, epochs=5, ready=None, kill_at_step=None, kill_at_flush=None, hang_at_step=None, **options):
    """Train in a process group of its own, and perhaps die by SIGKILL at a step or inside the nth flush to the disk."""
    os.setsid()
    if kill_at_flush is not None:
        countdown, fsync = iter(range(kill_at_flush, -(10**9), -1)), os.fsync
        os.fsync = lambda descriptor: die() if next(countdown) == 0 else fsync(descriptor)
    plugins = [At(kill_at_step, die), At(hang_at_step, lambda: time.sleep(600)), At(None, None)]
    if ready is not None:
        event, step = ready
        plugins.insert(0, plugins.pop())
        plugins[0].step, plugins[0].action = step, event.set
    trainer_for(run_dir, plugins=plugins, **options).fit(epochs)


def start(target, *arguments, **options):
    process = processes.Process(target=in_child, args=(target, arguments, options))
    process.start()
    return process


def finish(process):
    process.join(300)
    if process.is_alive():
        process.kill()
        raise TimeoutError("the job hung")
    return process.exitcode


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_same_run(first, second):
    first, second = tl.Run.open(first), tl.Run.open(second)
    for checkpoint, averaged in [("latest", False), ("latest", True), ("best", True)]:
        torch.testing.assert_close(
            first.weights(checkpoint, averaged), second.weights(checkpoint, averaged), atol=0, rtol=0
        )
    assert first.history().equals(second.history())
    assert first.incidents().equals(second.incidents())
    losses = [run.sample_losses().astype({"set": str, "sample": str}) for run in (first, second)]
    assert losses[0].equals(losses[1])
