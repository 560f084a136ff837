"""The guard removes no real data unnoticed, and a name that the user gives always means a sample."""

import random

import numpy as np
import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

import trainlab as tl

pytestmark = pytest.mark.filterwarnings("ignore:(Training stopped|train is)")


class Clips(Dataset):
    """Samples of classes 0 and 1 by turns, but for the `rare`, which are of class 2. The `bad` have a `fault`."""

    def __init__(self, count=120, bad=(), fault="unreadable", rare=(), path=None, first=0):
        self.count, self.bad, self.fault, self.rare, self.path, self.first = count, {*bad}, fault, {*rare}, path, first

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        label = 2 if index in self.rare else index % 2
        inputs = torch.tensor([*torch.eye(3)[label], (self.first + index) / 1000])
        if index in self.bad:
            if self.fault == "unreadable":
                raise RuntimeError("Format not recognised")
            inputs[0] = torch.nan
        return {"input": inputs, "target": label, "path": self.path(index)} if self.path else (inputs, label)


class Named(Clips):
    def __init__(self, *arguments, name="{:03}.wav".format, **options):
        super().__init__(*arguments, **options)
        self.sample_id = name


class Streamed(IterableDataset):
    def __init__(self, data, shuffled=True):
        self.data, self.shuffled = data, shuffled

    def __iter__(self):
        indexes = range(len(self.data))
        return (self.data[at] for at in (random.sample(indexes, len(indexes)) if self.shuffled else indexes))


class Tracker(tl.Plugin):
    """Notes which samples each epoch really trained on, by the number that each holds."""

    def __init__(self):
        self._epochs = {}

    def on_step(self, training, step):
        for batch in step.batches:
            inputs = batch.data["input"] if isinstance(batch.data, dict) else batch.data[0]
            self._epochs.setdefault(training.row_epoch, []).extend((1000 * inputs[:, 3]).round().int().tolist())

    def missed(self, epoch, count=120):
        return sorted({*range(count)} - {*self._epochs[epoch]})


def trainer_for(run_dir, train, outputs=3, loss_fn=None, **options):
    torch.manual_seed(0)
    model = nn.Linear(4, outputs)
    options = {"train": train, "batch_size": 8, "run_dir": run_dir, "progress": False} | options
    return tl.Trainer(model, loss_fn or nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), 0.05), **options)


def stopped_for(run):
    assert run.status == "stopped"
    return run.summary()["reason"]


def sharded(folder, data, kind, key=lambda at: f"{at:03}"):
    """Twelve shards of ten. An unreadable sample holds bytes that are no array."""

    def stored(at):
        inputs, label = (b"cut short", at % 2) if at in data.bad and data.fault == "unreadable" else data[at]
        return {"__key__": key(at), "x.npy": inputs if isinstance(inputs, bytes) else np.asarray(inputs), "cls": label}

    for number in range(12):
        tl.write_shards(map(stored, range(10 * number, 10 * number + 10)), folder / f"{number:02}.tar")
    return kind(folder, ("x.npy", "cls"), cache=False, **({"shuffle": 20} if kind is tl.ShardStream else {}))


# Lost groups

FEW, SCATTERED = (11, 50, 97), (4, 31, 50, 88)
FAULTS = pytest.mark.parametrize("fault", ["unreadable", "nan"])
IN_FOLDERS = lambda at: f"data/{'field' if at in FEW else 'studio'}/{at}/mix.wav"  # noqa: E731


@FAULTS
@pytest.mark.parametrize("form", [lambda data: data, lambda data: DataLoader(data, 8, shuffle=True)])
def test_a_lost_class_stops_the_run(tmp_path, fault, form):
    run = trainer_for(tmp_path, form(Clips(bad=FEW, fault=fault, rare=FEW))).fit(3)
    assert "class 2" in stopped_for(run) and run.step == 15


@pytest.mark.parametrize(("outputs", "rare"), [(3, FEW), (2, ())])
def test_so_it_does_with_a_step_that_gives_only_its_loss(tmp_path, outputs, rare):
    def fitted(name, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, outputs))
        options |= {"train": Clips(bad=FEW, rare=rare), "run_dir": tmp_path / name, "progress": False}
        options["train_step"] = lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1])
        return tl.Trainer(model, None, torch.optim.Adam(model.parameters()), **options).fit(1)

    run, meant = fitted("run"), fitted("meant", exclude=FEW, guard=False)
    assert "class 2" in stopped_for(run) if rare else run.status == "finished"
    torch.testing.assert_close(run.weights("latest"), meant.weights("latest"), atol=0, rtol=0)


