"""A wheel and an install from git each run the demo outside the checkout, with no extras."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def required_by(name, extras=(), found=None):
    """The installed distributions that `name` needs, with those that they need."""
    found = {} if found is None else found
    for requirement in map(Requirement, metadata.requires(name) or ()):
        wanted = not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if wanted and (key := (requirement.name.lower(), frozenset(requirement.extras))) not in found:
            found[key] = metadata.distribution(requirement.name)
            required_by(requirement.name, requirement.extras, found)
    return found.values()


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree as it is, committed or not."""
    path = tmp_path_factory.mktemp("clone")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.split("\0"):
        if (ROOT / name).is_file():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, path / name)
    run("git", "init", cwd=path)
    run("git", "add", ".", cwd=path)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "copy", cwd=path)
    return path


@pytest.fixture
def python(tmp_path):
    """A new environment with links to trainlab's declared dependencies and nothing else, to save downloads."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "env"}))
    for distribution in required_by("trainlab"):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                os.symlink(distribution.locate_file(top), packages / top)
    return tmp_path / "env" / "bin" / "python"


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_demo_runs_after_an_install(way, clone, python, tmp_path):
    source = f"git+file://{clone}"
    if way == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, clone)
        (source,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source)
    trainlab = python.with_name("trainlab")

    done = run(trainlab, "train", "denoise", "--run-dir", "demo", "steps=2", "valid_subset=2", cwd=tmp_path)
    assert (done.stdout + done.stderr).count("PESQ needs") == 1 and "STOI" in done.stdout and "SI-SDR" in done.stdout
    assert json.loads(run(trainlab, "show", "demo", "--json", cwd=tmp_path).stdout)["monitor"] == "valid/stoi"
    assert len(list(tmp_path.glob("demo/previews/*/output*.wav"))) == 4

    run(trainlab, "lab", "tour", "--no-start", cwd=tmp_path)
    assert (tmp_path / "tour" / "index.ipynb").exists() and list(tmp_path.glob("tour/tutorials/*.ipynb"))
    assert list(tmp_path.glob("env/**/trainlab/data_samples/licences/*.txt"))
