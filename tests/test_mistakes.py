"""Mistakes that cut across modules, made through the public interface. Each gets a message that names its cause."""

import re
import shutil

import numpy as np
import pytest
import torch
from jobs import At, Augmented, trainer_for
from torch import nn

import trainlab as tl
from trainlab.audio import read_audio, read_blocks, write_audio
from trainlab.cli import train  # noqa: F401  (adds its commands)
from trainlab.cli.app import captured

SPEECH = tl.data_samples() / "speech" / "ru_m_nsh" / "ru_0006.flac"


def refused(words):
    return pytest.raises(tl.TrainlabError, match=re.escape(words))


def yields_nothing(model, batch):
    yield from ()


def only_a_loss(model, batch):
    return model(batch[0]).square().mean(1)


class Ragged(Augmented):
    def __getitem__(self, index):
        return torch.ones(6 + index), torch.ones(2)


class Greedy(Augmented):
    def __getitem__(self, index):
        if index == 2:
            raise MemoryError
        return super().__getitem__(index)


OPTIONS = {
    "must be a torch.nn.Module": {"model": torch.relu},
    "clip_norm=0 must be above zero": {"clip_norm": 0},
    "guard must be True, False": {"guard": "skip"},
    "'bf16'": {"precision": "bf-16"},
    "Choose deterministic or benchmark": {"deterministic": True, "benchmark": True},
    "'max'": {"mode": "maxx"},
    "'model'": {"allow_changes": "models"},
    "trainer.fit(epochs=3)": {"epochs": 3},
    "LBFGS": {"optimizer": torch.optim.LBFGS(nn.Linear(1, 1).parameters())},
    "one of torch's schedulers": {"scheduler": "cosine"},
    "pass train=": {"train": None},
    "init_from must be a run": {"init_from": nn.Linear(1, 1)},
    "yielded no (optimizer, loss)": {"train_step": yields_nothing},
    "Metrics need the model's output": {"valid_step": only_a_loss, "metrics": [nn.functional.l1_loss]},
    "cannot be stacked": {"train": Ragged(4), "num_workers": 1},
    "score to monitor": {"monitor": "train/los", "mode": "min", "scheduler": None},
    "score for the scheduler": {"monitor": "train/los", "mode": "min"},
    "wandb.base_url must begin with": {"trackers": [tl.WandB(base_url="localhost")]},
    "every=0 must be a whole number": {"trackers": [tl.TensorBoard(every=0)]},
    "'wandb'": {"trackers": ["wanb"]},
    "is not a tracker": {"trackers": [print]},
    "two trackers called tensorboard": {"trackers": ["tensorboard", "tensorboard"]},
}


@pytest.mark.parametrize("words", OPTIONS)
def test_options(words, tmp_path):
    with refused(words):
        trainer_for(tmp_path).configure(**OPTIONS[words]).fit(1)


CALLS = {
    "find_lr needs 0 < start < end": lambda trainer: trainer.find_lr(1, 0.1),
    "lr_factor must be above zero": lambda trainer: trainer.rollback(lr_factor=0),
    "optimizer 'critic'": lambda trainer: trainer.set_lr(0.1, "critic"),
    "46/3.wav could not be loaded": lambda trainer: trainer.predict(Unloadable(46)),
    "has no run yet": lambda trainer: trainer_for(None).load_weights(),
    "the list is empty": lambda trainer: tl.compare([]),
    "only .wav and .flac": lambda trainer: write_audio(trainer.run.path / "a.mp3", np.zeros(9), 8000),
    "the sample rate must be positive": lambda trainer: write_audio(trainer.run.path / "a.wav", np.zeros(9), 0),
    "cannot be negative": lambda trainer: read_audio(SPEECH, start=-1),
    "frames and sample_rate must be positive": lambda trainer: next(read_blocks(SPEECH, frames=0)),
    "The list of shards is empty": lambda trainer: tl.Shards([]),
    "shards, which is the limit": lambda trainer: tl.Shards("a-{0..1000}-{0..1000}.tar"),
    "No sweep is running": lambda trainer: tl.sweep_options(),
    "max_stored_mb cannot be negative": lambda trainer: tl.Guard(max_rollbacks=-1),
    "checkpoint to export at the end": lambda trainer: tl.Export(checkpoint="first"),
}


