"""A sample is named only on evidence, and an outage or a curriculum is nobody's fault."""

import errno
import itertools
import shutil
import tarfile
import threading
import time
import unicodedata
import warnings

import numpy as np
import pytest
import torch
from jobs import At, until
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset, default_collate

import trainlab as tl
from trainlab.audio import write_audio
from trainlab.ui.curves import Reader
from trainlab.ui.overview import heading
from trainlab.ui.report import write_report


def trainer_for(run_dir, train, loss_fn=None, model=None, **options):
    torch.manual_seed(0)
    model = model or nn.Linear(4, 1)
    options = {"train": train, "batch_size": 8, "run_dir": run_dir, "progress": False} | options
    return tl.Trainer(model, loss_fn or nn.L1Loss(), torch.optim.SGD(model.parameters(), 0.05), **options)


def points(count=48, wrong=()):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    targets = inputs[:, :1].clone()
    targets[list(wrong)] += 20
    return TensorDataset(inputs, targets)


def flagged(table):
    return sorted(table["sample"][table["flagged"]])


def assert_same_weights(first, second):
    torch.testing.assert_close(first.weights("latest"), second.weights("latest"), atol=0, rtol=0)


# Rows


def mixup(items):
    inputs, targets = default_collate(items)
    partners = torch.randperm(len(items))
    return 0.8 * inputs + 0.2 * inputs[partners], 0.8 * targets + 0.2 * targets[partners]


REORDERING = {
    "sorts": lambda items: default_collate(sorted(items, key=lambda item: item[0][1])),
    "reverses": lambda items: default_collate(items[::-1]),
    "shuffles": lambda items: default_collate([items[at] for at in torch.randperm(len(items))]),
    "drops": lambda items: default_collate([item for item in items if item[0][2] < 1] or items),
    "repeats": lambda items: default_collate(items[1:] + items),
}