def test_so_it_does_in_a_stream(tmp_path):
    assert "class 2" in stopped_for(trainer_for(tmp_path, Streamed(Clips(bad=FEW, fault="nan", rare=FEW))).fit(3))


def test_so_it_does_in_a_generator_that_cannot_be_read_again(tmp_path):
    data = Clips(bad=range(5, 120, 20), fault="nan", rare=range(5, 120, 20))
    assert "class 2" in stopped_for(trainer_for(tmp_path, (data[at] for at in range(120))).fit(steps=14))


def test_the_end_of_a_class_in_a_sorted_stream_is_not_the_class(tmp_path):
    data = Streamed(Clips(bad=[37, 38, 39], fault="nan", rare=range(40)), shuffled=False)
    assert trainer_for(tmp_path, data).fit(2).status == "finished"


class Formed(Clips):
    def __init__(self, form, *arguments, **options):
        super().__init__(*arguments, **options)
        self.form = form

    def __getitem__(self, index):
        return self.form(*super().__getitem__(index), index)


FORMS = {  # how an item is made, and where its inputs and its label are
    "length": (lambda inputs, label, at: (inputs, label, 0 if at in FEW else 16000), 0, 1),
    "index first": (lambda inputs, label, at: (at, inputs, label), 1, 2),
    "speaker": (lambda inputs, label, at: (inputs, label, 1 + at % 5), 0, 1),
    "flag": (lambda inputs, label, at: (inputs, label, at % 7 == 0), 0, 1),
    "any key": (lambda inputs, label, at: {"audio": inputs, "class_id": label, "weight": 1.0}, "audio", "class_id"),
    "float": (lambda inputs, label, at: (inputs, float(label)), 0, 1),
    "smoothed": (lambda inputs, label, at: (inputs, 0.9 * torch.eye(3)[label] + 0.1 / 3), 0, 1),
}


@FAULTS
@pytest.mark.parametrize("form", FORMS)
def test_the_label_may_be_any_field(tmp_path, form, fault):
    item, inputs, label = FORMS[form]

    def step(model, batch):
        target = batch[label] if batch[label].ndim == 2 else batch[label].long()
        return nn.functional.cross_entropy(model(batch[inputs]), target, reduction="none")

    def fitted(name, rare):
        model, data = nn.Linear(4, 3), Formed(item, bad=FEW, fault=fault, rare=rare)
        options = {"train": data, "train_step": step, "run_dir": tmp_path / name, "progress": False}
        return tl.Trainer(model, None, torch.optim.SGD(model.parameters()), **options).fit(1)

    assert "class 2" in stopped_for(fitted("lost", FEW))
    assert fitted("scattered", range(0, 120, 3)).status == "finished"


@pytest.mark.parametrize("bad", [[17], [17, 140], [17, 140, 230, 261]])
@pytest.mark.parametrize(("first_label", "outputs"), [(1, 3), (0, 3), (0, 4)])
def test_a_few_broken_files_are_not_taken_for_an_unused_output(tmp_path, bad, first_label, outputs):
    data = Formed(lambda inputs, label, at: (inputs, first_label + label), 300, bad)
    assert trainer_for(tmp_path, data, outputs, valid=data, batch_size=50).fit(1).status == "finished"


@FAULTS
def test_two_files_are_never_a_lost_group(tmp_path, fault):
    data = Named(bad=FEW[:2], fault=fault, rare=FEW[:2], name=IN_FOLDERS)
    data.classes = ["speech", "music", "alarm"]
    assert trainer_for(tmp_path, data, valid=data).fit(3).status == "finished"


def test_a_large_set_is_read_again_only_until_the_doubt_is_gone(tmp_path):
    reads = []
    data = Formed(lambda inputs, label, at: reads.append(at) or (inputs, label), 50_000, [1, 3, 5], "nan")
    assert trainer_for(tmp_path, data, shuffle=False).fit(steps=2).status == "finished"
    assert len(reads) < 1500


