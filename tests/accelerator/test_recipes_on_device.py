"""Each recipe on the simulated accelerator, in each precision, with a count of its waits."""

import pytest
import torch
from jobs import At
from test_recipes import BRIEF, assert_trained, train

import trainlab as tl
from trainlab.store.options import read_words

MORE = {"demucs": ("denoise", "model.name=demucs")}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", [*BRIEF, *MORE])
def test_precisions(name, precision, tmp_path):
    recipe, *words = MORE.get(name, [name])
    outcome = train(recipe, tmp_path / "run", "device=sim", f"precision={precision}", "deterministic=true", *words)
    assert outcome.status == 0, outcome
    assert_trained(tmp_path / "run")


@pytest.mark.parametrize("recipe", BRIEF)
def test_a_recipe_waits_once_a_step_and_trains_what_the_cpu_does(recipe, tmp_path, meter):
    options = read_words(BRIEF[recipe]) | {"steps": 14, "valid_subset": 2, "progress": False}
    options |= {"mesh": {"data.cache": tmp_path / "cache"}, "ocr": {"model.dropout": 0.0}}.get(recipe, {})
    options |= {"model.masking": 0.0, "model.dropout": 0.0} if recipe == "classify" else {}  # which draw on the device
    runs, counts = {}, []
    for device in ("cpu", "sim"):
        trainer = tl.recipe(recipe, options | {"device": device}, run_dir=tmp_path / device)
        counting = [At(step, lambda: counts.append(meter.waits.copy())) for step in (9, 14)]
        runs[device] = trainer.configure(plugins=[*trainer.config.plugins, *counting]).fit()
    assert counts[3] - counts[2] == {"measures.py:to_host": 5}
    losses = [torch.tensor(run.history("train/loss")["value"].tolist()) for run in runs.values()]
    torch.testing.assert_close(*losses, rtol=0.01, atol=0)
