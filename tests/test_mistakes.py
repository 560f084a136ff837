"""Code that is right in a plain loop gives the right result here, or is refused before anything is written."""

import functools
import json
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

import trainlab as tl

pytestmark = pytest.mark.filterwarnings("ignore:train is (a DataLoader|read as a stream)")
DATA = TensorDataset(torch.arange(24.0)[:, None] / 24, torch.arange(24.0)[:, None] / 12)


def trainer_for(run_dir, model=None, loss_fn=functional.mse_loss, scheduler=lambda optimizer: None, **options):
    torch.manual_seed(0)
    model = nn.Linear(1, 1) if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    options = {"train": DATA, "batch_size": 4, "progress": False, "scheduler": scheduler(optimizer)} | options
    return tl.Trainer(model, loss_fn, optimizer, run_dir=run_dir / "run", **options)


class Streamed(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


# Schedulers


def halving(optimizer):
    return lr_scheduler.StepLR(optimizer, 2, 0.5)


@pytest.mark.parametrize("train", [DATA, Streamed(DATA)])
@pytest.mark.parametrize("goal", [{"epochs": 8}, {"steps": 60}, {"minutes": 1}, {"patience": 2}])
def test_a_schedule_for_epochs_is_refused_before_anything_is_written(tmp_path, train, goal):
    trainer = trainer_for(tmp_path, scheduler=halving, train=train, valid=DATA, goal=tl.Goal(**goal))
    for call in (trainer.fit, trainer.start, trainer.check):
        with pytest.raises(tl.TrainlabError, match=r"(?s)tl.epochs\(1\).*tl.steps\(1\)"):
            call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("every", "halvings"), [(tl.epochs(1), 2), (tl.steps(1), 12)])
def test_either_line_settles_it(tmp_path, every, halvings):
    trainer = trainer_for(tmp_path, scheduler=lambda optimizer: tl.Schedule(halving(optimizer), every))
    trainer.fit(4)
    assert trainer.config.optimizer.param_groups[0]["lr"] == 0.01 * 0.5**halvings


def test_a_short_trial_does_not_let_it_through(tmp_path):
    def steep(optimizer):
        return lr_scheduler.StepLR(optimizer, 3, 0.1)

    options = {"scheduler": steep, "batch_size": 1}
    with pytest.warns(tl.TrainlabWarning, match="one epoch"):
        assert trainer_for(tmp_path, **options).fit(1).summary()["latest"]["train/lr"] == 0.01
    with pytest.raises(tl.TrainlabError, match="written for epochs"):
        trainer_for(tmp_path, **options).fit(8)


def test_a_schedule_for_steps_may_be_trained_in_stages(tmp_path):
    trainer = trainer_for(tmp_path, scheduler=lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 30))
    trainer.check()
    assert [trainer.fit(**goal).step for goal in ({"steps": 2}, {"epochs": 2}, {"epochs": 5})] == [2, 12, 30]


def test_a_plateau_scheduler_must_agree_with_its_metric(tmp_path):
    def plateau(optimizer):
        return tl.Schedule(lr_scheduler.ReduceLROnPlateau(optimizer), monitor="valid/snr")

    with pytest.raises(tl.TrainlabError, match="Build it with mode='max'"):
        trainer_for(tmp_path, scheduler=plateau, valid=DATA, metrics=[tl.metrics.SNR()]).fit(1)


# Random collate functions


def mixup(draw, items):
    share, (inputs, targets) = float(draw()), default_collate(items)
    return inputs.lerp(inputs.flip(0), share), targets.lerp(targets.flip(0), share)


DRAWS = [
    lambda: torch.rand(()),
    np.random.default_rng(0).random,
    random.Random(0).random,
    functools.partial(torch.rand, (), generator=torch.Generator()),
]


