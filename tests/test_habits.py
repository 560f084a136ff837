"""What people do in notebooks and with loaders: it works as in a plain loop, or they are told."""

import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainlab as tl

DATA = TensorDataset(torch.arange(24.0)[:, None] / 24, torch.arange(24.0)[:, None] / 12)


def trainer_for(run_dir, model=None, lr=0.1, scheduler=lambda optimizer: None, **options):
    if model is None:
        nn.init.zeros_((model := nn.Linear(1, 1, bias=False)).weight)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    options = {"train": DATA, "batch_size": 4, "progress": False, "scheduler": scheduler(optimizer)} | options
    return tl.Trainer(model, nn.MSELoss(), optimizer, run_dir=run_dir, **options)


def test_seeds_given_to_torch_give_different_runs_and_a_resume_keeps_its_own(tmp_path):
    def weight(name, seed, epochs):
        torch.manual_seed(seed)
        (trainer := trainer_for(tmp_path / name)).fit(epochs)
        return trainer.model.weight.item()

    weight("parts", 1, 1)
    assert weight("parts", 2, 2) == weight("one", 1, 2) != weight("two", 2, 2)


@pytest.mark.filterwarnings("ignore:train is a DataLoader")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 1}])
def test_a_loader_with_a_generator_gives_the_order_that_it_would_alone(tmp_path, options):
    def loader():
        return DataLoader(DATA, 4, shuffle=True, generator=torch.Generator().manual_seed(3), **options)

    alone = loader()
    expected = [round(value * 24) for _ in range(3) for inputs, _ in alone for value in inputs.flatten().tolist()]
    run = trainer_for(tmp_path, train=loader()).fit(steps=8)
    run = trainer_for(tmp_path, train=loader()).fit(3)
    assert [index for step in range(1, 19) for index in run.batch(step)[0].indexes] == expected


class Growing:
    def __init__(self):
        self.size, self.scale = 4, 1.0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return DATA[index][0] * self.scale, DATA[index][1]


class Curriculum(tl.Plugin):
    def __init__(self, dataset):
        self.dataset, self.seen = dataset, []

    def on_step(self, training, step):
        self.seen += step.batches[0].data[0].flatten().mul(24).round().tolist()

    def on_epoch(self, training):
        self.dataset.size += 4
        self.dataset.scale *= 2


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_that_a_plugin_changes_is_followed_through_a_resume(tmp_path, workers):
    for limit in ({"steps": 2}, {"epochs": 3}):
        plugin = Curriculum(data := Growing())
        trainer_for(tmp_path, train=data, plugins=[plugin], shuffle=False, num_workers=workers, lr=1e-3).fit(**limit)
    assert plugin.seen == [index * 2**epoch for epoch in range(3) for index in range(4 + 4 * epoch)]


def test_a_scheduler_that_wants_its_epoch_is_refused_before_training(tmp_path):
    class AsInTimm:
        def step(self, epoch):
            pass

        def state_dict(self):
            return {}

    with pytest.raises(tl.TrainlabError, match="AsInTimm.step needs its epoch"):
        trainer_for(tmp_path, scheduler=lambda optimizer: AsInTimm())


def test_set_lr_says_what_it_did_to_each_group(tmp_path, capsys):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.01, "name": "bias"}], 0.1)
    (trainer := tl.Trainer(model, nn.MSELoss(), optimizer, train=DATA, run_dir=tmp_path, progress=False)).fit(1)
    trainer.set_lr(0.05)
    assert "group0 from 0.1 to 0.05, bias from 0.01 to 0.005" in capsys.readouterr().out
    trainer.set_lr(0.02, group="bias")
    latest = trainer.fit(2).summary()["latest"]
    assert (latest["train/lr"], latest["train/lr/bias"]) == (0.05, 0.02)


def test_a_finished_run_is_left_as_it_is_by_a_changed_cell(tmp_path):
    run = trainer_for(tmp_path).fit(1)
    options, checkpoints = (tmp_path / "options.yaml").read_text(), run.checkpoints()
    with pytest.raises(tl.TrainlabError, match=r"optimizer.lr, from 0.1 to 0.01.*resume=False"):
        trainer_for(tmp_path, lr=0.01).fit(1)
    assert run.status == "finished"
    assert (tmp_path / "options.yaml").read_text() == options
    assert run.events().empty and run.checkpoints().equals(checkpoints)


def test_a_new_run_of_a_trained_model_says_so(tmp_path, capsys):
    (first := trainer_for(tmp_path / "first")).fit(1)
    trainer_for(tmp_path / "second", first.model).fit(1)
    assert "has been trained before, to step 6" in capsys.readouterr().out
    first.model.reset_parameters()
    trainer_for(tmp_path / "third", first.model).fit(1)
    assert "trained before" not in capsys.readouterr().out


class Widening(torch.utils.data.Sampler):
    def __init__(self):
        self.passes, self.chance = 0, random.Random(0)

    def __iter__(self):
        self.passes += 1
        return iter(self.chance.sample(range(24), 4 * self.passes))


@pytest.mark.filterwarnings("ignore:train is a DataLoader")
def test_a_sampler_that_keeps_state_is_gone_through_once_an_epoch(tmp_path):
    alone = Widening()
    trainer_for(tmp_path, train=DataLoader(DATA, 4, sampler=Widening())).fit(steps=4)
    run = trainer_for(tmp_path, train=DataLoader(DATA, 4, sampler=Widening())).fit(4)
    assert run.sample_losses()["index"].tolist() == [index for _ in range(4) for index in alone]


@pytest.mark.filterwarnings("ignore:train is read as a stream")
def test_the_batches_of_a_wrapped_loader_are_not_batched_again(tmp_path):
    class OnDevice:
        def __init__(self, loader):
            self.loader = loader

        def __iter__(self):
            return iter(self.loader)

    assert trainer_for(tmp_path, train=OnDevice(DataLoader(DATA, 4))).fit(1).step == 6


def test_a_changed_argument_of_the_model_is_named(tmp_path, capsys):
    class Scaled(nn.Linear):
        def __init__(self, temperature):
            super().__init__(1, 1)
            self.temperature = temperature

    for epochs, temperature in [(1, 1.0), (2, 0.1)]:
        trainer_for(tmp_path, Scaled(temperature)).fit(epochs)
    assert "model.temperature, from 1.0 to 0.1" in capsys.readouterr().out
