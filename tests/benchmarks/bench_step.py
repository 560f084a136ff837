"""The time of `Trainer(...).fit()` with its defaults, as a ratio to a bare PyTorch loop in the same process."""

import itertools
import statistics
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainlab as tl
from trainlab.loop.losses import as_loss


def small_network():
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 8))
    data = TensorDataset(torch.randn(32_000, 64), torch.randn(32_000, 8))
    return model, nn.MSELoss(), torch.optim.Adam(model.parameters()), data, 32


def denoiser():
    setup = tl.recipe("denoise", metrics=[]).setup
    return setup.model, setup.loss_fn, setup.optimizer, setup.train, setup.batch_size


def bare(model, loss_fn, optimizer, data, batch_size, steps):
    epochs = itertools.chain.from_iterable(itertools.repeat(DataLoader(data, batch_size, shuffle=True)))
    for inputs, target in itertools.islice(epochs, steps):
        loss = loss_fn(model(inputs), target)
        optimizer.zero_grad()
        (as_loss(loss).objective() if isinstance(loss, dict) else loss).backward()
        optimizer.step()


def with_trainer(model, loss_fn, optimizer, data, batch_size, steps):
    with tempfile.TemporaryDirectory() as folder:
        options = {"train": data, "batch_size": batch_size, "run_dir": folder, "progress": False}
        tl.Trainer(model, loss_fn, optimizer, **options).fit(steps=steps)


def seconds(loop, make, steps):
    torch.manual_seed(0)
    parts = make()
    started = time.perf_counter()
    loop(*parts, steps)
    return time.perf_counter() - started


def main():
    for make, steps, rounds in [(small_network, 3000, 5), (denoiser, 56, 3)]:
        seconds(with_trainer, make, 5)
        pairs = [(seconds(with_trainer, make, steps), seconds(bare, make, steps)) for _ in range(rounds)]
        ratios = sorted(ours / theirs for ours, theirs in pairs)
        step = 1000 * statistics.median(theirs for _, theirs in pairs) / steps
        print(
            f"{make.__name__}: {ratios[rounds // 2]:.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f}) of {step:.3g} ms a step"
        )


if __name__ == "__main__":
    main()
