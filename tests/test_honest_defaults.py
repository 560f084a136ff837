"""Defaults that would otherwise flatter a score: shared samples, the seed, the batch size and a recipe's schedule."""

import copy
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset, random_split

import trainlab as tl
from trainlab.data.seeds import kept_generators, seed_at

INPUTS = torch.linspace(-1, 1, 64)[:, None]
PAIRS = TensorDataset(INPUTS, 3 * INPUTS)


def trainer(model=None, **options):
    if model is None:
        torch.manual_seed(0)
        model = nn.Linear(1, 1)
    return tl.Trainer(model, nn.MSELoss(), torch.optim.SGD(model.parameters(), 0.05), progress=False, **options)


def sounds(folder, names):
    generator = np.random.default_rng(0)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        tl.audio.write_audio(folder / name, 0.1 * generator.standard_normal(1600).astype("float32"), 8000)


class Folder(Dataset):
    def __init__(self, root):
        self.root, self.files = root, sorted(str(path.relative_to(root)) for path in root.rglob("*.wav"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return torch.ones(1), torch.ones(1)


def test_a_validation_folder_inside_the_training_folder_is_refused_before_anything_is_written(tmp_path):
    sounds(tmp_path / "data", ["0.wav", "1.wav", "2.wav", "valid/0.wav", "valid/1.wav"])
    sets = {"train": Folder(tmp_path / "data"), "valid": Folder(tmp_path / "data/valid"), "run_dir": tmp_path / "run"}
    for call in (lambda built: built.fit(steps=1), tl.Trainer.check):
        with pytest.raises(tl.TrainlabError, match="2 of the 2 samples of valid are also in train.*allow_overlap"):
            call(trainer(**sets))
    assert not (tmp_path / "run").exists()
    assert trainer(**sets, allow_overlap=True).fit(steps=1).step == 1


def test_the_same_folder_as_both_sets_and_namesakes_in_another_are_accepted(tmp_path):
    sounds(tmp_path / "first", ["0.wav", "1.wav", "2.wav"])
    sounds(tmp_path / "second", ["0.wav", "1.wav"])
    for valid in ("first", "second"):
        trainer(train=Folder(tmp_path / "first"), valid=Folder(tmp_path / valid)).check()


@pytest.mark.parametrize("row", ["{}.wav", "all.wav,0.0{0},0.1{0}"])
def test_rows_in_both_manifests_are_refused(tmp_path, row):
    sounds(tmp_path, ["all.wav", *(f"{number}.wav" for number in range(8))])

    def manifest(name, numbers):
        header = "path,start,end" if "," in row else "path"
        (tmp_path / name).write_text("\n".join([header, *map(row.format, numbers)]))
        return tl.Manifest(tmp_path / name)

    def step(model, batch):
        return model(batch["audio"][:, :1]).square().mean()

    options = {"train": manifest("train.csv", range(5)), "train_step": step, "valid_step": step}
    trainer(**options, test=manifest("apart.csv", range(5, 8))).check()
    with pytest.raises(tl.TrainlabError, match="1 of the 4 samples of test are also in train"):
        trainer(**options, test=manifest("test.csv", range(4, 8))).check()


def test_a_shard_in_both_sets_is_refused(tmp_path):
    for part in "abc":
        samples = ({"__key__": str(at), "x.npy": np.ones(1, "float32")} for at in range(4))
        tl.write_shards(samples, tmp_path / f"{part}.tar")

    def shards(parts):
        return tl.Shards([tmp_path / f"{part}.tar" for part in parts], ("x.npy", "x.npy"), cache=False)

    trainer(train=shards("ab"), valid=shards("c")).check()
    with pytest.raises(tl.TrainlabError, match="4 of the 8 samples of valid"):
        trainer(train=shards("ab"), valid=shards("bc")).check()


def test_samplers_over_one_dataset_count_for_what_they_draw():
    def loader(rows):
        return DataLoader(PAIRS, 8, sampler=SubsetRandomSampler(rows))

    trainer(train=loader(range(48)), valid=loader(range(48, 64))).check()
    with pytest.raises(tl.TrainlabError, match="8 of the 24 samples"):
        trainer(train=loader(range(48)), valid={"held": loader(range(40, 64))}).check()


def test_a_set_that_is_added_to_a_run_is_checked(tmp_path):
    trainer(train=Subset(PAIRS, range(48)), run_dir=tmp_path).fit(steps=1)
    with pytest.raises(tl.TrainlabError, match="also in train"):
        trainer(train=Subset(PAIRS, range(48)), valid=Subset(PAIRS, range(40, 64)), run_dir=tmp_path).fit(steps=2)


class Noisy(Dataset):
    generator = np.random.default_rng()

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.tensor([index + self.generator.random()]) / 50, torch.tensor([index / 50])


class Wrapped(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@pytest.mark.filterwarnings("ignore:The train dataset gave two different")
def test_another_random_split_does_not_resume_a_run(tmp_path):
    def fit(name, split, steps, wrap=lambda part: part, **options):
        train, valid = map(wrap, random_split(Noisy(), [40, 10], torch.Generator().manual_seed(split)))
        return trainer(train=train, valid=valid, run_dir=tmp_path / name, **options).fit(steps=steps)

    fit("plain", 1, 1)
    assert fit("plain", 1, 2).step == 2
    for options in ({}, {"allow_changes": ["train", "valid"]}):
        with pytest.raises(tl.TrainlabError, match="split in another way"):
            fit("plain", 2, 3, **options)
    assert fit("plain", 2, 3, allow_changes=["train", "valid"], allow_overlap=True).step == 3
    fit("wrapped", 1, 1, Wrapped)
    with pytest.raises(tl.TrainlabError, match="a different train dataset"):
        fit("wrapped", 2, 2, Wrapped)


def test_unseeded_repeats_differ_and_each_can_be_made_again(tmp_path):
    base = nn.Sequential(nn.Dropout(), nn.Linear(1, 1))

    def fit(name, epochs=2, **options):
        with kept_generators():
            seed_at(0, "as if torch had never been seeded")
            return trainer(copy.deepcopy(base), train=PAIRS, run_dir=tmp_path / name, **options).fit(epochs=epochs)

    def losses(run):
        return run.history("train/loss")["value"].tolist()

    first = fit("first")
    assert losses(first) != losses(fit("second"))
    assert losses(first) == losses(fit("again", seed=first.options["trainer"]["seed"]))
    assert losses(fit("first", epochs=3)) == losses(fit("longer", 3, seed=first.options["trainer"]["seed"]))


def test_runs_of_any_seed_are_scored_on_the_same_samples_and_crops():
    class Jittered(Wrapped):
        def __getitem__(self, index):
            return self.inner[index][0] + torch.randn(1), self.inner[index][1]

    first, second = (trainer(valid=Jittered(PAIRS), valid_subset=10, seed=seed).validate() for seed in (1, 2))
    assert first["valid/loss"] == second["valid/loss"] and len(first.samples()) == 10


def test_two_batch_sizes_in_one_call_are_refused():
    with pytest.raises(tl.TrainlabError, match="batch_size=32 would have no effect"):
        trainer(train=DataLoader(PAIRS, 16), batch_size=32)


@pytest.mark.filterwarnings("ignore:train is a DataLoader")
def test_a_later_batch_size_is_given_to_the_loader(tmp_path):
    built = trainer(train=DataLoader(PAIRS, 16, shuffle=True), run_dir=tmp_path / "run")
    built.fit(epochs=1)
    assert built.fork(batch_size=4).fit(epochs=2).step == 4 + 16
    events = built.configure(batch_size=8).fit(epochs=2).events()
    assert built.step == 4 + 8
    assert events.query("kind == 'option'")["subject"].tolist() == ["loader_batch_size"]

    def experiment():
        return trainer(train=DataLoader(PAIRS, 16), valid=PAIRS)

    trials = tl.sweep(experiment, {"batch_size": [2, 32]}, run_dir=tmp_path / "sweep", epochs=1).wait().trials()
    assert trials.set_index("batch_size")["step"].to_dict() == {2: 32, 32: 2}


@pytest.fixture
def classify(tmp_path):
    sounds(tmp_path / "sounds", [f"{label}/{number}.wav" for label in "ab" for number in range(5)])
    options = {"data.path": tmp_path / "sounds", "model.channels": 2, "export": False, "batch_size": 4}
    return lambda more={}: tl.recipe("classify", options | {"progress": False} | more, run_dir=tmp_path / "run")


def rates(run):
    return run.history("train/lr")["value"].to_numpy()


def test_a_new_recipe_run_has_a_schedule_as_long_as_itself(classify, tmp_path):
    for options, limits in [({"steps": 20}, {}), ({"epochs": 10}, {}), ({}, {"steps": 20})]:
        run = classify(options).fit(**limits)
        assert (run.options["trainer"]["scheduler.steps"], run.options["trainer"]["scheduler.warmup"]) == (run.step, 2)
        assert rates(run)[-1] < 0.05 * rates(run).max()
        assert classify(options).fit(**limits).step == run.step  # The same call is the same experiment.
        shutil.rmtree(tmp_path / "run")
    scheduler = classify({"steps": 20, "scheduler.warmup": 15}).config.scheduler
    assert (scheduler.steps, scheduler.warmup) == (20, 15)
    scheduler = classify({"steps": 20, "scheduler.steps": 700}).config.scheduler
    assert (scheduler.steps, scheduler.warmup) == (700, 30)


def test_a_resume_keeps_its_schedule_and_says_so(classify, capsys):
    before = rates(classify({"steps": 10}).fit())
    after = rates(classify({"steps": 14}).fit())
    assert after[:10].tolist() == before.tolist() and after[10:] == pytest.approx(0.02 * before.max())
    assert "schedule ends at step 10, so from there to step 14" in capsys.readouterr().out
    assert rates(classify({"steps": 30, "scheduler.steps": 30}).fit())[14] > 0.3 * before.max()


def test_a_sweep_does_not_mix_two_schedules(classify, tmp_path):
    def sweep(seeds, steps):
        space = {"seed": seeds, "data.path": str(tmp_path / "sounds"), "model.channels": 2, "export": False}
        return tl.sweep("classify", space, run_dir=tmp_path / "sweep", steps=steps).wait().trials()

    sweep([0], 2)
    assert sweep([0], 3)["step"].tolist() == [3]
    with pytest.raises(tl.TrainlabError, match="keeps the scheduler.steps=2 that it began with"):
        sweep([0, 1], 3)


@pytest.mark.parametrize(("monitor", "mode"), [("valid/loss", "min"), ("valid/accuracy", "max")])
def test_a_recipes_plateau_scheduler_follows_the_monitored_score(classify, monitor, mode):
    (schedule,) = classify({"scheduler.name": "plateau", "monitor": monitor}).components.schedules
    assert (schedule.monitor, schedule.scheduler.mode) == (monitor, mode)