@FAULTS
@pytest.mark.parametrize("every", [tl.epochs(1), tl.steps(1000)])
def test_a_class_that_validation_has_lost_stops_the_run_with_no_score(tmp_path, fault, every):
    def trainer(**options):
        valid = Named(bad=FEW, fault=fault, rare=FEW)
        return trainer_for(tmp_path, Clips(rare=FEW), valid=valid, validate_every=every, **options)

    for _ in range(2):
        run = trainer().fit(1)
        assert "valid set has lost" in stopped_for(run) and "class 2" in stopped_for(run)
        assert run.step == 15 and not run.summary()["best"]
    run = trainer(exclude=[f"valid/{at:03}.wav" for at in FEW]).fit(2)
    assert run.status == "finished" and "valid/loss" in run.summary()["best"]


@FAULTS
def test_a_test_set_that_has_lost_a_class_is_refused(tmp_path, fault):
    lost = Clips(bad=FEW, fault=fault, rare=FEW)
    (trainer := trainer_for(tmp_path / "run", Clips(rare=FEW))).fit(1)
    with pytest.raises(tl.TrainlabError, match="The test set has lost .*class 2"):
        trainer.test(lost)
    assert trainer.test(Clips(bad=SCATTERED, fault=fault, rare=FEW)).left_out == {"test/loss": 4}
    (lenient := trainer_for(tmp_path / "lenient", Clips(rare=FEW), guard=tl.Guard(max_dropped=1))).fit(1)
    assert lenient.test(lost).left_out == {"test/loss": 3}


@FAULTS
def test_so_it_does_with_one_output_for_each_class(tmp_path, fault):
    class Tagged(Clips):
        def __getitem__(self, index):
            inputs, label = super().__getitem__(index)
            return inputs, torch.eye(3)[label]

    run = trainer_for(tmp_path, Tagged(bad=FEW, fault=fault, rare=FEW), loss_fn=nn.BCEWithLogitsLoss()).fit(3)
    assert "class 2" in stopped_for(run)


@FAULTS
@pytest.mark.parametrize("goal", [{"steps": 13}, {"epochs": 1}])
def test_a_run_that_lost_a_class_never_counts_as_finished_until_that_is_meant(tmp_path, fault, goal):
    data = Named(bad=FEW, fault=fault, rare=FEW)
    for _ in range(2):
        assert "011.wav" in stopped_for(trainer_for(tmp_path, data, shuffle=False).fit(**goal))
    meant = trainer_for(tmp_path, data, shuffle=False, exclude=["011.wav", "050.wav", "097.wav"])
    assert meant.fit(**goal).status == meant.fit(epochs=4).status == "finished"


def test_the_count_survives_resumes_and_the_user_can_take_the_quarantine_over(tmp_path):
    data, guard = Named(bad=FEW, fault="nan", name=IN_FOLDERS), tl.Guard(quarantine_after=1)
    for _ in range(3):
        (trainer := trainer_for(tmp_path, data, guard=guard)).advance(5)
    assert "3 of the 3 samples of the folder data/field" in stopped_for(trainer.run)
    assert "data/field" in stopped_for(trainer.fit(3))
    trainer.quarantine(trainer.run.quarantined())
    assert trainer.fit(3).status == "finished"


def test_a_class_that_goes_bad_between_two_calls(tmp_path):
    trainer_for(tmp_path, Clips(rare=FEW)).fit(1)
    assert "class 2" in stopped_for(trainer_for(tmp_path, Clips(bad=FEW, rare=FEW)).fit(3))
    assert trainer_for(tmp_path, Clips(rare=FEW)).fit(3).status == "finished"


@FAULTS
def test_a_lost_dataset_among_joined_ones(tmp_path, fault):
    run = trainer_for(tmp_path, Clips() + Clips(4, range(4), fault)).fit(2)
    assert "4 of the 4 samples of joined dataset 2 of 2" in stopped_for(run)


@pytest.mark.parametrize("kind", [tl.Shards, tl.ShardStream])
def test_a_lost_shard(tmp_path, kind):
    data = sharded(tmp_path / "shards", Clips(bad=range(30, 37)), kind)
    assert "7 of the 10 samples of the shard 03.tar" in stopped_for(trainer_for(tmp_path / "run", data, 2).fit(2))


