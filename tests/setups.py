"""Small runs that between them use all of the engine, through the public interface alone. See `compare.py`."""

import contextlib
import sys
import warnings
from pathlib import Path

import torch
from jobs import At, Augmented, trainer_for
from ranks import on_ranks
from torch import nn
from torch.optim import lr_scheduler

import trainlab as tl


class Faulty(Augmented):
    def __getitem__(self, index):
        if index == 20:
            raise OSError("bad header")
        return super().__getitem__(index)


def bare(run_dir, optimizer=torch.optim.Adam, lr=0.02, scheduler=lambda optimizer: None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 2))
    optimizer = optimizer(model.parameters(), lr)
    defaults = {"train": Augmented(46), "valid": Augmented(9), "batch_size": 4, "progress": False}
    return tl.Trainer(
        model, nn.MSELoss(), optimizer, scheduler=scheduler(optimizer), run_dir=run_dir, **defaults | options
    )


def gan(run_dir):
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
    pair = nn.ModuleDict({"critic": critic, "generator": nn.Linear(6, 2)})
    optimizers = {name: torch.optim.Adam(part.parameters(), 0.01) for name, part in pair.items()}

    def step(pair, batch):
        fake, softplus = pair.generator(batch[0] + torch.randn_like(batch[0])), nn.functional.softplus
        yield optimizers["critic"], softplus(pair.critic(fake.detach())) + softplus(-pair.critic(batch[1]))
        yield optimizers["generator"], softplus(-pair.critic(fake))

    options = {"train": Augmented(48, faults=True), "batch_size": 4, "accumulate": 2, "progress": False}
    return tl.Trainer(pair, None, optimizers, train_step=step, run_dir=run_dir, **options)


def windows(run_dir):
    torch.manual_seed(0)
    model = nn.GRU(1, 4, batch_first=True)

    def step(model, window, carry):
        output, carry["state"] = model(window[0][..., None], carry.get("state"))
        return (output.sum(2) - window[0]).square()

    options = {"train": Faulty(24, faults=True), "valid": Augmented(5), "batch_size": 4, "progress": False}
    options |= {"train_step": step, "windows": lambda batch: zip(batch[0].split(2, 1), strict=True)}
    return tl.Trainer(model, None, torch.optim.Adam(model.parameters(), 0.01), run_dir=run_dir, **options)


def steered(run_dir):
    plugins = [
        At(5, lambda: trainer.set_lr(0.005)),
        At(8, lambda: trainer.quarantine("46/7.wav")),
        At(26, lambda: trainer.release("46/7.wav")),
        At(28, lambda: trainer.save()),
    ]
    trainer = bare(run_dir, plugins=plugins, scheduler=lambda one: lr_scheduler.OneCycleLR(one, 0.02, total_steps=40))
    return trainer


def recipe(name, **options):
    options |= {"scheduler.steps": 100}
    return lambda run_dir: tl.recipe(name, options, run_dir=run_dir, batch_size=3, valid_subset=3, progress=False)


# For each: what makes its Trainer, its number of steps, and its number of ranks.
SETUPS = {
    "plain": (bare, 40, 1),
    "unguarded": (lambda run_dir: bare(run_dir, guard=False, exclude=["46/1.wav"], log_every="3 steps"), 40, 1),
    "gan": (gan, 40, 1),
    "windows": (windows, 40, 1),
    "incidents": (lambda run_dir: bare(run_dir, train=Faulty(46, faults=True), num_workers=1), 40, 1),
    "rollback": (lambda run_dir: trainer_for(run_dir, faults=True, clip_norm=None), 60, 1),
    "divergence": (
        lambda run_dir: bare(run_dir, torch.optim.SGD, 3.0, guard=tl.Guard(on_divergence="rollback")),
        40,
        1,
    ),
    "ema": (lambda run_dir: bare(run_dir, ema=0.9, accumulate=3, test=Augmented(5), test_every="1 epoch"), 16, 1),
    "fp16": (lambda run_dir: bare(run_dir, precision="fp16", train=Augmented(46, faults=True)), 40, 1),
    "steered": (steered, 40, 1),
    "clipped": (lambda run_dir: bare(run_dir, clip_norm=0.5, clip_value=0.1), 40, 1),
    "two ranks": (lambda run_dir: bare(run_dir, train=Faulty(46, faults=True), batch_size=12), 16, 2),
    "three ranks": (lambda run_dir: bare(run_dir, batch_size=12, accumulate=2), 8, 3),
    "denoise": (recipe("denoise", **{"data.seconds": 0.5, "metrics": ["si_sdr"]}), 4, 1),
    "samplernn": (recipe("samplernn", **{"data.seconds": 0.1, "window": 64, "generate.count": 0}), 4, 1),
    "ocr": (recipe("ocr", export=False), 4, 1),
    "mesh": (recipe("mesh", **{"data.frequencies": 32}), 4, 1),
}


def train(name, run_dir, steps):
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
        SETUPS[name][0](run_dir).fit(steps=steps)


def main(root, share, *names):
    """Train each set-up in `root` for that `share` of its steps."""
    for name in names:
        _, steps, ranks = SETUPS[name]
        for failure in filter(None, on_ranks(ranks, train, name, Path(root, name), int(steps * float(share)))):
            sys.exit(f"{name}: {failure!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
