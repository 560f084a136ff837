"""What a spike that is only recorded costs, beside an ordinary step, for a model of 100 million parameters."""

import statistics
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

import trainlab as tl

BATCH, WIDTH, STEPS, SPIKES = 128, 2048, 72, (55, 62, 69)


class Clock(tl.Plugin):
    def __init__(self):
        self._times = {}

    def on_step(self, training, step):
        self._times[step.number] = time.perf_counter()

    def seconds(self, step):
        return self._times[step] - self._times[step - 1]


def main():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(24)))
    inputs, targets = torch.randn(2, BATCH * STEPS, WIDTH)
    targets[[BATCH * (step - 1) for step in SPIKES]] *= 1000
    options = {"batch_size": BATCH, "shuffle": False, "checkpoint_every": "1000 steps", "progress": False}
    with tempfile.TemporaryDirectory() as folder:
        optimizer, data, clock = torch.optim.AdamW(model.parameters(), 1e-5), TensorDataset(inputs, targets), Clock()
        trainer = tl.Trainer(model, nn.MSELoss(), optimizer, train=data, plugins=[clock], run_dir=folder, **options)
        incidents = trainer.fit(steps=STEPS).incidents()
    usual = statistics.median(map(clock.seconds, range(40, STEPS)))
    print(f"{sum(map(torch.numel, model.parameters())):,} parameters; a step takes {usual:.2f} s")
    for one in incidents.itertuples():
        print(f"step {one.step}: {one.kind} of {one.samples}, {clock.seconds(one.step) / usual:.1f} times a step")


if __name__ == "__main__":
    main()