def test_a_lost_stretch_of_samples_that_have_no_names(tmp_path):
    assert "9 samples that lie next to" in stopped_for(trainer_for(tmp_path, Clips(bad=range(40, 49)), 2).fit(2))


@FAULTS
@pytest.mark.parametrize("outputs", [3, 1000])
@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"sample_weights": [1.0] * 120}])
def test_scattered_faults_stop_nothing(tmp_path, fault, outputs, options):
    data = Named(bad=SCATTERED, fault=fault, rare=FEW, name=IN_FOLDERS)
    for steps in (1, 7, 20, 150):
        run = trainer_for(tmp_path, data, outputs, **options).fit(steps=steps)
        assert run.status == "finished", run.summary()["reason"]
    assert sorted(run.quarantined()) == sorted(map(IN_FOLDERS, SCATTERED))


# Namesakes and places

SEGMENTS = lambda at: f"{at // 4}.wav"  # noqa: E731
ALIKE = {
    "joined": lambda: Named(60, [13], "nan") + Named(60, first=60),
    "repeated ids": lambda: Named(120, [13], "nan", name=SEGMENTS),
    "segments": lambda: Clips(120, [13], "nan", path=SEGMENTS),
    "streamed segments": lambda: Streamed(Clips(120, [13], "nan", path=SEGMENTS)),
    "a loader of those": lambda: DataLoader(Streamed(Clips(120, [13], "nan", path=SEGMENTS)), 8),
    "a shuffled stream": lambda: Streamed(Clips(120, [13], "nan")),
    "a loader of that": lambda: DataLoader(Streamed(Clips(120, [13], "nan")), 8),
    "an ordered stream": lambda: Streamed(Clips(120, [13], "nan"), shuffled=False),
}


@pytest.mark.parametrize("form", ALIKE)
def test_only_the_bad_sample_is_left_out(tmp_path, form):
    tracker, guard = Tracker(), tl.Guard(quarantine_after=1)
    for steps in (4, 22, 60):
        run = trainer_for(tmp_path, ALIKE[form](), 2, guard=guard, plugins=[tracker]).fit(steps=steps)
    assert [tracker.missed(epoch) for epoch in range(1, 5)] == [[13]] * 4
    assert len(run.incidents()) == (4 if form in ("a shuffled stream", "a loader of that") else 1)


@pytest.mark.parametrize("kind", [tl.Shards, tl.ShardStream])
def test_shards_that_reuse_some_keys(tmp_path, kind):
    data = sharded(tmp_path / "shards", Clips(bad=[13]), kind, key=lambda at: str(at % 10 or at))
    run = trainer_for(tmp_path / "run", data, 2, plugins=[tracker := Tracker()]).fit(4)
    assert tracker.missed(4) == [13] and len(run.quarantined()) == 1 and len(run.incidents()) == 2


@pytest.mark.parametrize(
    ("form", "name", "workers"),
    [("joined", "013.wav#13", 0), ("repeated ids", "3.wav#13", 1), ("segments", "3.wav#13", 1)],
)
def test_the_tables_tell_namesakes_apart(tmp_path, form, name, workers):
    run = trainer_for(tmp_path / "first", ALIKE[form](), 2, num_workers=workers).fit(3)
    assert run.quarantined() == [name] and run.sample_losses().query("epoch == 3")["sample"].nunique() == 119
    suspects = run.suspects()
    assert suspects["sample"][0] == name
    tracker = Tracker()
    run = trainer_for(tmp_path / "second", ALIKE[form](), 2, exclude=[name], plugins=[tracker]).fit(1)
    assert tracker.missed(1) == [13] and run.incidents().empty


def test_a_file_name_means_all_its_segments_but_not_two_corpora(tmp_path):
    trainer_for(tmp_path, ALIKE["segments"](), 2, exclude=["3.wav"], plugins=[tracker := Tracker()]).fit(1)
    assert tracker.missed(1) == [12, 13, 14, 15]
    with pytest.raises(tl.TrainlabError, match="Name those meant: 013.wav#13, 013.wav#73"):
        trainer_for(tmp_path / "joined", ALIKE["joined"](), 2).quarantine("013.wav")