class Unloadable(Augmented):
    def __getitem__(self, index):
        return super().__getitem__(index + 100 * (index == 3))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    (trainer := trainer_for(tmp_path_factory.mktemp("trained"))).fit(1)
    return trainer


@pytest.mark.parametrize("words", CALLS)
def test_calls(words, trained):
    with refused(words):
        CALLS[words](trained)
    assert trained.run.step == 12


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("Stop it first", lambda trainer: trainer.load_weights()),
        ("Stop it before changing options", lambda trainer: trainer.configure(batch_size=3)),
        ("cannot be started from inside", lambda trainer: trainer.fit(2)),
        ("lr_factor must be above zero", lambda trainer: trainer.rollback(lr_factor=-1)),
    ],
)
def test_calls_from_a_plugin(words, call, tmp_path):
    trainer = trainer_for(tmp_path, plugins=[At(2, lambda: call(trainer))])
    with refused(words):
        trainer.fit(1)


def test_a_step_that_broke_off_is_not_saved(tmp_path):
    trainer = trainer_for(tmp_path, plugins=[At(7, lambda: 1 / 0)])
    with pytest.raises(ZeroDivisionError):
        trainer.fit(1)
    with refused("broke off inside step 7"):
        trainer.save()
    assert trainer.run.checkpoints()["step"].max() == 5


def test_running_out_of_memory_blames_no_sample(tmp_path):
    with pytest.raises(MemoryError, match="while loading 46/2.wav"):
        trainer_for(tmp_path, train=Greedy(46)).fit(1)
    assert tl.Run.open(tmp_path).incidents().empty


def test_a_run_that_has_lost_files(trained, tmp_path):
    run = tl.Run.open(shutil.copytree(trained.run.path, tmp_path / "run"))
    for file in run.checkpoints()["file"]:
        torch.save({"model": {}}, file)
    with refused("does not hold step 12 of a run"):
        trainer_for(run.path).fit(2)
    for file in [*run.checkpoints()["file"], run.path / "options.yaml"]:
        file.unlink()
    with refused("Its checkpoints are gone"):
        trainer_for(run.path).fit(2)
    with refused("has no checkpoint yet"):
        run.weights()
    with refused(f"Cannot read {run.path / 'options.yaml'}"):
        print(run.options)


def test_an_exclusion_of_nothing(tmp_path):
    with refused("No sample is called '46/99.wav'"):
        trainer_for(tmp_path, exclude=["46/99.wav"]).fit(steps=1)


COMMANDS = {
    "go together": ["denoise", f"data.valid_noisy={SPEECH.parent}"],
    "holds out every speaker": [
        "denoise",
        f"data.noisy={SPEECH.parent}",
        f"data.clean={SPEECH.parent}",
        "data.valid_speakers=[ru]",
    ],
    "must lie between 0 and 1": [
        "denoise",
        f"data.noisy={SPEECH.parent}",
        f"data.clean={SPEECH.parent}",
        "data.valid_fraction=1",
    ],
    "Say how long to train": ["denoise", "steps=null"],
    "data.valid_fraction must be above 0": ["samplernn", "data.valid_fraction=0"],
    "There is no file or folder": ["ocr", "data.path=absent"],
    "from which the backbone is to come": ["ocr", "model.backbone=absent.py:make"],
    "There are no OBJ, PLY or OFF files": ["mesh", f"data.path={SPEECH.parent}"],
    "model.latent must be 1 or more": ["mesh", "model.latent=0"],
}


@pytest.mark.parametrize("words", COMMANDS)
def test_commands(words, tmp_path):
    outcome = captured("train", *COMMANDS[words], "--run-dir", tmp_path / "run")
    assert outcome.status == 2 and words in outcome.err, outcome
    assert not (tmp_path / "run").exists()
