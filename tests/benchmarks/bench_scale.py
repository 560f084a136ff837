"""A million steps, and a million samples for ten epochs, each beside a tenth of that. It takes about ten minutes."""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import trainlab as tl


def parts(samples):
    torch.manual_seed(0)
    inputs, model = torch.randn(samples, 1), nn.Linear(1, 1)
    data = TensorDataset(inputs, 2 * inputs + 0.1 * torch.randn(samples, 1))
    return model, nn.MSELoss(), torch.optim.SGD(model.parameters(), 0.01), data


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


class Laps(tl.Plugin):
    """Times each 1,000 steps beside a fixed piece of work, which cancels the machine's drift."""

    def __init__(self):
        self._laps, self._since, self._model = [], time.process_time(), nn.Linear(1, 1)

    def on_step(self, training, step):
        if step.number % 1000 == 0:
            ended = time.process_time()
            for _ in range(100):
                self._model(torch.ones(1)).backward()
            took, self._since = ended - self._since, time.process_time()
            self._laps.append((took, self._since - ended, peak_mb()))

    def pace(self, laps):
        return sum(lap[0] for lap in laps) / sum(lap[1] for lap in laps)


def many_steps(steps=1_000_000):
    *setup, data = parts(8000)
    with tempfile.TemporaryDirectory() as folder:
        options = {"batch_size": 8, "plugins": [laps := Laps()], "progress": False, "device": "cpu", "threads": 1}
        run = tl.Trainer(*setup, train=data, run_dir=folder, **options).fit(steps=steps)
        started = time.perf_counter()
        assert tl.Trainer(*setup, train=data, run_dir=folder, **options).fit(steps=steps + 1).step == run.step
        resumed = time.perf_counter() - started
    first, last = laps._laps[: steps // 10_000], laps._laps[-steps // 10_000 :]
    print(
        f"{steps:,} steps: a step of the last tenth takes {laps.pace(last) / laps.pace(first):.2f}x one of the first; "
        f"peak memory {last[-1][2]:.0f} MB, and {first[-1][2]:.0f} after a tenth; resuming takes {resumed:.2f} s"
    )


def many_samples(samples):
    *setup, data = parts(samples)
    with tempfile.TemporaryDirectory() as folder:
        trainer = tl.Trainer(*setup, train=data, batch_size=256, run_dir=folder, progress=False, device="cpu")
        started = time.perf_counter()
        run = trainer.fit(epochs=10)
        step, memory = (time.perf_counter() - started) / run.step, peak_mb()
        disk = sum(path.stat().st_size for path in Path(folder).rglob("*")) / (10 * samples)
        started = time.perf_counter()
        assert len(run.suspects()) == samples
        print(
            f"{samples:,} samples for 10 epochs: {1000 * step:.2f} ms a step, peak memory {memory:.0f} MB, "
            f"{disk:.1f} bytes on disk per sample and epoch, suspects in {time.perf_counter() - started:.1f} s"
        )


def main():
    for work, size in [(many_samples, 100_000), (many_samples, 1_000_000), (many_steps, 1_000_000)]:
        process = multiprocessing.get_context("spawn").Process(target=work, args=[size])  # for a peak of its own
        process.start()
        process.join()
        assert process.exitcode == 0


if __name__ == "__main__":
    main()