class Endless(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


@pytest.mark.filterwarnings("error:No loss is recorded")
@pytest.mark.parametrize("form", ["dataset", "workers", "stream"])
@pytest.mark.parametrize("kind", REORDERING)
def test_losses_follow_their_samples(tmp_path, kind, form):
    data = points(wrong=[9])
    options = {"collate_fn": REORDERING[kind], "num_workers": 2 * (form == "workers"), "valid": data, "guard": False}
    losses = trainer_for(tmp_path, Endless(data) if form == "stream" else data, **options).fit(2).sample_losses()
    assert set(losses.query("value > 10")["sample"]) == {"9"}
    assert losses.query("sample == '9'")["value"].min() > 10


def test_predictions_keep_their_order(tmp_path):
    trainer = trainer_for(tmp_path, data := points(), collate_fn=REORDERING["sorts"])
    torch.testing.assert_close(trainer.predict(data), trainer.model(data.tensors[0]))


def test_mixed_samples_get_no_loss_but_a_nan_is_found(tmp_path):
    (data := points(wrong=[9])).tensors[0][20] = torch.nan
    with pytest.warns(tl.TrainlabWarning, match="No loss is recorded.*mixes its samples"):
        run = (trainer := trainer_for(tmp_path, data, collate_fn=mixup)).fit(2)
    assert len(run.sample_losses()) == 0
    assert {name for names in run.incidents().query("verdict == 'data'")["samples"] for name in names} == {"20"}
    assert trainer.scan()["sample"][:2].tolist() == ["20", "9"]


@pytest.mark.parametrize("steps", [8, 5])
def test_steps_of_time_are_not_taken_for_samples(tmp_path, steps):
    data = [(clip, clip[:, :1]) for clip in torch.randn(16, steps, 4)]
    trainer = trainer_for(tmp_path, data, collate_fn=lambda items: [*map(pad_sequence, zip(*items, strict=True))])
    with pytest.warns(tl.TrainlabWarning, match="No loss is recorded.*time comes first"):
        assert len(trainer.fit(1).sample_losses()) == 0


def test_studying_a_collate_function_leaves_no_trace(tmp_path):
    class Counting:
        def __init__(self):
            self.calls = 0

        def __call__(self, items):
            self.calls += 1
            return default_collate(items[::-1])

    trainer_for(tmp_path, points(), valid=points(16), collate_fn=(counting := Counting())).fit(1)
    assert counting.calls == 6 + 2


def test_a_collate_function_with_an_iterator_is_not_tried_out(tmp_path):
    numbers, seen = itertools.count(), []

    def numbering(items):
        seen.append(next(numbers))
        return default_collate(items)

    with pytest.warns(tl.TrainlabWarning, match="No loss is recorded.*holds an iterator"):
        trainer_for(tmp_path, points(), collate_fn=numbering).fit(1)
    assert seen == [*range(6)]


# Names


class Named(Subset):
    def sample_id(self, index):
        return f"{self.indices[index]:02}.wav"


@pytest.mark.parametrize("kind", [Named, Subset])
def test_past_losses_keep_their_names(tmp_path, kind):
    data, name = points(wrong=[9]), "09.wav" if kind is Named else "9"
    for epochs, kept in enumerate([range(48), range(3, 48), [47, *range(1, 40)], range(48)], 1):
        run = trainer_for(tmp_path, kind(data, list(kept)), allow_changes=["train"], guard=False).fit(epochs)
        assert torch.equal(run.sample(name)[1], data[9][1])
    assert run.sample_losses().query("value > 10")["sample"].tolist() == [name] * 4
    assert run.suspects()["sample"][0] == name


def test_folds_agree_on_names(tmp_path):
    folds = torch.utils.data.random_split(points(wrong=[9]), [16] * 3, torch.Generator().manual_seed(0))
    for number, valid in enumerate(folds):
        train = ConcatDataset([fold for fold in folds if fold is not valid])
        assert trainer_for(tmp_path / str(number), train, valid=valid).fit(4).suspects()["sample"][0] == "9"
        run = trainer_for(tmp_path / f"without {number}", train, valid=valid, exclude=[9]).fit(1)
        assert run.sample_losses()["value"].max() < 10


def with_paths(names):
    return [{"input": torch.ones(4), "target": torch.ones(1), "path": name} for name in names]


@pytest.mark.filterwarnings("error::trainlab.TrainlabWarning")
@pytest.mark.parametrize(("stored", "typed"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_accents_match_however_they_are_written(tmp_path, stored, typed):
    data = with_paths(unicodedata.normalize(stored, name) for name in ("café.wav", "naïve.wav", "plain.wav"))
    trainer = trainer_for(tmp_path, data, exclude=[unicodedata.normalize(typed, "café.wav")])
    trainer.quarantine(unicodedata.normalize(typed, "naïve.wav"))
    assert set(trainer.fit(2).sample_losses()["sample"]) == {"plain.wav"}


def test_an_incident_says_where_the_crop_was(tmp_path):
    noise = np.random.default_rng(0).normal(size=64000) / 10
    for number in range(8):
        clean = noise * (np.arange(64000) < 800) if number == 5 else noise[:4000]
        write_audio(tmp_path / f"clean/{number}.wav", clean, 16000)
        write_audio(tmp_path / f"noisy/{number}.wav", clean + noise[: len(clean)][::-1] / 10, 16000)
    pairs = tl.PairedAudio(tmp_path / "noisy", tmp_path / "clean", seconds=0.25)

    def relative_error(output, target):
        return (output - target).square().sum(1) / target.square().sum(1)

    run = trainer_for(tmp_path / "run", pairs, relative_error, nn.PReLU()).fit(1)
    start, end = (incident := run.incident(1)).crops["5.wav"]
    assert f"5.wav (in the crop from {start:.2f} to {end:.2f} s, its target is all zeros)" in incident.message
    heard = incident.batch[0][incident.batches[0].names.index("5.wav")]
    assert torch.equal(heard, pairs.whole()[5][0][round(start * 16000) : round(end * 16000)])
    reasons = run.suspects()["reasons"][0]
    assert reasons[0].startswith("the crop from") and "silent for all" not in str(reasons)


# Outages


class Drive:
    """Files, some of which are away while a marker file exists."""

    def __init__(self, marker, error=errno.ENOENT, away=range(48), count=48):
        self.marker, self.error, self.away, self.data = marker, error, away, points(count)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        if self.marker.exists() and index in self.away:
            raise OSError(self.error, "The file is away") if self.error else RuntimeError("System error.")
        return self.data[index][0] + torch.randn(4) / 10, self.data[index][1]

    def leave(self):
        self.marker.touch()


class BriefOutage(tl.Plugin):
    """Takes data away after a step, and brings it back once the run has waited for it a little."""

    def __init__(self, step, leave, come_back):
        self.step, self.leave, self.come_back = step, leave, come_back

    def on_step(self, training, step):
        if step.number == self.step:
            self.leave()
            threading.Thread(target=self.outlast, args=[training.writer.folder.path / "train.log"]).start()

    def outlast(self, log):
        until(lambda: "waiting for" in log.read_text())
        time.sleep(0.5)
        self.come_back()


@pytest.mark.parametrize(
    ("drive", "form", "step"),
    [
        ({}, "dataset", 2),
        ({"error": None}, "dataset", 8),
        ({"away": range(30, 48)}, "dataset", 8),
        ({"away": range(0, 48, 2)}, "dataset", 8),
        ({"away": [3, 20, 41]}, "dataset", 8),  # one small drive among others
        ({"away": [7], "error": errno.ESTALE}, "dataset", 6),
        ({}, "dataset", 12),  # a validation meets it first
        ({}, "workers", 7),
        ({}, "stream", 8),
        ({"error": None}, "stream", 8),
    ],
)
def test_an_outage_changes_nothing(tmp_path, drive, form, step):
    def trained(name, step):
        files = Drive(tmp_path / "away", **drive)
        train = Endless(files) if form == "stream" else files
        options = {"valid": files, "num_workers": 2 * (form == "workers"), "batch_size": 8}
        outage = BriefOutage(step, files.leave, files.marker.unlink)
        return trainer_for(tmp_path / name, train, plugins=[outage], **options).fit(4)

    unbroken, waited = trained("unbroken", None), trained("waited", step)
    assert_same_weights(unbroken, waited)
    assert waited.history().equals(unbroken.history())
    assert (len(waited.incidents()), len(waited.problems()), waited.quarantined()) == (0, 0, [])
    assert "waiting for" in (log := (waited.path / "train.log").read_text()) and "the data is back" in log


def test_a_long_outage_saves_and_stops(tmp_path):
    files = Drive(tmp_path / "away")
    unbroken = trainer_for(tmp_path / "unbroken", files).fit(3)
    for _ in range(2):  # the second call finds it still away
        with pytest.warns(tl.TrainlabWarning, match="has been away for 0.005 minutes"):
            run = trainer_for(tmp_path / "run", files, plugins=[At(8, files.leave)], outage_minutes=0.005).fit(3)
        assert (run.status, run.step, len(run.incidents()), run.quarantined()) == ("stopped", 8, 0, [])
    with pytest.warns(tl.TrainlabWarning, match="cannot be read just now"):
        assert flagged(run.suspects()) == []
    files.marker.unlink()
    assert_same_weights(trainer_for(tmp_path / "run", files, plugins=[At(8, files.leave)]).fit(3), unbroken)


def test_a_second_drive_is_waited_for_in_full(tmp_path):
    files = Drive(tmp_path / "away", None, away=range(0, 48, 8))
    with pytest.warns(tl.TrainlabWarning, match="has been away"):
        run = trainer_for(tmp_path / "run", files, plugins=[At(6, files.leave)], outage_minutes=0.005).fit(4)
    assert (len(run.incidents()), run.quarantined()) == (0, [])


def test_the_first_validation_waits_and_flags_nothing(tmp_path):
    valid = Drive(tmp_path / "away", None)
    outage = BriefOutage(6, valid.leave, valid.marker.unlink)
    run = trainer_for(tmp_path / "short", points(), valid=valid, plugins=[outage]).fit(1)
    assert len(run.problems()) == 0

    options = {"valid": valid, "plugins": [At(6, valid.leave)], "outage_minutes": 0.005}
    run = (trainer := trainer_for(tmp_path / "long", points(), **options)).fit(1)
    with pytest.warns(tl.TrainlabWarning, match="48 samples of the valid set cannot be opened"):
        assert flagged(trainer.scan()) == []
    valid.marker.unlink()
    assert flagged(run.suspects()) == []


def test_shards_that_go_away_are_waited_for(tmp_path):
    (folder := tmp_path / "shards").mkdir()
    for number in range(3):
        with tarfile.open(folder / f"{number}.tar", "w") as shard:
            for row in range(8):
                np.save(file := tmp_path / f"{number}{row}.npy", np.full(4, row / 8, np.float32))
                shard.add(file, file.name)

    def trained(name, step):
        stream = tl.ShardStream(folder, transform=lambda sample: (sample["npy"], sample["npy"][:1]))
        elsewhere = tmp_path / "elsewhere"
        outage = BriefOutage(step, lambda: folder.rename(elsewhere), lambda: elsewhere.rename(folder))
        return trainer_for(tmp_path / name, stream, plugins=[outage], batch_size=4).fit(3)

    assert_same_weights(trained("unbroken", None), waited := trained("waited", 7))
    assert "the data is back" in (waited.path / "train.log").read_text()


def test_a_wait_is_shown_and_can_be_steered(tmp_path):
    files = Drive(tmp_path / "away")
    run = (trainer := trainer_for(tmp_path / "run", files, plugins=[At(8, files.leave)])).start(3)
    until(lambda: run.folder.about().get("waiting"))
    assert "the data is taken to be away" in str(heading(Reader(run), run.status))
    trainer.save()
    trainer.pause()
    assert (run.status, run.step) == ("paused", 8)
    trainer.resume()
    tl.Run.open(run.path).stop()
    assert (run.status, run.step, run.folder.about()["waiting"]) == ("stopped", 8, None)


def test_a_quarantined_file_that_is_deleted_is_no_sign_of_an_outage(tmp_path):
    files = Drive(tmp_path / "away", away=[7, 8])
    trainer = trainer_for(tmp_path / "run", files, outage_minutes=0.005)
    trainer.fit(1)
    trainer.quarantine("8")
    files.leave()
    run = trainer.fit(3)
    assert (run.status, sorted(run.quarantined())) == ("finished", ["7", "8"])


def test_one_file_that_is_gone_is_still_named(tmp_path):
    files = Drive(tmp_path / "away", away=[7])
    run = trainer_for(tmp_path / "run", files, plugins=[At(6, files.leave)], outage_minutes=0.005).fit(4)
    assert (run.status, run.quarantined()) == ("finished", ["7"])


@pytest.mark.parametrize("lost_at", [6, 12])
def test_a_validation_that_lost_its_samples_does_not_count(tmp_path, lost_at):
    valid = Drive(tmp_path / "away", away=range(20, 48))
    valid.data.tensors[1][20:] += 3 * (-1) ** torch.arange(28)[:, None]  # so the rest alone score better
    plugins = [At(lost_at, valid.leave), At(lost_at + 1, valid.marker.unlink)]
    trainer = trainer_for(tmp_path / "run", points(), valid=valid, plugins=plugins, outage_minutes=0.005)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(trainer.config.optimizer, patience=0)
    run = trainer.configure(scheduler=plateau).fit(3, patience=2, targets="valid/loss < 1")
    assert run.history("valid/loss").set_index("step")["value"].idxmin() == lost_at
    assert run.history("valid/incomplete")[["step", "value"]].values.tolist() == [[lost_at, 28 / 48]]
    assert run.summary()["best_step"] == run.folder.checkpoint("best").step == run.step == 18
    assert set(run.history("train/lr")["value"]) == {0.05}
    assert "had no loss" not in str(run.suspects()["reasons"].tolist())


# Harder data, and collapse


class Curriculum(TensorDataset):
    noise = 0.0

    def set_epoch(self, epoch):
        self.noise = 1.0 * (epoch >= 3)

    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + self.noise * torch.randn(4), target


@pytest.mark.parametrize("options", [{"checkpoint_every": "30 steps"}, {"valid": points()}, {}])
def test_harder_data_is_not_divergence(tmp_path, options):
    guard = tl.Guard(on_divergence="rollback")
    run = trainer_for(tmp_path, Curriculum(*points(320).tensors), nn.MSELoss(), guard=guard, **options).fit(6)
    assert "harder data" in set(run.events()["kind"])
    assert len(run.incidents()) == 0 and set(run.history(branch="all")["branch"]) == {0}


def test_nor_is_data_that_hardens_slowly(tmp_path):
    class Ramp(Curriculum):
        def set_epoch(self, epoch):
            self.noise = max(epoch - 2, 0) / 5

    run = trainer_for(tmp_path, Ramp(*points(320).tensors), nn.MSELoss()).fit(12)
    assert "divergence" not in set(run.incidents()["kind"])


@pytest.mark.parametrize("options", [{"checkpoint_every": "30 steps"}, {}])
@pytest.mark.parametrize("step", [120, 128])
def test_a_real_divergence_still_is(tmp_path, options, step):
    def spoil():
        trainer.model.weight.data.add_(2)
        trainer.config.optimizer.param_groups[0]["lr"] = 1e-6

    trainer = trainer_for(tmp_path, points(320), nn.MSELoss(), plugins=[At(step, spoil)], **options)
    run = trainer.fit(6)
    assert "divergence" in set(run.incidents()["kind"]) and "harder data" not in set(run.events()["kind"])


@pytest.mark.parametrize(("rate", "kinds"), [(1e-7, ["collapsed output"]), (1e-3, [])])
def test_an_output_that_starts_quiet_must_grow(tmp_path, rate, kinds):
    model = nn.Linear(4, 4, bias=False)
    model.weight.data = 1e-4 * torch.eye(4)
    trainer = trainer_for(tmp_path, TensorDataset(*points().tensors[:1] * 2), nn.MSELoss(), model)
    trainer.config.optimizer.param_groups[0]["lr"] = rate
    assert trainer.fit(steps=120).incidents()["kind"].tolist() == kinds


# A run without its dataset


def test_a_reopened_run_says_that_checks_were_skipped_or_has_kept_them(tmp_path):
    (data := points()).tensors[0][11] *= 1000
    data.tensors[0][11, 0] = data.tensors[1][11, 0]
    run = trainer_for(tmp_path / "run", points(), valid=DataLoader(data, 8)).fit(3)
    with pytest.warns(tl.TrainlabWarning, match="signal checks were skipped"):
        assert tl.Run.open(run.path).suspects()["note"].str.contains("signal checks were skipped").all()
        assert "signal checks were skipped" in write_report(tl.Run.open(run.path), tmp_path / "report.html").read_text()

    with_data = run.suspects()
    assert "far larger than the others'" in str(with_data["reasons"][0])
    with warnings.catch_warnings(action="error"):
        moved = tl.Run.open(shutil.move(run.path, tmp_path / "moved"))
        assert moved.suspects().equals(with_data)
    assert torch.equal(moved.sample("valid/11")[0], data[11][0])
