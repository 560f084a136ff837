"""The scripts in docs/export.md give what trainlab gives, in a Python that can import neither torch nor trainlab."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trainlab as tl
from trainlab.recipes.ocr.recipe import load_reader

WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, trainlab=None, onnx=None)\n"


def command_for(name):
    page = (Path(__file__).parents[1] / "docs" / "export.md").read_text("utf-8")
    (script,) = re.findall(rf"```python\n(# {name}\n.*?)```", page, re.DOTALL)
    return [sys.executable, "-X", "utf8", "-c", WITHOUT_TORCH + script]


def bars(label):
    """An image on a clear background, with a high bar for each ü and a low one for each 字."""
    image = Image.new("RGBA", (24 * len(label), 32))
    for at, symbol in enumerate(label):
        top = 4 if symbol == "ü" else 20
        image.paste("navy", (24 * at + 6, top, 24 * at + 18, top + 8))
    return image


@pytest.mark.parametrize("options", [{}, {"model.whole_word": True, "data.color": True, "data.width": 32}])
def test_script_in_the_docs(tmp_path, options):
    labels = ["ü字", "字ü", "ü字ü", "字字ü"]
    (images := tmp_path / "images").mkdir()
    for number, label in enumerate(labels * 4):
        bars(label).save(images / f"{label}_{number}.png")
    small = {"data.path": images, "data.height": 16, "model.size": 4, "model.hidden": 12, "batch_size": 8}
    run = tl.recipe("ocr", small | options, steps=120, threads=1, progress=False, run_dir=tmp_path / "run").fit()
    files = [images / f"{label}_{number}.png" for number, label in enumerate(labels)]
    assert list(map(load_reader(run), files)) == labels
    export = shutil.move(run.path / "export", tmp_path / "export")
    shutil.rmtree(run.path)

    command = [*command_for("read.py"), export, *files]
    assert subprocess.check_output(command, encoding="utf-8", timeout=120).splitlines() == labels


def test_live_script_in_the_docs(tmp_path):
    quick = {"steps": 2, "batch_size": 2, "valid_subset": 1, "metrics": [], "progress": False}
    run = tl.recipe("denoise", quick, run_dir=tmp_path / "run").fit()
    noisy = np.random.default_rng(0).normal(0, 3000, 100 * 256).astype("<i2")
    output = subprocess.check_output([*command_for("live.py"), run.export()], input=noisy.tobytes(), timeout=120)
    wanted = tl.Denoiser.load(run)(noisy, 16000)
    np.testing.assert_allclose(np.frombuffer(output, "<i2")[256:] / 32768, wanted[:-256], atol=1e-4)
