"""The manual's recipe, from its file and as an installed package, with the manual's own commands."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pytest
from interface import commands

import trainlab as tl
from trainlab.cli.app import captured

PAGE = (Path(__file__).parent.parent / "docs" / "recipes.md").read_text()


def block(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def install(folder):
    """What pip leaves of a package with the manual's entry point."""
    ((group, entries),) = tomllib.loads(block("toml"))["project"]["entry-points"].items()
    (record := folder / "pitch-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: pitch\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{key} = {to}\n" for key, to in entries.items()))


@pytest.mark.parametrize("name", ["pitch.py:Pitch", "pitch"])
def test_presets_resume_export_and_predict(name, tmp_path, monkeypatch):
    commands()
    (tmp_path / "pitch.py").write_text(block("python"))
    install(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for file, hz in [("whistle.wav", 3000), ("hum.wav", 500)]:
        tl.audio.write_audio(file, 0.5 * np.sin(np.arange(4000) * 2 * np.pi * hz / 16000), 16000)

    results = [captured(*shlex.split(line)[1:]) for line in block("sh").replace("pitch.py:Pitch", name).splitlines()]
    assert [result.status for result in results] == [0] * 5, results
    assert "width: 16" in results[0].out and "Resuming runs/pitch from step 100" in results[2].out
    assert json.loads(results[-1].out) == {"whistle.wav": "high"}

    monkeypatch.chdir(tmp_path / "runs")
    run = tl.Run.open("pitch")
    assert (run.step, run.model()[0].out_features) == (200, 64)
    first_schedule = {"scheduler.steps": 100}  # A resume keeps the schedule that the run began with.
    unbroken = tl.recipe(
        name.replace("pitch.py", "../pitch.py"), first_schedule, config="wide", run_dir="unbroken"
    ).fit()
    assert run.weights("latest")["0.weight"].equal(unbroken.weights("latest")["0.weight"])
    missing = captured("predict", "pitch", "../hum.wav", "absent.wav", "--json")
    assert (missing.status, json.loads(missing.out)) == (2, {"../hum.wav": "low", "absent.wav": None})


def test_a_recipe_that_lacks_a_method_is_told_which(tmp_path):
    (tmp_path / "half.py").write_text(
        "import trainlab as tl\nclass Half(tl.Recipe):\n    def defaults(self, given): ..."
    )
    with pytest.raises(tl.TrainlabError, match="must define trainer"):
        tl.recipe(f"{tmp_path}/half.py:Half")
