"""Each recipe, briefly, from the command line, in each precision."""

import pytest
from networks import DEVICE, PRECISIONS, assert_same_weights
from test_recipes import BRIEF, assert_trained, train

import trainlab as tl
from trainlab.cli.app import captured

VARIANTS = {name: [name] for name in BRIEF} | {"demucs": ["denoise", "model.name=demucs"]}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", VARIANTS)
def test_precisions(tmp_path, name, precision):
    recipe, *words = VARIANTS[name]
    outcome = train(recipe, tmp_path / "run", f"device={DEVICE}", f"precision={precision}", *words)
    assert outcome.status == 0, outcome
    assert_trained(tmp_path / "run")


@pytest.mark.gpus(1)
@pytest.mark.parametrize("name", VARIANTS)
def test_a_resume_gives_the_same_bits(tmp_path, name):
    recipe, *words = VARIANTS[name]
    for folder, steps in [("unbroken", 6), ("resumed", 3), ("resumed", 6)]:
        outcome = train(recipe, tmp_path / folder, "device=cuda", "deterministic=true", f"steps={steps}", *words)
        assert outcome.status == 0, outcome
    assert_same_weights(tmp_path / "resumed", tmp_path / "unbroken")


@pytest.mark.gpus(1)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_asr_resumes_exactly_and_transcribes(tmp_path, precision):
    """A random CTC model stands in for a pretrained one, which would need the network."""
    pytest.importorskip("peft")
    from test_asr import PROMPTS, manifest, tiny_ctc

    for part in tiny_ctc(tmp_path):
        part.save_pretrained(tmp_path / "base")
    words = [f"model.name={tmp_path / 'base'}", f"data.path={manifest(tmp_path)}", f"precision={precision}"]
    words += ["batch_size=2", "deterministic=true", "model.gradient_checkpointing=true", "scheduler.name=none"]
    for folder, steps in [("unbroken", 4), ("resumed", 2), ("resumed", 4)]:
        outcome = captured("train", "asr", "--run-dir", tmp_path / folder, f"steps={steps}", *words)
        assert outcome.status == 0 and tl.Run(tmp_path / folder).incidents().empty, outcome
    assert_same_weights(tmp_path / "resumed", tmp_path / "unbroken")
    assert captured("predict", tmp_path / "resumed", PROMPTS / "activated.ogg").status == 0