@pytest.mark.parametrize("train", [Named(), Streamed(Clips(path="{:03}.wav".format))])
def test_a_validation_sample_of_the_same_name_stays(tmp_path, train):
    valid = Named(8) if isinstance(train, Named) else Clips(8, path="{:03}.wav".format)
    losses = trainer_for(tmp_path, train, valid=valid, exclude=["003.wav"]).fit(1).sample_losses()
    assert losses.query("sample == '003.wav'")["set"].tolist() == ["valid"]


def test_the_user_cannot_name_a_place_in_a_shuffled_stream(tmp_path):
    assert trainer_for(tmp_path / "ordered", Streamed(Clips(), shuffled=False), exclude=[5]).fit(2).step == 30
    with pytest.raises(tl.TrainlabError, match="'5' is a place in the stream"):
        trainer_for(tmp_path / "shuffled", Streamed(Clips()), exclude=[5]).fit(2)


def test_a_quarantine_holds_when_urls_are_signed_afresh(tmp_path):
    for epochs, password in enumerate(["first-password", "second-password"], 2):
        url = f"https://anna:{password}@example.org/{{}}.wav".format
        trainer = trainer_for(tmp_path, Named(bad=[13], name=url), 2, exclude=[url(7)], plugins=[tracker := Tracker()])
        trainer.quarantine(url(9))
        run = trainer.fit(epochs)
    assert tracker.missed(3) == [7, 9, 13] and len(run.incidents()) == 2 and "password" not in str(run.quarantined())
    assert torch.equal(run.sample(url(3))[0], Clips()[3][0])


def test_a_quarantine_that_was_saved_with_passwords_still_holds(tmp_path):
    url = "https://anna:first-password@example.org/{}.wav".format
    run = trainer_for(tmp_path, Named(name=url), 2).fit(1)
    for path in (run.folder.path / "checkpoints").rglob("*.pt"):
        saved = torch.load(path)
        saved["plugins"]["Quarantine"]["held"] = {url(9): "user", url(13): "guard"}
        torch.save(saved, path)
    run = trainer_for(tmp_path, Named(name=url), 2, plugins=[tracker := Tracker()]).fit(2)
    assert tracker.missed(2) == [9, 13] and "password" not in str(run.quarantined())


def on_two_ranks(root):
    lost = trainer_for(root / "lost", Clips(bad=FEW, fault="nan", rare=FEW)).fit(2)
    runs = [trainer_for(root / form, ALIKE[form](), 2).fit(3) for form in ("segments", "streamed segments")]
    unscored = trainer_for(root / "unscored", Clips(), valid=Clips(bad=FEW, rare=FEW)).fit(2)
    assert "valid set has lost" in stopped_for(unscored)
    return stopped_for(lost), [(len(run.sample_losses().query("epoch == 3")), run.quarantined()) for run in runs]


def test_ranks_agree_on_all_this(tmp_path):
    for reason, outcomes in on_ranks(2, on_two_ranks, tmp_path):
        assert "3 of the 3 samples of class 2" in reason and outcomes == [(119, ["3.wav#13"]), (119, ["3.wav"])]


@pytest.mark.parametrize("form", ["joined", "segments", "a shuffled stream"])
def test_so_do_a_rollback_and_a_fork(tmp_path, form):
    options = {"guard": tl.Guard(on_bad="rollback"), "plugins": [Tracker()], "accumulate": 2}
    (trainer := trainer_for(tmp_path / "run", ALIKE[form](), 2, **options)).fit(1)
    child = trainer.fork(0, tmp_path / "fork")
    assert child.fit(1).status == "finished"
    for one in (trainer, child):
        assert len(one.run.sample_losses()) == 119 and one.config.plugins[0].missed(1) == [13]


# Names that match nothing

IN_DATA = "data/{}.wav".format
UNLISTED = {
    "listed": lambda: Named(name=IN_DATA),
    "few items": lambda: Clips(path=IN_DATA),
    "many items": lambda: Clips(600, path=IN_DATA),
    "a stream": lambda: Streamed(Clips(path=IN_DATA)),
}


