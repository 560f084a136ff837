"""The time of `Trainer(...).fit()` with its defaults, and of other libraries' loops, as ratios to a bare loop.

It uses a GPU if there is one. `--steps 3` only shows that everything runs.
"""

import argparse
import itertools
import logging
import statistics
import tempfile
import time
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainlab as tl
from trainlab.loop.losses import as_loss

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass
class Workload:
    model: nn.Module
    loss_fn: Any
    data: Any
    batch_size: int
    precision: str = "fp32"
    optimizer: Any = None
    workers: int = 0

    def __post_init__(self):
        self.model.to(DEVICE)
        self.optimizer = self.optimizer or torch.optim.Adam(self.model.parameters())

    def loader(self):
        options = {"num_workers": self.workers, "pin_memory": DEVICE.type == "cuda"}
        return DataLoader(self.data, self.batch_size, shuffle=True, **options)


def tiny_mlp():
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 8))
    return Workload(model, nn.MSELoss(), TensorDataset(torch.randn(32_000, 64), torch.randn(32_000, 8)), 32)


def denoiser(workers=0):
    config = tl.recipe("denoise", metrics=[]).config
    return Workload(config.model, config.loss_fn, config.train, config.batch_size, "fp32", config.optimizer, workers)


class Generated(torch.utils.data.Dataset):
    """An ordinary dataset, whose samples are fetched one at a time."""

    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return self.inputs[index % len(self.inputs)], self.targets[index % len(self.inputs)]


def convolutions(width=16, frames=200, precision="fp32"):
    blocks = [(nn.Conv1d(width, width, 3, padding=1), nn.BatchNorm1d(width), nn.ReLU()) for _ in range(50)]
    model = nn.Sequential(*itertools.chain(*blocks), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, 10))
    data = Generated(torch.randn(64, width, frames), torch.randint(10, (64,)))
    return Workload(model, nn.CrossEntropyLoss(), data, 32, precision)


def transformer(width=64, frames=64, precision="fp32"):
    layer = nn.TransformerEncoderLayer(width, max(width // 64, 2), 4 * width, batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
    model = nn.Sequential(nn.Linear(80, width), encoder, nn.Linear(width, 80))
    return Workload(model, nn.L1Loss(), Generated(*torch.randn(2, 64, frames, 80)), 16, precision)


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lstm, self.head = nn.LSTM(80, width, 3, batch_first=True, dropout=0.1), nn.Linear(width, 80)

    def forward(self, inputs):
        return self.head(self.lstm(inputs)[0])


def lstm(width=512, frames=200):
    return Workload(Recurrent(width), nn.L1Loss(), Generated(*torch.randn(2, 64, frames, 80)), 32)


def batches(loader, steps):
    return itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps)


def bare(work, steps):
    """It reads no number back, so on a GPU it never waits."""
    for batch in batches(work.loader(), steps):
        inputs, target = (part.to(DEVICE, non_blocking=True) for part in batch)
        if work.precision == "bf16":
            with torch.autocast(DEVICE.type, torch.bfloat16):
                output = work.model(inputs).float()
        else:
            output = work.model(inputs)
        loss = work.loss_fn(output, target)
        work.optimizer.zero_grad()
        (as_loss(loss).objective() if isinstance(loss, dict) else loss).backward()
        work.optimizer.step()


def with_trainlab(work, steps, **options):
    with tempfile.TemporaryDirectory() as folder:
        options |= {"train": work.data, "batch_size": work.batch_size, "precision": work.precision}
        options |= {"num_workers": work.workers, "run_dir": folder, "progress": False}
        tl.Trainer(work.model, work.loss_fn, work.optimizer, **options).fit(steps=steps)


def with_lightning(work, steps):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch, number):
            self.log("loss", loss := work.loss_fn(self.model(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return work.optimizer

    (module := Module()).model = work.model
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_steps=steps, accelerator=DEVICE.type, default_root_dir=folder, **quiet)
        trainer.fit(module, work.loader())


def with_accelerate(work, steps):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(work.model, work.optimizer, work.loader())
    for inputs, target in batches(loader, steps):
        loss = work.loss_fn(model(inputs), target)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()


def with_ignite(work, steps):
    import ignite.engine

    engine = ignite.engine.create_supervised_trainer(work.model, work.optimizer, work.loss_fn)
    engine.run(work.loader(), max_epochs=1, epoch_length=steps)


def now():
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter()


def seconds(loop, make, steps):
    """The seconds of the whole call, and those of one step once the first tenth are over."""
    torch.manual_seed(0)
    work, numbers, marks, first = make(), itertools.count(1), [], max(steps // 10, 1)
    work.optimizer.register_step_post_hook(lambda *_: marks.append(now()) if next(numbers) in (first, steps) else None)
    started = now()
    loop(work, steps)
    return now() - started, (marks[1] - marks[0]) / (steps - first)


def compare(name, make, steps, loops, rounds):
    """Each loop is timed between two bare ones, and compared with their mean."""
    for loop in [*loops, bare]:
        seconds(loop, make, min(steps, 5))
    bares, timings = [seconds(bare, make, steps)], {loop: [] for loop in loops}
    for loop in loops * rounds:
        whole, step = seconds(loop, make, steps)
        bares.append(seconds(bare, make, steps))
        bare_whole, bare_step = map(statistics.mean, zip(*bares[-2:], strict=True))
        timings[loop].append((step / bare_step, whole / bare_whole))
    bare_ms = 1000 * statistics.median(step for _, step in bares)
    for loop, ratios in timings.items():
        step, whole = zip(*ratios, strict=True)
        print(
            f"| {name} | {loop.__name__.removeprefix('with_')} | {bare_ms:.3g} ms | {statistics.median(step):.2f}× "
            f"({min(step):.2f} to {max(step):.2f}) | {statistics.median(whole):.2f}× of {steps:,} steps |",
            flush=True,
        )


ON_CPU = [
    ("A tiny MLP", tiny_mlp, 3000, [with_trainlab], 7),
    ("A tiny MLP", tiny_mlp, 3000, [with_lightning, with_accelerate, with_ignite], 3),
    ("The denoiser", denoiser, 100, [with_trainlab], 3),
]
ON_GPU = [
    ("A tiny MLP", tiny_mlp, 1000),
    ("50 narrow convolutions with BatchNorm", convolutions, 120),
    ("A narrow transformer of 12 layers", transformer, 120),
    ("The denoiser", denoiser, 120),
    ("An LSTM of 3 layers of 512, with dropout", lstm, 120),
    ("50 convolutions of 512 channels, in bf16", lambda: convolutions(512, 500, "bf16"), 60),
    ("A transformer of 85M parameters, in bf16", lambda: transformer(768, 750, "bf16"), 60),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="take this many steps of the first four GPU workloads, once")
    brief = parser.parse_args().steps
    print(f"{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'CPU'}, torch {torch.__version__}\n")
    print("| Workload | Loop | A bare step | A step ÷ a bare one | The whole call |\n|---|---|---|---|---|")
    if brief:
        rows = [(name, make, brief, [with_trainlab], 1) for name, make, _ in ON_GPU[:4]]
    else:
        rows = [(*row, [with_trainlab], 3) for row in ON_GPU] if DEVICE.type == "cuda" else ON_CPU
    for row in rows:
        compare(*row)


if __name__ == "__main__":
    main()
