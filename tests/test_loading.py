"""Loading under the real Trainer: whole batches, workers that last, and streams that are resumed."""

import multiprocessing
import os
import random

import datasets
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

import trainlab as tl

pytestmark = pytest.mark.filterwarnings("ignore:train is (a DataLoader|read as a stream)")


def trainer_for(run_dir, train, **options):
    """A trainer, and the list that the inputs of its training steps go to."""
    torch.manual_seed(0)
    model, seen = nn.Linear(1, 1), []

    def step(model, batch):
        inputs = batch["input"] if isinstance(batch, dict) else batch[0]
        if model.training:
            seen.append(inputs[:, 0].tolist())
        return model(inputs)[:, 0].abs()

    options = {"train": train, "train_step": step, "run_dir": run_dir, "progress": False, "guard": False} | options
    return tl.Trainer(model, None, torch.optim.SGD(model.parameters(), 0.001), **options), seen


def joined(batches):
    return [number for batch in batches for number in batch]


# Whole batches


class Noisy(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 7:
            raise ValueError("It is damaged.")
        return torch.randn(1) + random.random(), index


class NoisyInBatches(Noisy):
    def __getitems__(self, indexes):
        return [self[index] for index in indexes]


@pytest.mark.parametrize("workers", [0, 1])
def test_samples_of_whole_batches_keep_their_randomness_and_names(tmp_path, workers):
    singly, expected = trainer_for(tmp_path / "singly", Noisy(), batch_size=4, guard=True)
    together, seen = trainer_for(tmp_path / "whole", NoisyInBatches(), batch_size=4, guard=True, num_workers=workers)
    assert together.fit(2).incidents()["samples"].tolist() == singly.fit(2).incidents()["samples"].tolist()
    assert seen == expected and len(joined(seen)) == 22


def test_a_transform_of_a_table_gets_whole_batches(tmp_path):
    def centred(columns):
        numbers = torch.tensor(columns["number"], dtype=torch.float32)[:, None]
        return {"input": numbers - numbers.mean()}

    table = datasets.Dataset.from_dict({"number": [number**2 for number in range(12)]}).with_transform(centred)
    loader = DataLoader(Subset(table, range(8)), 4)
    trainer, seen = trainer_for(tmp_path, loader)
    assert len(trainer.fit(1).sample_losses()) == 8
    assert seen == [batch["input"][:, 0].tolist() for batch in loader]


# Workers


class Signing(Dataset):
    """Leaves a file for each worker that has loaded from it."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            (self.folder / str(os.getpid())).touch()
        return torch.randn(1), index


@pytest.mark.parametrize(("plugins", "started"), [([], [1, 2]), ([tl.Plugin()], [4, 5])])
def test_workers_last_unless_a_plugin_might_change_the_data(tmp_path, plugins, started):
    train, valid, before = Signing(tmp_path / "train"), Signing(tmp_path / "valid"), multiprocessing.active_children()
    trainer, seen = trainer_for(tmp_path / "run", train, valid=valid, batch_size=2, num_workers=1, plugins=plugins)
    trainer.fit(4)
    # One batch is validated before training begins, by a worker of its own.
    assert [len([*data.folder.iterdir()]) for data in (train, valid)] == started
    assert multiprocessing.active_children() == before
    alone, expected = trainer_for(tmp_path / "alone", train, valid=valid, batch_size=2)
    alone.fit(4)
    assert seen == expected


# Streams


class Clocked(IterableDataset):
    def __init__(self, named=False):
        self.named = named

    def __iter__(self):
        for number in random.Random().sample(range(40), 40):
            yield {"input": torch.tensor([float(number)])} | ({"path": f"{number}.wav"} if self.named else {})


class Remembering(IterableDataset):
    """Shuffles by the clock, and keeps what is left of its pass as its state."""

    def __init__(self):
        self.left = []

    def __iter__(self):
        self.left = self.left or random.Random().sample(range(40), 40)
        while self.left:
            yield {"input": torch.tensor([float(self.left.pop())])}

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


def hub_stream():
    table = datasets.Dataset.from_dict({"input": [[float(number)] for number in range(40)]})
    return table.to_iterable_dataset(4).shuffle(seed=0, buffer_size=8)


@pytest.mark.parametrize("stop", [3, 9, 10, 13])
@pytest.mark.parametrize("make", [Remembering, lambda: DataLoader(Remembering(), 4), hub_stream])
def test_a_resumed_stream_gives_each_sample_once(tmp_path, make, stop):
    first, before = trainer_for(tmp_path, make(), batch_size=4)
    first.fit(steps=stop)
    second, after = trainer_for(tmp_path, make(), batch_size=4)
    second.fit(epochs=2)
    numbers = joined(before + after)
    assert sorted(numbers[:40]) == sorted(numbers[40:]) == [*range(40)]


@pytest.mark.parametrize("goal", [{"epochs": 1}, {"steps": 10}])
@pytest.mark.parametrize("make", [Clocked, lambda: Clocked(named=True), lambda: DataLoader(Clocked(), 4)])
def test_a_stream_that_has_lost_its_place_is_refused(tmp_path, make, goal):
    trainer_for(tmp_path, make(), batch_size=4)[0].fit(steps=3)
    for _ in range(2):
        with pytest.raises(tl.TrainlabError, match="place after 12 samples cannot be found.*allow_changes"):
            trainer_for(tmp_path, make(), batch_size=4)[0].fit(**goal)
    trainer, seen = trainer_for(tmp_path, make(), batch_size=4, allow_changes=["train"])
    with pytest.warns(tl.TrainlabWarning, match="A new pass begins"):
        trainer.fit(epochs=1)
    assert sorted(joined(seen)) == [*range(40)]
