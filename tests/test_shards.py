"""Shards and webdataset pipelines under the real Trainer: exact resume, and hunting by key."""

import random
import tarfile

import numpy as np
import pytest
import torch
import webdataset
from torch import nn
from torch.utils.data import DataLoader

import trainlab as tl

pytestmark = pytest.mark.filterwarnings("ignore:train is read as a stream")
KEYS = [f"take/{number:02d}" for number in range(24)]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def samples():
    values = np.random.default_rng(0).normal(size=(len(KEYS), 4)).astype(np.float32)
    return [{"__key__": key, "x.npy": x, "y.npy": x[:1] - x[1:2]} for key, x in zip(KEYS, values, strict=True)]


def written(folder, given, suffix="tar"):
    parts = [tl.write_shards(given[at : at + 6], folder / f"{at:02d}.{suffix}") for at in range(0, len(given), 6)]
    return [str(path) for (path,) in parts]


def trainer(data, run_dir, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    options = {"batch_size": 4, "run_dir": run_dir, "progress": False} | options
    return tl.Trainer(model, nn.MSELoss(), optimizer, train=data, **options)


def jitter(item):
    return torch.as_tensor(item[0]) + 0.1 * torch.randn(4), item[1]


def as_dict(sample):
    return {"input": sample["x.npy"], "target": sample["y.npy"], "__key__": sample["__key__"]}


def pipeline(paths):
    return webdataset.WebDataset(paths, shardshuffle=4, seed=1).shuffle(8, rng=random).decode().map(as_dict)


SOURCES = {
    "Shards": lambda paths: tl.Shards(paths, ("x.npy", "y.npy"), transform=jitter),
    "ShardStream": lambda paths: tl.ShardStream(paths, ("x.npy", "y.npy"), shuffle=8, transform=jitter),
    "pipeline": pipeline,
    "pipeline with a length": lambda paths: pipeline(paths).with_length(len(KEYS), silent=True),
    "batched pipeline": lambda paths: pipeline(paths).batched(4),
    "DataLoader with workers": lambda paths: DataLoader(pipeline(paths), 4, num_workers=2),
    "WebLoader with workers": lambda paths: webdataset.WebLoader(pipeline(paths).batched(3), None, num_workers=2),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_resume_is_exact_and_samples_have_their_keys(kind, tmp_path):
    paths = written(tmp_path / "shards", samples(), "tar" if kind == "Shards" else "tar.gz")
    unbroken = trainer(SOURCES[kind](paths), tmp_path / "unbroken")
    losses = unbroken.fit(epochs=2).sample_losses()
    first, second = (losses.query(f"epoch == {epoch}")["sample"].tolist() for epoch in losses["epoch"].unique())
    assert sorted(first) == sorted(second) == KEYS and first != second

    trainer(SOURCES[kind](paths), tmp_path / "broken", num_workers=2 * (kind == "Shards")).fit(steps=9)
    resumed = trainer(SOURCES[kind](paths), tmp_path / "broken")
    run = resumed.fit(epochs=2)
    assert all(map(torch.equal, resumed.model.parameters(), unbroken.model.parameters()))
    assert run.batch(10)[0].names == losses.query("step == 10")["sample"].tolist()


def test_a_pipeline_that_shuffles_by_the_clock_or_never_ends_still_resumes(tmp_path):
    paths = written(tmp_path / "shards", samples())
    for steps in (3, 8):
        endless = webdataset.WebDataset(paths, resampled=True, shardshuffle=False).shuffle(8).decode()
        run = trainer(endless.to_tuple("x.npy", "y.npy").batched(5), tmp_path / "run").fit(steps=steps)
    assert run.sample_losses().groupby("step").size().tolist() == [5] * 8


@pytest.mark.filterwarnings("ignore:Samples without")
@pytest.mark.parametrize("kind", ["Shards", "ShardStream"])
def test_bad_samples_are_incidents_under_their_keys(kind, tmp_path):
    given = samples()
    given[3]["x.npy"] = np.full(4, np.nan, np.float32)
    del given[10]["y.npy"]
    given[20]["x.npy"] = b"not an array"
    data = SOURCES[kind](written(tmp_path / "shards", given))
    run = trainer(data, tmp_path / "run", guard=tl.Guard(max_dropped=0.5), num_workers=1).fit(epochs=3)

    incidents = run.incidents().query("kind != 'loss spike'").explode("samples")
    kinds = dict(zip(incidents["samples"], incidents["kind"], strict=True))
    assert kinds == {"take/03": "non-finite loss", "take/10": "load error", "take/20": "load error"}
    assert "06.tar has no field y.npy" in " ".join(incidents["message"])
    assert incidents["samples"].value_counts().tolist() == [2, 2, 2]  # then they are quarantined
    assert set(run.suspects().query("flagged")["sample"]) >= set(kinds)


@pytest.mark.parametrize("kind", [tl.Shards, tl.ShardStream])
def test_a_sample_that_is_only_a_link_is_not_passed_over(kind, tmp_path):
    (tmp_path / "a.txt").write_text("the same words")
    (tmp_path / "b.txt").hardlink_to(tmp_path / "a.txt")
    with tarfile.open(tmp_path / "linked.tar", "w") as archive:
        for name in ("a.txt", "b.txt"):
            archive.add(tmp_path / name, name)
    with pytest.raises(tl.TrainlabError, match="b.txt.*partial=True"):
        list(kind(tmp_path / "linked.tar", cache=False))
    with pytest.warns(tl.TrainlabWarning, match="b.txt"):
        assert [one["__key__"] for one in kind(tmp_path / "linked.tar", cache=False, partial=True)] == ["a"]


def test_the_audio_checks_reach_into_shards(tmp_path):
    speech, generator, given = tl.data_samples() / "speech", np.random.default_rng(0), []
    for number, name in enumerate(tl.audio.find_audio(speech)[:12]):
        clean = tl.audio.read_audio(speech / name, 16000)[0][:16000]
        noisy = clean + generator.normal(0, 0.3 * clean.std(), len(clean))
        given.append({"__key__": f"p1_{number}", "noisy.wav": noisy, "clean.wav": clean * (number != 4)})
    shard = tl.write_shards(given, tmp_path / "a.tar", sample_rate=16000)[0]

    tiny = {"steps": 1, "model.hidden": 8, "model.channels": 8, "data.seconds": 0.25, "metrics": [], "progress": False}
    recipe = tl.recipe("denoise", tiny | {"data.path": shard}, run_dir=tmp_path / "recipe")
    model, data = nn.Conv1d(1, 1, 1), tl.Shards(shard, ("noisy.wav", "clean.wav"), mono=False)
    parts = model, nn.L1Loss(), torch.optim.SGD(model.parameters(), 0.01)
    own = tl.Trainer(*parts, train=data, batch_size=1, sample_rate=16000, run_dir=tmp_path / "own", progress=False)
    for run in (recipe.fit(), own.fit(steps=1)):
        worst = run.suspects().iloc[0]
        assert worst["sample"].endswith("p1_4") and "silent" in " ".join(worst["reasons"])