@pytest.mark.parametrize("draw", [*DRAWS, random.SystemRandom().random])
def test_mixup_is_not_applied_outside_training(tmp_path, draw):
    train = DataLoader(DATA, 4, collate_fn=functools.partial(mixup, draw))
    trainer = trainer_for(tmp_path, train=train)
    calls = [functools.partial(call, DATA) for call in (trainer.validate, trainer.test, trainer.predict)]
    for options in ({"valid": DATA}, {"test": Streamed(DATA)}, {"sample_rate": 8000}):
        calls.append(functools.partial(trainer_for(tmp_path, train=train, **options).fit, 1))
    for call in calls:
        with pytest.raises(tl.TrainlabError, match="valid_collate_fn="):
            call()
    assert not list(tmp_path.iterdir())
    inputs, targets = DATA.tensors
    expected = functional.mse_loss(trainer.model(inputs), targets).item()
    assert trainer.validate(DataLoader(DATA, 4))["valid/loss"] == pytest.approx(expected)
    assert trainer.configure(valid_collate_fn=default_collate).validate(DATA)["valid/loss"] == pytest.approx(expected)


@pytest.mark.parametrize("draw", DRAWS)
def test_randomness_that_is_the_task_is_the_same_at_every_validation(tmp_path, draw):
    def masked(items):
        inputs, targets = default_collate(items)
        return inputs * float(draw()), targets

    model = nn.Linear(1, 1)
    trainer = trainer_for(tmp_path, model, valid=DATA, collate_fn=masked, valid_collate_fn=masked)
    trainer.config.optimizer.param_groups[0]["lr"] = 0.0
    losses = trainer.fit(3).history("valid/loss")["value"]
    assert len(losses) >= 3 and losses.nunique() == 1


# Padding


def clips(lengths=(10, 80, 12, 9, 40, 33)):
    chance = torch.Generator().manual_seed(0)
    return [(torch.randn(1, length, generator=chance), torch.randn(1, length, generator=chance)) for length in lengths]


class Hearing(nn.Module):
    """Its output depends on the padding everywhere."""

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(1, 4, 5, padding=2), nn.BatchNorm1d(4), nn.GroupNorm(1, 4))
        self.rnn, self.head = nn.GRU(4, 4, batch_first=True, bidirectional=True), nn.Linear(8, 1)

    def forward(self, inputs):
        outputs = self.head(self.rnn(self.front(inputs).mT)[0]).mT
        return outputs - outputs.mean(-1, keepdim=True)


class WithLoss(nn.Module):
    def __init__(self, loss_fn):
        super().__init__()
        self.inner, self.compute = Hearing(), loss_fn

    def forward(self, inputs, labels):
        return self.compute(self.inner(inputs), labels)


def masked_error(output, target):
    return ((output - target).abs()[:, 0] * tl.mask_of(target)).sum(1) / tl.lengths_of(target)


COUNTING = [
    lambda output, target: (output - target).abs().mean(),
    lambda output, target: (output - target).square().sum((1, 2)),
    lambda output, target: {"error": functional.l1_loss(output, target)},
    lambda output, target: ((output - target).abs()[:, 0] * tl.mask_of(target)).mean(1),
]
RIGHT = [
    masked_error,
    lambda output, target: masked_error(output, target).mean(),
    lambda output, target: (output - target)[target != 0].abs().mean(),
    lambda output, target: tl.per_sample(nn.L1Loss())(output, target),
]


def padded_trainer(run_dir, place, loss_fn, **options):
    options = {"train": clips(), "valid": clips(), "collate_fn": tl.pad_collate} | options
    if place == "model":
        return trainer_for(run_dir, WithLoss(loss_fn), None, **options)
    if place == "step":
        options["train_step"] = lambda model, batch: loss_fn(model(batch[0]), batch[1])
    return trainer_for(run_dir, Hearing(), loss_fn if place == "loss_fn" else None, **options)


@pytest.mark.parametrize("place", ["loss_fn", "step", "model"])
@pytest.mark.parametrize("loss_fn", COUNTING)
def test_a_loss_that_counts_padding_is_refused(tmp_path, place, loss_fn):
    trainer = padded_trainer(tmp_path, place, loss_fn)
    for call in (lambda: trainer.fit(1), trainer.check, trainer.validate, lambda: trainer.test(clips())):
        with pytest.raises(tl.TrainlabError, match="Padding counts in the loss.*check_loss=False"):
            call()
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:The model's own loss")
@pytest.mark.parametrize("place", ["loss_fn", "step", "model"])
@pytest.mark.parametrize("loss_fn", RIGHT)
def test_a_model_may_hear_the_padding(tmp_path, place, loss_fn):
    assert padded_trainer(tmp_path, place, loss_fn).fit(1).step == 2


