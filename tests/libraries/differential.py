"""A set-up of other people's code, the plain loop that trains it, and the four checks of trainlab against that loop."""

import copy
import functools
import random
import tempfile
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, default_collate

import trainlab as tl
from trainlab.data.batching.structure import to_device

EPOCHS, SAMPLES, BATCH = 3, 16, 4
OPAQUE = "not simply one of torch's stock losses"  # the warning for an own loss of several terms
SPOILED = 5  # the sample that holds NaN, when one does
NAN_TOKEN = 31  # which no text has, unless it is spoiled


def seed_all():
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


def holds_nan(item):
    if isinstance(item, Mapping | tuple):
        return any(map(holds_nan, item.values() if isinstance(item, Mapping) else item))
    values = torch.as_tensor(item)
    return bool((values.isnan() | (values == NAN_TOKEN)).any())


def noise(spoiled, *shape):
    """A tensor for each sample."""
    values = torch.randn(SAMPLES, *shape, generator=torch.Generator().manual_seed(1))
    if spoiled:
        values[SPOILED].view(-1)[0] = torch.nan
    return values


def labelled(spoiled, *shape):
    return [(values, index % 3) for index, values in enumerate(noise(spoiled, *shape))]


def numbers_in(value):
    """A copy of nested dicts, in which a quantized tensor is a dict of the tensors that it wraps."""
    if hasattr(value, "__tensor_flatten__"):
        value = {name: getattr(value, name) for name in value.__tensor_flatten__()[0]}
    if isinstance(value, Mapping):
        return {key: numbers_in(inner) for key, inner in value.items()}
    return value.detach().clone() if torch.is_tensor(value) else copy.deepcopy(value)


@dataclass
class Setup:
    """What a user has: `loss(model, batch)` is the line of their loop, and `options` say the same to the Trainer."""

    model: nn.Module
    optimizer: Any
    data: Any
    loss: Callable
    options: dict = field(default_factory=dict)
    collate: Callable = default_collate
    scheduler: Any = None
    after_step: Callable = lambda step: None
    after_epoch: Callable = lambda epoch: None
    others: nn.Module | None = None  # whatever else training changes
    name: str = str(SPOILED)  # of the spoiled sample
    warning: str = "no other warning is expected"
    make_loader: Callable | None = None  # of (shuffle, keep), in place of the usual one
    device: str = "cpu"

    def loader(self, shuffle, keep=lambda item: True):
        if self.make_loader:
            return self.make_loader(shuffle, keep)
        generator = torch.Generator().manual_seed(7) if shuffle else None
        return DataLoader(
            self.data,
            BATCH,
            shuffle,
            generator=generator,
            collate_fn=lambda items: self.collate([*filter(keep, items)]),
        )

    def state(self):
        trained = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        others = self.others.state_dict() if self.others else {}
        return numbers_in({"model": self.model.state_dict(), "trained": dict(enumerate(trained)), "others": others})

    def on(self, device):
        self.device = device
        for module in filter(None, (self.model, self.others)):
            module.to(device)
        return self

    def loss_on(self, batch):
        return self.loss(self.model, to_device(batch, torch.device(self.device)))

    def with_fixed_randomness(self):
        """The two loops draw other numbers, so every forward pass and every collate starts from one seed."""
        collate = self.collate
        self.collate = lambda items: seed_all() or collate(items)
        self.model.register_forward_pre_hook(lambda module, inputs: seed_all())
        return self


def supervised(model, optimizer, data, loss_fn, **more):
    """A set-up whose samples are (input, target)."""
    options = {"loss_fn": loss_fn} | more.pop("options", {})
    return Setup(model, optimizer, data, lambda model, batch: loss_fn(model(batch[0]), batch[1]), options, **more)


def with_step(model, optimizer, data, step, **more):
    """A set-up in which the Trainer is given the user's own line."""
    return Setup(model, optimizer, data, step, {"train_step": step}, **more)


def sgd(model, lr=0.05):
    """Adam would turn rounding errors in gradients that should be zero into whole steps."""
    return torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr, momentum=0.9)


def plain_loop(setup, keep=lambda item: True):
    """Train as a user would without trainlab. Returns the last validation loss, by token if it is the model's."""
    model, optimizer, step = setup.model, setup.optimizer, 0
    train, valid = setup.loader(True, keep), setup.loader(False, keep)
    switched = [one for one in (model, optimizer) if hasattr(one, "eval")]
    for one in switched:
        one.train()
    for epoch in range(EPOCHS):
        for one in (train.dataset, train.sampler):
            if hasattr(one, "set_epoch"):
                one.set_epoch(epoch)
        for batch in train:
            optimizer.zero_grad()
            setup.loss_on(batch).backward()
            if "clip_norm" in setup.options:
                nn.utils.clip_grad_norm_(model.parameters(), setup.options["clip_norm"])
            optimizer.step()
            if setup.scheduler:
                setup.scheduler.step()
            setup.after_step(step := step + 1)
        for one in switched:
            one.eval()
        with torch.no_grad(), mock.patch.object(nn.functional, "cross_entropy", wraps=cross_entropy) as stock:
            losses = [setup.loss_on(batch).item() for batch in valid]
        for one in switched:
            one.train()
        setup.after_epoch(epoch + 1)
    by_token = not (setup.options.keys() & {"loss_fn", "train_step"} or setup.warning == OPAQUE) and stock.called
    return np.average(
        losses, weights=[int((call.args[1] >= 0).sum()) for call in stock.mock_calls] if by_token else None
    )


