"""Each recipe, briefly, from the command line, on two ranks. `gpu/` has each in each precision."""

import math

import pytest
from ranks import on_ranks

import trainlab as tl
import trainlab.cli.train  # adds the command
from trainlab.cli.app import captured

BRIEF = {
    "denoise": ["batch_size=3", "data.seconds=0.5", "metrics=[si_sdr]"],
    "samplernn": ["batch_size=3", "data.seconds=0.1", "window=64", "generate.count=0"],
    "ocr": ["batch_size=3", "export=false"],
    "classify": ["batch_size=3", "export=false"],
    "mesh": ["batch_size=3", "data.frequencies=32"],
}


def train(recipe, run_dir, *words):
    words += (f"data.cache={run_dir}-cache",) * (recipe == "mesh")  # an empty one, so that the ranks race to fill it
    return captured("train", recipe, "--run-dir", run_dir, "steps=3", "valid_subset=3", *BRIEF[recipe], *words)


def assert_trained(run_dir):
    summary = (run := tl.Run.open(run_dir)).summary()
    assert (summary["status"], summary["step"], len(run.incidents())) == ("finished", 3, 0)
    assert math.isfinite(summary["latest"][summary["monitor"]])
    return run


@pytest.mark.parametrize("recipe", BRIEF)
def test_two_ranks(recipe, tmp_path):
    leader, follower = on_ranks(2, train, recipe, tmp_path, "device=cpu")
    assert leader.status == 0 and "on 2 ranks" in leader.out, leader
    assert (follower.status, follower.out) == (0, "")
    assert len(assert_trained(tmp_path).sample_losses().query("set == 'train'")) == 3 * 3