def test_batches_that_are_never_padded_are_not_refused(tmp_path):
    alike = DataLoader(clips([5, 5, 9, 9]), batch_sampler=[[0, 1], [2, 3]], collate_fn=tl.pad_collate)
    model, options = Hearing(), {"train": alike, "valid": clips(), "valid_batch_size": 1, "progress": False}
    trainer = tl.Trainer(model, COUNTING[0], torch.optim.SGD(model.parameters(), 0.1), run_dir=tmp_path, **options)
    assert trainer.fit(1).step == 2


def padded_by_hand(items):
    return [nn.utils.rnn.pad_sequence([clip.T for clip in side], True).mT for side in zip(*items, strict=True)]


@pytest.mark.parametrize("collate_fn", [functools.partial(tl.pad_collate, check_loss=False), padded_by_hand])
def test_padding_may_be_meant_to_count(tmp_path, collate_fn):
    trainer = padded_trainer(tmp_path, "loss_fn", COUNTING[0], collate_fn=collate_fn, batch_size=6)
    inputs, targets = padded_by_hand(clips())
    expected = COUNTING[0](trainer.model.eval()(inputs), targets).item()
    assert trainer.validate()["valid/loss"] == pytest.approx(expected) and trainer.fit(1).step == 1


def test_padding_that_the_first_look_misses_is_refused_when_it_comes(tmp_path):
    rare = clips([20] * 21 + [5] + [20] * 18)
    for train in (rare, DataLoader(Streamed(rare), 4, collate_fn=tl.pad_collate)):
        options = {"train": train, "valid": None, "shuffle": False, "resume": False}
        with pytest.raises(tl.TrainlabError, match="Padding counts in the loss"):
            (trainer := padded_trainer(tmp_path, "loss_fn", COUNTING[0], **options)).fit(1)
        assert trainer.step == 5
    with pytest.raises(tl.TrainlabError, match="Padding counts in the loss"):
        trainer.validate(rare)


class Speller(nn.Conv1d):
    def __init__(self, stride, gives_lengths=False):
        super().__init__(1, 4, stride, stride)
        self.gives_lengths = gives_lengths

    def forward(self, inputs, lengths):
        log_probs = super().forward(inputs).permute(2, 0, 1).log_softmax(-1)
        return (log_probs, lengths // self.stride[0]) if self.gives_lengths else log_probs


@pytest.mark.parametrize("loss_fn", [nn.CTCLoss(), functional.ctc_loss])
def test_ctc_does_not_count_padded_frames(tmp_path, loss_fn):
    spelt = [(clip, torch.tensor([1, 2, 3][: 1 + place % 3])) for place, (clip, _) in enumerate(clips())]
    options = {"train": spelt, "valid": spelt, "collate_fn": tl.pad_collate}
    with pytest.raises(tl.TrainlabError, match=r"return \(log_probs, lengths\)"):
        trainer_for(tmp_path, Speller(2), loss_fn, **options).fit(1)
    for model in (Speller(1), Speller(2, gives_lengths=True)):
        trainer = trainer_for(tmp_path, model, loss_fn, **options)
        alone, together = (trainer.configure(batch_size=size).validate()["valid/loss"] for size in (1, 6))
        assert together == pytest.approx(alone)


# Modes


class FineTuned(nn.Module):
    def __init__(self, frozen=False):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Linear(1, 8), nn.Dropout()).eval()  # as from_pretrained leaves it
        self.norm, self.head = nn.BatchNorm1d(8).eval(), nn.Linear(8, 1)
        self.encoder.requires_grad_(not frozen)

    def forward(self, inputs):
        tl.log("dropping", float(self.encoder[1].training))
        return self.head(self.norm(self.encoder(inputs)))


def dropping(run):
    return run.history("train/dropping")["value"].tolist()


def test_a_pretrained_part_trains_in_train_mode(tmp_path):
    assert dropping(trainer_for(tmp_path, model := FineTuned(), log_every="1 step").fit(1)) == [1] * 6
    assert not model.norm.training


def test_an_overridden_train_method_is_honoured(tmp_path):
    class KeptInEval(FineTuned):
        def train(self, mode=True):
            super().train(mode).encoder.eval()
            return self

    assert dropping(trainer_for(tmp_path, KeptInEval(), log_every="1 step", valid=DATA).fit(2)) == [0] * 12


