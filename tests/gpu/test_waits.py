"""The host waits for the GPU once in a step, to fetch its numbers."""

import collections
import warnings
from pathlib import Path

import pytest
import torch
from jobs import At
from networks import NETWORKS, built, clips, trainer_of
from test_recipes import BRIEF
from torch import nn

import trainlab as tl
from trainlab.store.options import read_words

pytestmark = pytest.mark.gpus(1)


def waits_in_five_steps(trainer):
    """By the file and the line that waited."""
    modes = [At(step, lambda mode=mode: torch.cuda.set_sync_debug_mode(mode)) for step, mode in [(9, 1), (14, 0)]]
    try:
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            trainer.configure(plugins=[*trainer.config.plugins, *modes], validate_every=None).fit(steps=14)
    finally:
        torch.cuda.set_sync_debug_mode(0)
    waits = (warning for warning in heard if "called a synchronizing" in str(warning.message))
    return collections.Counter(f"{Path(warning.filename).name}:{warning.lineno}" for warning in waits)


def assert_one_wait_a_step(trainer):
    waits = waits_in_five_steps(trainer)
    assert waits.total() == 5, waits


@pytest.mark.parametrize(
    "options", [{}, {"precision": "bf16", "accumulate": 2, "ema": 0.9, "clip_norm": 1e-3}], ids=str
)
@pytest.mark.parametrize("network", NETWORKS)
def test_a_network(tmp_path, network, options):
    (model := built(network, 0.1)).register_forward_hook(lambda module, inputs, output: tl.log("size", output.abs()))
    assert_one_wait_a_step(trainer_of(model, tmp_path, train=clips(480), **options))


class Masking(nn.Linear):
    def forward(self, inputs, mask):
        return super().forward(inputs * mask[..., None])


def test_padded_samples(tmp_path):
    data = [(torch.randn(5 + index % 7, 4), torch.randn(5 + index % 7, 2)) for index in range(200)]
    assert_one_wait_a_step(trainer_of(Masking(4, 2), tmp_path, nn.MSELoss(), train=data, collate_fn=tl.pad_collate))


@pytest.mark.parametrize("name", [*BRIEF, "loudness", "demucs"])
def test_a_recipe(tmp_path, name):
    recipe = name if name in BRIEF else "denoise"
    more = {"mesh": {"data.cache": tmp_path / "cache"}, "loudness": {"loss.loudness": 1.0}}
    more["demucs"] = {"model.name": "demucs"}
    options = read_words(BRIEF[recipe]) | {"valid_subset": 2, "progress": False} | more.get(name, {})
    assert_one_wait_a_step(tl.recipe(recipe, options, run_dir=tmp_path / "run"))
