"""A model cannot gain by failing, and a score covers its whole set."""

import math
import tracemalloc

import numpy as np
import pandas as pd
import pystoi
import pytest
import torch
import torchmetrics
from ranks import launched
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset

import trainlab as tl
from trainlab.audio import write_audio
from trainlab.metrics import audio_inputs, folders, scorers
from trainlab.store.sweeps import over_repeats

pytestmark = pytest.mark.filterwarnings("ignore::trainlab.TrainlabWarning")


class Gate(nn.Module):
    """At the steps in `when`, it gives `fill` for loud inputs."""

    def __init__(self, fill=0.0, when=range(99)):
        super().__init__()
        self.gain, self.fill, self.when = nn.Parameter(torch.ones(())), fill, when
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, inputs):
        self.steps += self.training
        fails = int(self.steps) in self.when and not self.training
        return torch.where((inputs.std(1, keepdim=True) > 1.2) & fails, self.fill, self.gain * inputs)


def pairs(silent=(), count=8):
    """The even ones are noisy and loud."""
    clean, noise = torch.randn(2, count, 4000, generator=torch.Generator().manual_seed(0))
    return [
        (clean[at] + noise[at] * (0.1 if at % 2 else 1), clean[at] * (at not in silent)) for at in range(len(clean))
    ]


