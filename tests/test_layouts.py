"""Whatever shape a batch has, training is a plain loop's, a NaN is traced to its sample, and padding is not data."""

import dataclasses
import tempfile
from collections import OrderedDict, UserDict, namedtuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.utils.data import DataLoader

import trainlab as tl

seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)
Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    first: object
    second: object


# For each container: how two fields are put in, and how the first is taken out.
CONTAINERS = {
    "tuple": (lambda *fields: fields, lambda batch: batch[0]),
    "list": (lambda *fields: [*fields], lambda batch: batch[0]),
    "named tuple": (Pair, lambda batch: batch.first),
    "dataclass": (Record, lambda batch: batch.first),
    "dict": (lambda first, second: {"second": second, "first": first}, lambda batch: batch["first"]),
    "ordered dict": (lambda first, second: OrderedDict(second=second, first=first), lambda batch: batch["first"]),
    "mapping": (lambda first, second: UserDict(second=second, first=first), lambda batch: batch["first"]),
}
# For each form: how sequences become one field, and how the sum of each is had from that.
FORMS = {
    "batch first": (lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True), lambda field: field.sum(1)),
    "time first": (nn.utils.rnn.pad_sequence, lambda field: field.sum(0)),
    "ragged": (list, lambda field: torch.stack([row.sum(0) for row in field])),
    "packed": (
        lambda rows: pack_sequence(rows, enforce_sorted=False),
        lambda field: torch.stack([row.sum(0) for row in unpack_sequence(field)]),
    ),
}
COMPANIONS = {
    "text": lambda size: [f"text {row}" for row in range(size)],
    "labels": torch.arange,
    "a constant": lambda size: torch.ones(13),
    "nothing": lambda size: None,
}
levels = st.lists(st.tuples(st.sampled_from([*CONTAINERS]), st.sampled_from([*COMPANIONS])), min_size=1, max_size=3)


def sequences(count):
    chance = torch.Generator().manual_seed(0)
    return [torch.randn(7 + index % 3, 2, generator=chance) / 4 for index in range(count)]


def new_model():
    torch.manual_seed(0)
    return (model := nn.Linear(2, 1)), torch.optim.SGD(model.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore:train is")
@seeded
@given(levels, st.sampled_from([*FORMS]), st.integers(2, 5), st.integers(0, 9), st.booleans())
def test_any_layout(levels, form, batch_size, spoiled, ready_made):
    def collate(rows):
        batch = FORMS[form][0](rows)
        for container, companion in levels:
            batch = CONTAINERS[container][0](batch, COMPANIONS[companion](len(rows)))
        return batch

    def step(model, batch):
        for container, _ in reversed(levels):
            batch = CONTAINERS[container][1](batch)
        assert isinstance(batch, PackedSequence) == (form == "packed")
        return (model(FORMS[form][1](batch))[:, 0] - 1).square()

    rows, (plain, optimizer) = sequences(10), new_model()
    rows[spoiled][0, 0] = torch.nan
    for kept in DataLoader(rows, batch_size, collate_fn=lambda rows: [row for row in rows if row.isfinite().all()]):
        if kept:
            optimizer.zero_grad()
            step(plain, collate(kept)).mean().backward()
            optimizer.step()

    data = {"train": rows, "collate_fn": collate, "batch_size": batch_size, "shuffle": False}
    if ready_made:
        data = {"train": DataLoader(Rows(rows), batch_size, collate_fn=collate)}
    with tempfile.TemporaryDirectory() as folder:
        model, optimizer = new_model()
        run = tl.Trainer(model, None, optimizer, train_step=step, run_dir=folder, progress=False, **data).fit(1)
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
        assert run.incidents()["samples"].tolist() == [[str(spoiled)]]
        assert len(run.sample_losses()) == 9
        (stored,) = tl.Run.open(folder).incident(1).batches
        assert step(plain, stored.data).isnan().tolist() == [index == spoiled for index in stored.indexes]


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@dataclasses.dataclass
class Item:
    inputs: torch.Tensor
    target: torch.Tensor


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, inputs):
        return inputs * self.gain + 0.1


ITEMS = [lambda *fields: fields, Item, namedtuple("Fields", "inputs target"), lambda x, y: {"inputs": x, "target": y}]


@seeded
@given(st.lists(st.integers(20, 60), min_size=2, max_size=7), st.integers(2, 4), st.sampled_from(ITEMS), st.booleans())
def test_no_score_depends_on_padding(lengths, batch_size, item, has_channels):
    chance = torch.Generator().manual_seed(0)
    clips = [torch.randn(*[2] * has_channels, length, generator=chance) for length in lengths]
    data, model = [item(clip, clip.tanh()) for clip in clips], Gain()
    metrics = {"snr": tl.metrics.SNR(), "peak": lambda output, target: (output - target).abs().flatten(1).amin(1)}
    trainer = tl.Trainer(model, nn.L1Loss(), valid=data, collate_fn=tl.pad_collate, metrics=metrics)
    alone, together = (dict(trainer.configure(batch_size=size).validate()) for size in (1, batch_size))
    assert together == pytest.approx(alone, rel=1e-4, abs=1e-7)
    assert alone["valid/loss"] == pytest.approx(
        sum((model(x) - x.tanh()).abs().mean().item() for x in clips) / len(clips)
    )
    torch.testing.assert_close(list(trainer.predict(data)), [model(clip).detach() for clip in clips])


def tagged():
    return [(frames, frames.argmax(1)) for frames in sequences(9)]


class Tagger(nn.Linear):
    def forward(self, frames):
        return super().forward(frames).transpose(1, 2)


def test_a_function_of_padded_labels_gives_the_whole_sets_value():
    def confusion(output, target):
        return torch.bincount(2 * target.flatten() + output.argmax(1).flatten(), minlength=4).view(2, 2)

    model, (frames, tags) = Tagger(2, 2), map(torch.cat, zip(*tagged(), strict=True))
    trainer = tl.Trainer(model, nn.CrossEntropyLoss(), valid=tagged(), collate_fn=tl.pad_collate, metrics=[confusion])
    assert trainer.validate().matrices["valid/confusion"].tolist() == confusion(model(frames[None]), tags).tolist()


def test_a_function_of_several_outputs_gives_the_whole_sets_value():
    class TwoHeads(nn.Linear):
        def forward(self, inputs):
            return list(super().forward(inputs).unbind(1))

    def rmse(output, target):
        return (output[0] - target[0]).square().mean().sqrt()

    model, inputs = TwoHeads(2, 2), torch.cat(sequences(2))
    trainer = tl.Trainer(model, rmse, valid=[(row, (row[0], row[1])) for row in inputs], batch_size=4, metrics=[rmse])
    assert trainer.validate()["valid/rmse"] == pytest.approx(rmse(model(inputs), inputs.T).item())


def test_a_step_that_counts_padding_is_named():
    def step(model, batch):
        return (model(batch[0]) - 9).square().mean((1, 2)) * (batch[0][..., 0] != 0).float().mean(1)

    with pytest.raises(tl.TrainlabError, match="Padding counts in the loss"):
        tl.Trainer(nn.Linear(2, 2), valid=tagged(), valid_step=step, collate_fn=tl.pad_collate).validate()


def test_a_target_is_not_guessed():
    data = [namedtuple("Weighted", "inputs labels weights")(*torch.ones(3, 1))]
    with pytest.raises(tl.TrainlabError, match="Which of the fields labels, weights is the target"):
        tl.Trainer(Gain(), nn.MSELoss(), valid=data).validate()
