"""A run folder that a release wrote opens, whole, and resumes in every later release. Never remake one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import trainlab as tl


class Tones(torch.utils.data.Dataset):
    """Noisy tones. Tone 2 holds a NaN."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def sample_id(self, index):
        return f"tone {index} of {self.size}.wav"

    def __getitem__(self, index):
        clean = 0.3 * torch.sin(torch.arange(200) * 0.1 * (index + 1))[None]
        return clean + (torch.nan if index == 2 else 0.1 * torch.randn(1, 200)), clean


def trainer_for(run_dir):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(1, 2, 3, 1, 1, bias=False), nn.BatchNorm1d(2), nn.Dropout(0.1), nn.Conv1d(2, 1, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    return tl.Trainer(
        model,
        nn.MSELoss(),
        optimizer,
        train=Tones(12),
        valid=Tones(2),
        batch_size=4,
        scheduler=tl.warmup_cosine(optimizer, steps=15, warmup=2),
        ema=0.5,
        metrics=[tl.metrics.SISDR()],
        baseline=nn.Identity(),
        sample_rate=8000,
        previews=1,
        keep_last=1,
        device="cpu",
        run_dir=run_dir,
    )


def train_to_step_8(trainer):
    """What was done to make the folders."""
    trainer.fit(steps=6)
    trainer.rollback("latest", lr_factor=0.5)
    trainer.quarantine("tone 7 of 12.wav")
    trainer.advance(2)
    return trainer


@pytest.fixture(params=["format-1", "format-2"])
def folder(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / "released" / request.param, tmp_path / "old")


def test_it_opens_whole(folder, tmp_path):
    run = tl.Run.open(folder).attach(trainer_for(folder))
    assert (run.status, run.step, run.epoch, run.options["trainer"]["batch_size"]) == ("stopped", 8, 2, 4)
    assert run.history("train/loss")[["step", "branch"]].values.tolist() == [[at, int(at > 6)] for at in range(1, 9)]
    assert run.summary()["best"]["valid/si_sdr"] == pytest.approx(2.1694353)
    assert set(run.summary()["baseline"]) == {"valid/loss", "valid/si_sdr"}
    assert run.quarantined() == ["tone 2 of 12.wav", "tone 7 of 12.wav"]
    assert {"rollback", "quarantine"} <= set(run.events()["kind"])
    assert run.incidents()["samples"].tolist() == [["tone 2 of 12.wav"]] * 2
    assert "convolution" in run.incident(1).replay().where
    assert run.batch(8)[0].names == run.sample_losses(8)["sample"].tolist() == ["tone 6 of 12.wav", "tone 1 of 12.wav"]
    assert run.suspects()["sample"][0] == "tone 2 of 12.wav"
    assert [tl.audio.audio_info(file).frames for file in run.previews()["file"]] == [200] * 6
    assert run.model()(torch.ones(1, 1, 5)).isfinite().all()


def test_reading_does_not_convert_it(folder):
    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    before = contents()
    run = tl.Run.open(folder).attach(trainer_for(folder))
    assert len(run.summary()) and len(run.events()) and len(run.suspects(checks=False)) and len(run.batch(8))
    assert contents() == before


@pytest.mark.parametrize("workers", [0, 1])
def test_a_format_1_run_keeps_its_names_for_a_subset(tmp_path, workers):
    """Its quarantine, and the user's exclusion lists, hold places in the subset."""

    def trainer(data):
        model = nn.Linear(1, 1)
        options = {"train": data, "batch_size": 4, "run_dir": tmp_path, "num_workers": workers, "progress": False}
        return tl.Trainer(model, nn.MSELoss(), torch.optim.SGD(model.parameters(), 0.01), **options)

    pairs = [(torch.tensor([float(number)]), torch.zeros(1)) for number in range(8)]
    trainer(pairs[4:]).quarantine("1")  # Format 1 named the subset below as today's names this list.
    about = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(about | {"trainlab_format": 1}))
    subset = torch.utils.data.Subset(pairs, range(4, 8))
    assert tl.Run.open(tmp_path).attach(trainer(subset)).sample("1")[0] == 5
    for steps in (1, 2):
        run = trainer(subset).fit(steps=steps)
        assert sorted(run.batch(steps)[0].data[0].flatten().tolist()) == [4, 6, 7]
    assert set(run.suspects()["sample"]) == {"0", "1", "2", "3"}
    assert json.loads((tmp_path / "run.json").read_text())["trainlab_format"] == 2


def test_it_resumes_as_if_unbroken(folder, tmp_path):
    resumed = trainer_for(folder).fit(steps=15)
    unbroken = train_to_step_8(trainer_for(tmp_path / "new")).fit(steps=15)
    # Another processor or a later torch may round differently.
    losses = [run.history("train/loss")["value"].tolist() for run in (resumed, unbroken)]
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
    assert resumed.sample_losses()["sample"].tolist() == unbroken.sample_losses()["sample"].tolist()