def trainer_of(model, loss=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    return tl.Trainer(model, loss or nn.L1Loss(), optimizer, **{"progress": False, "batch_size": 3, **options})


def cosines(output, target):
    return (output * target).sum(1) / output.norm(dim=1) / target.norm(dim=1)


def strict(output, target):
    if not (output.any(1) & target.any(1)).all():
        raise ValueError("silence")
    return {"cosine": cosines(output, target)}


class Cosine(tl.metrics.Metric):
    name, higher_is_better = "cosine", True

    def score(self, output, target):
        if not (output.any() and target.any()):
            return tl.metrics.Score.missing("silence")
        return tl.metrics.Score(cosines(output[None], target[None])[0])


METRICS = {
    "by sample": {"cosine": cosines},
    "one number": {"cosine": lambda output, target: cosines(output, target).mean()},
    "raising": [strict],
    "an object": [Cosine()],
}


@pytest.mark.parametrize("kind", METRICS)
def test_a_silent_reference_is_left_out_and_a_silent_output_is_not(kind):
    data = pairs(silent=[1])
    scores = trainer_of(Gate(when=()), valid=data, metrics=METRICS[kind]).validate()
    wanted = cosines(*map(torch.stack, zip(*data, strict=True))).nanmean().item()
    assert scores["valid/cosine"] == pytest.approx(wanted)
    assert (scores.counts, scores.left_out) == ({"valid/loss": 8, "valid/cosine": 7}, {"valid/cosine": 1})
    scores = trainer_of(Gate(), valid=data, metrics=METRICS[kind]).validate()
    assert math.isnan(scores["valid/cosine"]) and math.isfinite(scores["valid/loss"])
    assert (scores.spoiled, scores.left_out) == ({"valid/cosine": {*"0246"}}, {"valid/cosine": 1})


@pytest.mark.parametrize("reduce", [torch.positive, torch.mean])
@pytest.mark.parametrize("fill", [0.0, math.nan, math.inf])
def test_the_same_holds_for_the_loss(reduce, fill):
    def loss(output, target):
        return {"loss": reduce(-cosines(output, target)), "level": output.abs().mean()}

    data = pairs(silent=[1])
    data[3][0][9] = math.nan
    scores = trainer_of(Gate(when=()), loss, valid=data).validate()
    assert scores["valid/loss"] == pytest.approx(-cosines(*map(torch.stack, zip(*data, strict=True))).nanmean().item())
    assert scores.counts == {"valid/loss": 6, "valid/loss/level": 7}
    assert math.isnan(trainer_of(Gate(fill), loss, valid=data).validate()["valid/loss"])


def test_nan_that_masks_a_target_does_not_excuse_the_model():
    data = [(inputs, target.index_fill(0, torch.tensor(0), math.nan)) for inputs, target in pairs()]

    def loss(output, target):
        return (output - target.nan_to_num()).abs().mean(1)

    assert trainer_of(Gate(when=()), loss, valid=data).validate().counts == {"valid/loss": 8}
    assert math.isnan(trainer_of(Gate(math.nan), loss, valid=data).validate()["valid/loss"])


def test_nan_outputs_spoil_metrics_that_would_not_notice_and_losses_that_raise():
    data = [(inputs, torch.tensor(0)) for inputs, _ in pairs()]
    metrics = {
        "own": lambda o, t: (o.argmax(1) == t).float(),
        "theirs": torchmetrics.Accuracy("multiclass", num_classes=4000),
    }
    scores = trainer_of(Gate(math.nan), nn.CrossEntropyLoss(), valid=data, metrics=metrics).validate()
    assert len(scores) == 3 and all(map(math.isnan, scores.values()))

    def bce(output, target):
        return nn.functional.binary_cross_entropy(output.sigmoid(), target.sigmoid())

    assert trainer_of(Gate(math.nan), bce, valid=pairs()).validate().spoiled == {"valid/loss": {*"0246"}}


def test_training_goes_on_through_silence_which_is_never_best_and_meets_no_target(tmp_path):
    options = {"train": pairs()[:3], "valid": pairs([1]), "metrics": [tl.metrics.SISDR()], "monitor": "si_sdr"}
    trainer = trainer_of(Gate(when=(1, 3, 4)), run_dir=tmp_path / "late", **options)
    run = trainer.fit(epochs=9, patience=2, targets="valid/si_sdr > 15")
    summary = run.summary()
    assert (summary["best_step"], summary["step"]) == (2, 4)
    assert summary["counts"]["best"]["valid/si_sdr"] == {"samples": 7, "left_out": 1, "spoiled": 0}
    assert summary["counts"]["latest"]["valid/si_sdr"]["spoiled"] == 4
    never = trainer_of(Gate(), run_dir=tmp_path / "never", **options).fit(epochs=2)
    assert (never.status, never.summary()["best_step"]) == ("finished", None)
    table = tl.compare([run, never]).scores()
    assert table.loc["late", ["samples", "valid/loss samples"]].tolist() == [7, 8]
    assert math.isnan(table.loc["never", "valid/si_sdr"])


def test_a_seed_without_a_score_leaves_its_options_without_a_mean():
    table = pd.DataFrame(
        {"lr": [1, 1, 2, 2, 3, 3], "seed": [0, 1] * 3, "score": [1, math.nan, 1, 9, 4, 6], "samples": 8}
    )
    table["status"] = ["finished"] * 3 + ["failed"] + ["finished"] * 2
    means = over_repeats(table)
    assert means["lr"][0] == 3 and means["mean"].fillna(-1).tolist() == [5, -1, -1]


class Gappy(Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        if index >= 4:
            raise RuntimeError("not a recording")
        return self.items[index]


def test_a_set_that_has_lost_much_is_refused_unless_that_is_meant(tmp_path):
    with pytest.raises(tl.TrainlabError, match=r"leave out 4 of the 8.*not a recording.*exclude="):
        trainer_of(Gate(), valid=Gappy(pairs())).validate()
    run = trainer_of(Gate(), train=pairs(), valid=Gappy(pairs()), run_dir=tmp_path / "a").fit(epochs=3)
    assert (run.status, run.epoch) == ("stopped", 1) and "4 of the 8" in run.summary()["reason"]
    assert {*"4567"} <= {*run.trainer.scan(Gappy(pairs())).query("flagged")["sample"]}
    for name, way in {"exclude": [f"valid/{at}" for at in range(4, 8)], "guard": tl.Guard(max_dropped=1)}.items():
        trainer = trainer_of(Gate(), train=pairs(), valid=Gappy(pairs()), run_dir=tmp_path / name, **{name: way})
        assert trainer.fit(epochs=1).summary()["counts"]["best"]["valid/loss"]["samples"] == 4


def test_a_metric_that_covers_little_stops_a_run_only_if_it_is_monitored(tmp_path):
    options = {"train": pairs(), "valid": pairs(range(6)), "metrics": [tl.metrics.SNR()]}
    with pytest.raises(tl.TrainlabError, match="valid/snr would leave out 6 of the 8"):
        trainer_of(Gate(when=()), **options).validate()
    assert trainer_of(Gate(when=()), monitor="snr", run_dir=tmp_path / "a", **options).fit(epochs=2).status == "stopped"
    summary = trainer_of(Gate(when=()), run_dir=tmp_path / "b", **options).fit(epochs=2).summary()
    assert summary["status"] == "finished" and math.isnan(summary["best"]["valid/snr"])


def tagged():
    """Tags that come sorted by class, with a wrong last one in every third sequence."""
    labels = [torch.full((3 + at,), at // 4) for at in range(12)]
    return [(torch.cat([own[:-1], (own[-1:] + (at % 3 == 0)) % 3]), own) for at, own in enumerate(labels)]


def padded(items):
    return pad_sequence([said for said, _ in items], True), pad_sequence([true for _, true in items], True, -100)


def macro_f1(logits, labels):
    return f1_score(labels[labels >= 0], logits.argmax(-1)[labels >= 0], average="macro")


def tagger_scores(metrics, wrap=lambda value: value, **options):
    def step(model, batch):
        return tl.Result(None, wrap(model(batch[0])), batch[1])

    model = nn.Embedding.from_pretrained(torch.eye(3), freeze=False)
    return trainer_of(model, valid=tagged(), valid_step=step, metrics=metrics, **options).validate()


@pytest.mark.parametrize("batch_size", [1, 2, 4, 12])
@pytest.mark.parametrize("collate_fn", [padded, tl.pad_collate])
def test_functions_of_ragged_batches_have_the_value_of_the_whole_set(batch_size, collate_fn):
    said, true = map(torch.cat, zip(*tagged(), strict=True))
    metrics = {
        "f1": lambda o, t: macro_f1(o["tags"][0], t),
        "tokens": lambda o, t: (o["tags"][0].argmax(-1) == t)[t >= 0].float().mean(),
        "sequences": lambda o, t: ((o["tags"][0].argmax(-1) == t) | (t < 0)).all(1).float().mean(),
        "auc": lambda o, t: roc_auc_score(t[t >= 0] == 0, o["tags"][1][t >= 0]),
    }
    scores = tagger_scores(metrics, lambda o: {"tags": (o, o[..., 0])}, batch_size=batch_size, collate_fn=collate_fn)
    wanted = [f1_score(true, said, average="macro"), 1 - 4 / len(true), 8 / 12, roc_auc_score(true == 0, said == 0)]
    assert [scores[f"valid/{name}"] for name in metrics] == pytest.approx(wanted)


def test_a_function_that_cannot_have_the_whole_set_is_refused(monkeypatch):
    def by_sequence(logits, labels):
        return f1_score(labels[:, 0], logits[:, 0].argmax(1), average="macro")

    with pytest.raises(tl.TrainlabError, match="differ in shape"):
        tagger_scores([by_sequence], collate_fn=padded)
    monkeypatch.setattr(scorers._FunctionScorer, "MOST_KEPT", 100)
    with pytest.raises(tl.TrainlabError, match="come to over"):
        tagger_scores([macro_f1], collate_fn=padded)
    scores = trainer_of(Gate(), valid=pairs(), metrics={"l1": nn.functional.l1_loss}).validate()
    assert scores["valid/l1"] == pytest.approx(scores["valid/loss"])


def on_a_rank(folder):
    metrics = {"snr": tl.metrics.SNR(), "worst": lambda output, target: (output - target).abs().max()}
    options = {"train": pairs()[:4], "valid": pairs([1]), "batch_size": 4, "metrics": metrics, "monitor": "snr"}
    trainer_of(Gate(when=[2]), run_dir=folder, **options).fit(epochs=2)


def test_ranks_agree_on_what_is_left_out_and_spoiled(tmp_path):
    with launched(2, on_a_rank, tmp_path / "run") as (_, results):
        assert results() == [None, None]
    summary = tl.Run(tmp_path / "run").summary()
    assert summary["counts"]["latest"]["valid/snr"] == {"samples": 7, "left_out": 1, "spoiled": 4}
    assert summary["best_step"] == 1 and math.isnan(summary["latest"]["valid/snr"])
    assert summary["best"]["valid/worst"] == pytest.approx(
        max((noisy - clean).abs().max() for noisy, clean in pairs([1]))
    )


class Generated(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


LISTS = {
    "ragged clips": (lambda at: torch.full((20 + at,), float(at)), lambda clip: clip),
    "equal clips": (lambda at: torch.full((20,), float(at)), lambda clip: clip),
    "spectra": (lambda at: torch.full((5, 20 + at), float(at)), lambda clip: clip),
    "pairs": (lambda at: (torch.full((20,), float(at)), 1), lambda pair: pair[0]),
    "dicts": (lambda at: {"wave": torch.full((20,), float(at)), "name": "a"}, lambda fields: fields["wave"]),
}


@pytest.mark.parametrize("kind", LISTS)
def test_bare_lists_count_by_their_samples(kind, tmp_path):
    make, wave_of = LISTS[kind]
    batches = [[*map(make, range(8))], [*map(make, (8, 9))]]

    def step(model, batch):
        return torch.stack([model.gain * wave_of(sample).mean() for sample in batch]).mean()

    def trainer_on(data):
        loader, model = DataLoader(data, batch_size=None), Gate()
        optimizer = torch.optim.SGD(model.parameters(), 1e-9)
        return tl.Trainer(model, None, optimizer, train=loader, valid=loader, train_step=step, run_dir=tmp_path / "run")

    summary = trainer_on(batches).fit(epochs=1).summary()
    assert [summary["latest"][name] for name in ("valid/loss", "train/epoch_loss")] == pytest.approx([4.5, 4.5])
    assert summary["counts"]["latest"]["valid/loss"]["samples"] == 10
    if kind in ("equal clips", "spectra"):  # The first batch alone could be eight fields.
        with pytest.raises(tl.TrainlabError, match="count_samples=len"):
            trainer_on(Generated(batches)).validate()
    else:
        assert trainer_on(Generated(batches)).validate()["valid/loss"] == pytest.approx(4.5)


def test_long_files_are_scored_whole_from_disk(tmp_path, monkeypatch):
    clean, noise = np.random.default_rng(0).normal(0, 0.1, (2, 16000 * 150))
    estimate = clean + noise * np.where(np.arange(len(clean)) < 16000 * 135, 0.01, 1)
    write_audio(tmp_path / "clean/a.wav", clean, 16000)
    write_audio(tmp_path / "estimate/a.wav", np.stack([estimate] * 2), 16000)
    for module in (audio_inputs, folders):
        monkeypatch.setattr(module, "MOST_IN_MEMORY", 2**16)
    metrics = [tl.metrics.STOI(), tl.metrics.SNR()]
    means = tl.metrics.score_folders(tmp_path / "clean", tmp_path / "estimate", metrics).mean
    assert means["snr"] == pytest.approx(10, abs=0.05)
    assert means["stoi"] == pytest.approx(pystoi.stoi(clean, estimate, 16000), abs=1e-3)
    tracemalloc.start()
    metrics[0].score(estimate, clean)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < clean.nbytes / 2