@pytest.mark.parametrize("form", UNLISTED)
@pytest.mark.parametrize("wrong", ["/home/data/3.wav", "data/3.flac", "data\\3.wav"])
def test_a_near_miss_is_refused_before_the_sample_is_trained_on(tmp_path, form, wrong):
    tracker = Tracker()
    with pytest.raises(tl.TrainlabError, match="did you mean 'data/3.wav'"):
        trainer_for(tmp_path, UNLISTED[form](), exclude=["data/4.wav", wrong], plugins=[tracker]).fit(1)
    assert not tracker._epochs or {3, 4} <= {*tracker.missed(1)}


@pytest.mark.parametrize("form", UNLISTED)
def test_any_name_that_matches_nothing_is_refused_unless_that_is_allowed(tmp_path, form):
    names = ["data/4.wav", "elsewhere.wav"]
    with pytest.raises(tl.TrainlabError, match="No sample is called 'elsewhere.wav'.*allow_unmatched=True"):
        trainer_for(tmp_path, UNLISTED[form](), exclude=names).fit(1)
    trainer = trainer_for(tmp_path, UNLISTED[form](), exclude=names, allow_unmatched=True)
    assert "data/4.wav" not in {*trainer.fit(1).sample_losses()["sample"]}
    with pytest.raises(tl.TrainlabError, match="did you mean 'data/5.wav'"):
        trainer.quarantine("data/5.flac")
    trainer.quarantine("data/5.wav")
    assert trainer.fit(3).sample_losses().query("sample == 'data/5.wav'")["epoch"].tolist() == [1]


def test_a_short_run_on_a_short_stream_refuses_too(tmp_path):
    with pytest.raises(tl.TrainlabError, match="No sample is called 'elsewhere.wav'"):
        trainer_for(tmp_path, UNLISTED["a stream"](), exclude=["elsewhere.wav"]).fit(steps=1)


@pytest.mark.parametrize("form", ["listed", "few items", "many items"])
def test_a_name_may_leave_off_the_folders_in_front(tmp_path, form):
    trainer = trainer_for(tmp_path, UNLISTED[form](), exclude=["3.wav"], plugins=[tracker := Tracker()])
    trainer.quarantine("7.wav")
    assert trainer.fit(1).quarantined() == ["data/7.wav"] and tracker.missed(1) == [3, 7]


def test_a_review_of_other_samples_is_refused(tmp_path):
    (table := tmp_path / "review.csv").write_text("sample,set,decision\n003.flac,train,exclude\n")
    with pytest.raises(tl.TrainlabError, match="did you mean '003.wav'"):
        trainer_for(tmp_path / "run", Named(), review=table).fit(1)


@pytest.mark.filterwarnings("ignore:Left out")
def test_an_audits_list_may_name_files_that_have_no_partner(tmp_path):
    noise = np.random.default_rng(0).normal(size=(9, 8000)) / 10
    for at in range(8):
        tl.audio.write_audio(tmp_path / f"noisy/{at}.wav", noise[at] + noise[8] / 10, 16000)
        tl.audio.write_audio(tmp_path / f"clean/{at or 'lost'}.wav", noise[at] * (at != 5), 16000)
    folders = tmp_path / "noisy", tmp_path / "clean"
    listed = tl.write_exclusions(tl.audit(*folders, progress=False), tmp_path / "exclude.txt")
    assert {"0.wav", "lost.wav", "5.wav"} <= {*tl.read_exclusions(listed)}
    model, options = nn.PReLU(), {"exclude": listed, "run_dir": tmp_path / "run", "progress": False}
    trainer = tl.Trainer(
        model, nn.L1Loss(), torch.optim.SGD(model.parameters()), train=tl.PairedAudio(*folders), **options
    )
    assert "5.wav" not in {*trainer.fit(1).sample_losses()["sample"]}


def test_one_list_serves_every_fold_and_the_test_set(tmp_path):
    data, test = Named(), Named(8, name="test {}.wav".format)
    train = ConcatDataset([Subset(data, range(40)), Subset(data, range(80, 120))])
    trainer = trainer_for(tmp_path, train, test=test, exclude=["003.wav", "050.wav", "test 1.wav"])
    assert len(trainer.fit(1).sample_losses()) == 79
    assert trainer.test().asked["test"] == {f"test {at}.wav" for at in range(8) if at != 1}
