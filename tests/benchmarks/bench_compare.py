"""How long `tl.compare` takes to open 500 runs and show them. Give a folder to keep the runs for another time."""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import yaml
from torch import nn
from torch.utils.data import TensorDataset

import trainlab as tl
from trainlab.store.folder import RunFolder

RUNS, STEPS = 500, 1000


def trained(path):
    """A run with ten validations of 100 samples."""
    torch.manual_seed(0)
    inputs, model = torch.randn(500, 8), nn.Linear(8, 1)
    train, valid = (TensorDataset(part, part.sum(1, keepdim=True)) for part in inputs.split(400))
    metrics = {"error": lambda output, target: (output - target).abs().mean(1)}
    options = {"train": train, "valid": valid, "batch_size": 4, "metrics": metrics, "progress": False}
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    return tl.Trainer(model, nn.MSELoss(), optimizer, run_dir=path, **options).fit(steps=STEPS)


def write_runs(root):
    """Copies of one real run, each with a learning rate and a last training loss of its own."""
    first = trained(root / "run-0")
    options, position = first.options, first.folder.history.position()
    for number, value in enumerate(np.random.default_rng(0).uniform(size=RUNS - 1).tolist(), 1):
        copy = RunFolder(shutil.copytree(first.path, root / f"run-{number}"))
        options["trainer"]["optimizer.lr"] = value
        (copy.path / "options.yaml").write_text(yaml.safe_dump(options))
        copy.history.commit({"scalars": [(0, STEPS, position.epoch, position.seconds, "train/loss", value)]}, position)


def timed(label, work):
    cpu, wall = time.process_time(), time.perf_counter()
    result = work()
    print(f"{label}: {time.process_time() - cpu:.2f} CPU seconds, {time.perf_counter() - wall:.2f} on the clock")
    return result


def shown(root):
    """All that a cell does for its comparison: the live view, and the snapshot for the saved notebook."""
    comparison = tl.compare(root)
    comparison.refresh()
    comparison._still()
    assert not comparison.fault.blocks, comparison.fault.blocks
    return comparison


def main(root):
    if not (root / "run-0").exists():
        write_runs(root)
    timed("Importing the view", lambda: tl.compare(root / "run-0"))
    for _ in range(3):
        comparison = timed(f"Opening and showing {RUNS} runs of {STEPS:,} steps", lambda: shown(root))
    timed("Drawing them again", comparison.refresh)
    assert len(comparison.scores()) == comparison.options().loc["trainer.optimizer.lr"].nunique() == RUNS


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
