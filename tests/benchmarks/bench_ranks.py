"""The denoiser's throughput on two ranks of one thread each, beside one rank and beside a hand-written DDP loop."""

import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import trainlab as tl
from trainlab.loop.objective.losses import as_loss

sys.path.append(str(Path(__file__).parent.parent))
from ranks import on_ranks

BATCH, WARM, STEPS, ROUNDS = 32, 3, 20, 3


def parts():
    torch.manual_seed(0)
    setup = tl.recipe("denoise", metrics=[]).config
    return setup.model, setup.loss_fn, setup.optimizer, setup.train


class Clock(tl.Plugin):
    def __init__(self):
        self._times = []

    def on_step(self, training, step):
        self._times.append((time.perf_counter(), step.size))

    def samples_per_second(self):
        return sum(size for _, size in self._times[WARM:]) / (self._times[-1][0] - self._times[WARM - 1][0])


def with_trainer(folder, batch_size=BATCH):
    model, loss_fn, optimizer, data = parts()
    options = {"batch_size": batch_size, "drop_last": True, "run_dir": folder, "progress": False, "device": "cpu"}
    tl.Trainer(model, loss_fn, optimizer, train=data, plugins=[clock := Clock()], **options).fit(steps=WARM + STEPS)
    return clock.samples_per_second()


def apart(folder):
    """Half of the batch, with no word to the other process: the most that this machine could give two ranks."""
    rank, os.environ["WORLD_SIZE"] = os.environ.pop("RANK"), "1"
    return with_trainer(Path(folder, f"apart-{rank}"), BATCH // 2)


def by_hand():
    model, loss_fn, optimizer, data = parts()
    distributed.init_process_group("gloo")
    model, times = DistributedDataParallel(model), []
    loader = DataLoader(data, BATCH // 2, sampler=DistributedSampler(data), drop_last=True)
    for inputs, target in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), WARM + STEPS):
        optimizer.zero_grad()
        as_loss(loss_fn(model(inputs), target)).objective().backward()
        optimizer.step()
        times.append(time.perf_counter())
    distributed.destroy_process_group()
    return BATCH * STEPS / (times[-1] - times[WARM - 1])


def main():
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            one, two = (on_ranks(size, with_trainer, Path(folder, str(size)))[0] for size in (1, 2))
            ceiling = sum(on_ranks(2, apart, folder))
        rounds.append((two, two / one, two / on_ranks(2, by_hand)[0], ceiling / one))
    speed, gain, share, ceiling = map(statistics.median, zip(*rounds, strict=True))
    print(f"Two ranks, batch {BATCH}: {speed:.0f} samples/s, {gain:.2f}x one rank, {share:.1%} of a hand-written loop")
    print(f"Two processes that share nothing: {ceiling:.2f}x one rank")


if __name__ == "__main__":
    main()