class Hooks(tl.Plugin):
    def __init__(self, setup):
        self.setup = setup

    def on_step(self, training, step):
        self.setup.after_step(step.number)

    def on_epoch(self, training):
        self.setup.after_epoch(training.epoch)


def trainer_for(setup, run_dir):
    options = {
        "loss_fn": None,
        "scheduler": setup.scheduler,
        "plugins": [Hooks(setup)],
        "goal": tl.Goal(epochs=EPOCHS),
        "device": setup.device,
        "deterministic": setup.device != "cpu",
    } | setup.options
    data = {"train": setup.loader(True), "valid": setup.loader(False)}
    return tl.Trainer(setup.model, optimizer=setup.optimizer, run_dir=run_dir, progress=False, **data, **options)


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def assert_close(first, second):
    torch.testing.assert_close(first, second, atol=1e-5, rtol=1e-4)


def weights_match_a_plain_loop(build, folder):
    plain, ours = build().with_fixed_randomness(), build().with_fixed_randomness()
    first, valid_loss = plain.state(), plain_loop(plain)
    run = trainer_for(ours, folder / "run").fit(EPOCHS)
    assert_close(ours.state(), plain.state())
    assert run.summary()["latest"]["valid/loss"] == pytest.approx(valid_loss, rel=1e-4)
    with pytest.raises(AssertionError):  # or else the set-up learns too little to show anything
        assert_close(first, plain.state())


@functools.lru_cache(maxsize=1)
def unbroken_run(build):
    """The state and the history that a run ends with when nothing is done to it. Two checks compare with them."""
    with tempfile.TemporaryDirectory() as folder:
        history = trainer_for(setup := build(), folder).fit(EPOCHS).history()
    return setup.state(), history


def a_resume_is_bit_identical(build, folder):
    state, history = unbroken_run(build)
    for steps in (3, 2):
        trainer_for(build(), folder / "broken").advance(steps)
    parts = trainer_for(resumed := build(), folder / "broken").fit(EPOCHS)
    assert_same_bits(resumed.state(), state)
    assert parts.history().equals(history)
    assert "option" not in set(parts.events()["kind"])


def check_and_find_lr_change_nothing(build, folder):
    state, history = unbroken_run(build)
    trainer = trainer_for(tried := build(), folder / "tried")
    for epochs in (1, EPOCHS):
        before = tried.state()
        trainer.check()
        if tried.optimizer.param_groups[0]["lr"] is None:
            pytest.raises(tl.TrainlabError, trainer.find_lr).match("chooses its own learning rate")
        else:
            trainer.find_lr(end=0.1, steps=10)
        assert_same_bits(tried.state(), before)
        run = trainer.fit(epochs)
    assert_same_bits(tried.state(), state)
    assert run.history().equals(history)


def a_nan_sample_is_named_and_leaves_no_trace(build, folder):
    plain, ours = (build(spoiled=True).with_fixed_randomness() for _ in range(2))
    plain_loop(plain, keep=lambda item: not holds_nan(item))
    incidents = trainer_for(ours, folder / "run").fit(EPOCHS).incidents()
    assert set(incidents[incidents["action"] != "recorded"]["samples"].explode()) == {ours.name}
    assert_close(ours.state(), plain.state())


CHECKS = [
    weights_match_a_plain_loop,
    a_resume_is_bit_identical,
    check_and_find_lr_change_nothing,
    a_nan_sample_is_named_and_leaves_no_trace,
]


@dataclass(frozen=True)
class Builder:
    """Builds the same set-up afresh at each call."""

    make: Callable
    device: str = "cpu"

    def __call__(self, spoiled=False):
        seed_all()
        return self.make(spoiled).on(self.device)


def run_check(check, make, folder, device="cpu"):
    """Run one check on the set-up that `make(spoiled)` builds. A warning that it does not expect is a failure."""
    build = Builder(make, device)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        check(build, folder)
    expected = ("train is a DataLoader", "train is read as a stream", build().warning)
    ours = [str(one.message) for one in said if issubclass(one.category, tl.TrainlabWarning)]
    unexpected = [message for message in ours if not any(words in message for words in expected)]
    assert not unexpected, unexpected
