"""What measuring the layers costs: the extra time of a measured step, spread over the 200 steps that share it."""

import statistics
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

import trainlab as tl


class Clock(tl.Plugin):
    def __init__(self):
        self.times = []

    def on_step(self, training, step):
        self.times.append(time.perf_counter())

    def state_dict(self):
        return {}


def plain(model, *shape):
    data = TensorDataset(*torch.randn(2, 4096, *shape))
    return tl.Trainer(model, nn.MSELoss(), torch.optim.Adam(model.parameters()), train=data, batch_size=32)


TRAINERS = {
    "a tiny MLP": lambda: plain(nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16)), 16),
    "a transformer": lambda: plain(
        nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), 6), 16, 64
    ),
    "denoise": lambda: tl.recipe("denoise", validate_every="1000 steps"),
}

if __name__ == "__main__":
    for name, make in TRAINERS.items():
        with tempfile.TemporaryDirectory() as folder:
            options = {"run_dir": folder, "progress": False, "layers_every": "4 steps", "plugins": [clock := Clock()]}
            run = make().configure(**options).fit(steps=200)
            measured = set(run.layers()["step"])
        seconds = {step: clock.times[step - 1] - clock.times[step - 2] for step in range(20, 201)}
        probed, usual = (statistics.median(seconds[at] for at in seconds if (at in measured) == is_) for is_ in (1, 0))
        print(
            f"{name}: a step takes {1e3 * usual:.2f} ms, and {1e3 * probed:.2f} ms when it is measured. "
            f"Once in 200 steps that is {(probed / usual - 1) / 200:.2%} (goal 1%)."
        )
