"""Small runs for the examples in this folder's notebooks."""

import time

import torch
from torch import nn

import trainlab as tl

HOSTILE = '<img src=x onerror="alert(1)">&$x$.wav'


class Tones(torch.utils.data.Dataset):
    """Half-second tones in noise. The sample at index 3 has a hostile name and, if `faulty`, an inverted target."""

    def __init__(self, size=16, faulty=False):
        self.size, self.faulty = size, faulty

    def __len__(self):
        return self.size

    def sample_id(self, index):
        return HOSTILE if index == 3 else f"tone-{index}.wav"

    def __getitem__(self, index):
        clean = 0.3 * torch.sin(torch.arange(4000) * (0.1 + 0.01 * index))
        return clean + 0.05 * torch.randn(4000), -3 * clean if self.faulty and index == 3 else clean


def toy_trainer(run_dir, lr=0.05, **options):
    """A trainer of one filter, with four steps to an epoch."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 1, 9, padding=4), nn.Flatten())
    usual = {
        "seed": 0,
        "train": Tones(),
        "valid": Tones(4),
        "batch_size": 4,
        "sample_rate": 8000,
        "previews": 2,
        "metrics": [tl.metrics.SISDR()],
        "baseline": nn.Identity(),
        "threads": 1,
        "progress": False,
    }
    return tl.Trainer(model, nn.MSELoss(), torch.optim.SGD(model.parameters(), lr), run_dir=run_dir, **usual | options)


def until(condition):
    """Wait for a condition, and fail if it does not come."""
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
