"""Models, data and short runs for the pages of the manual to take for granted."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

import trainlab as tl

SPEECH = sorted((tl.data_samples() / "speech" / "en_f_allison").iterdir())
SMALL_DENOISER = {"batch_size": 2, "valid_subset": 1, "metrics": ["si_sdr"]}


class MyModel(nn.Sequential):
    def __init__(self, width=8):
        super().__init__(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 4))


def points(count, broken=()):
    """Inputs and targets for `MyModel`. The inputs at the indexes in `broken` are NaN."""
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return [(x * torch.nan if at in broken else x, 2 * x) for at, x in enumerate(inputs)]


def parts(broken=()):
    """A model, a loss, an optimizer, a training set and a validation set."""
    torch.manual_seed(0)
    model = MyModel()
    return model, nn.MSELoss(), torch.optim.Adam(model.parameters()), points(64, broken), points(16)


def small_trainer(broken=(), **options):
    model, loss_fn, optimizer, train, valid = parts(broken)
    return tl.Trainer(model, loss_fn, optimizer, train=train, valid=valid, **options)


def copy_speech(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(SPEECH[0], path)


def write_pairs(noisy, clean, count=6):
    """Two folders with the same names: speech with hiss, and without."""
    generator = np.random.default_rng(0)
    for at, file in enumerate(SPEECH[:count]):
        samples, rate = tl.audio.read_audio(file, frames=32000)
        for folder, level in [(noisy, 0.01), (clean, 0)]:
            Path(folder).mkdir(parents=True, exist_ok=True)
            tl.audio.write_audio(f"{folder}/{at}.wav", samples / 2 + generator.normal(0, level, len(samples)), rate)


def cap_runs(steps):
    """Finish every run by this step, whatever length the page asks for."""
    reached = tl.Goal.reached

    def capped(goal, training, monitor):
        return f"reached step {steps}" if training.step >= steps else reached(goal, training, monitor)

    tl.Goal.reached = capped


def shrink_recipe(name, small):
    """Give a recipe other options wherever the page does not set them."""
    recipe = tl.recipe

    def shrunk(asked, options=None, **more):
        return recipe(asked, (small if asked == name else {}) | dict(options or {}), **more)

    tl.recipe = shrunk


def refuse_warnings():
    """For a page whose examples are whole, and so must draw no warning from trainlab."""
    warnings.simplefilter("error", tl.TrainlabWarning)