class Stages(tl.Plugin):
    def on_epoch(self, training):
        if training.epoch == 1:
            training.model.encoder.requires_grad_(True)
        if training.epoch == 2:
            training.model.encoder.eval()


@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_frozen_part_wakes_when_it_is_unfrozen_and_a_plugin_has_the_last_word(tmp_path, rebuilt):
    def build():
        return trainer_for(tmp_path, FineTuned(frozen=True), log_every="1 step", plugins=[Stages()])

    trainer = build()
    for steps in (3, 6, 9, 15, 18):
        run = (build() if rebuilt else trainer).fit(steps=steps)
    assert dropping(run) == [0] * 6 + [1] * 6 + [0] * 6


def test_a_part_that_is_unfrozen_between_two_calls_wakes(tmp_path):
    (trainer := trainer_for(tmp_path, model := FineTuned(frozen=True), log_every="1 step")).fit(1)
    model.requires_grad_(True)
    assert dropping(trainer.fit(2)) == [0] * 6 + [1] * 6


def test_a_run_that_a_release_began_carries_on_as_it_was(tmp_path):
    def build():
        collate_fn = functools.partial(mixup, DRAWS[0])
        return trainer_for(
            tmp_path, FineTuned(), scheduler=halving, valid=DATA, collate_fn=collate_fn, log_every="1 step"
        )

    build().configure(valid_collate_fn=default_collate).fit(steps=0)
    about = json.loads((path := tmp_path / "run" / "run.json").read_text())
    del about["refuses_mistakes"]
    path.write_text(json.dumps(about))
    with pytest.warns(tl.TrainlabWarning, match="carries on as it was begun"):
        assert dropping(build().fit(4)) == [0] * 24


# What the manual says of accumulation


def tokens():
    chance = torch.Generator().manual_seed(0)
    labels = torch.randint(3, (8, 6), generator=chance)
    labels[torch.arange(6) >= torch.tensor([1, 1, 2, 1, 6, 5, 6, 4])[:, None]] = -100
    return TensorDataset(torch.randn(8, 3, 6, generator=chance), labels)


def by_token(output, target):
    return functional.cross_entropy(output, target, reduction="none")


def weighted(output, target):
    counts = (target != -100).sum(1)
    return tl.Loss(by_token(output, target).sum(1) / counts, counts.float())


def contrastive(output, target):
    first, second = output[..., 0], output[..., 1]
    return functional.cross_entropy(first @ second.T, torch.arange(len(first)))


@pytest.mark.parametrize(
    ("loss_fn", "layer", "is_equal"),
    [
        (nn.CrossEntropyLoss(), nn.Identity, True),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5])), nn.Identity, True),
        (nn.CrossEntropyLoss(reduction="sum"), nn.Identity, True),
        (lambda output, target: by_token(output, target).sum(1), nn.Identity, True),
        (lambda output, target: output.square().mean(), nn.Identity, True),
        (weighted, nn.Identity, True),
        (lambda output, target: by_token(output, target).sum() / (target != -100).sum(), nn.Identity, False),
        (lambda output, target: functional.cross_entropy(output, target), nn.Identity, False),
        (lambda output, target: by_token(output, target).sum(), nn.Identity, False),
        (lambda output, target: output.square().mean().sqrt(), nn.Identity, False),
        (lambda output, target: {"a": weighted(output, target), "b": output.square().mean((1, 2))}, nn.Identity, True),
        (contrastive, nn.Identity, False),
        (nn.CrossEntropyLoss(), nn.BatchNorm1d, False),
    ],
)
def test_which_losses_accumulate_to_one_large_batch(tmp_path, loss_fn, layer, is_equal):
    def update(batch_size, accumulate):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(3, 3, 1), layer(3))
        before = model[0].weight.detach().clone()
        options = {"train": tokens(), "batch_size": batch_size, "accumulate": accumulate, "shuffle": False}
        trainer_for(tmp_path / str(accumulate), model, loss_fn, **options).fit(steps=1)
        return model[0].weight.detach() - before

    whole = update(8, 1)
    error = float((update(2, 4) - whole).norm() / whole.norm())
    assert error < 1e-4 if is_equal else error > 1e-2
