"""Less obvious ways of gaining by failing, or of scoring less than a whole set."""

import math

import pytest
import torch
from sklearn.metrics import f1_score
from torch import nn
from torchmetrics.functional.audio import scale_invariant_signal_distortion_ratio

import trainlab as tl
from trainlab.audio import write_audio


class Changing(nn.Module):
    def __init__(self, change=lambda inputs: inputs):
        super().__init__()
        self.gain, self.change = nn.Parameter(torch.ones(())), change

    def forward(self, inputs):
        return self.change(self.gain * inputs)


def trainer_of(model, loss_fn, samples, **options):
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    return tl.Trainer(model, loss_fn, optimizer, train=samples, valid=samples, progress=False, **options)


def noisy_pairs(count=6):
    clean, noise = 0.1 * torch.randn(2, count, 4000, generator=torch.Generator().manual_seed(0))
    return [(clean[at] + noise[at] * (at + 1), clean[at]) for at in range(count)]


class UndirectedSISDR(tl.metrics.Metric):
    name = "ratio"

    def score(self, output, target):
        return tl.metrics.Score(scale_invariant_signal_distortion_ratio(output, target))


def test_a_loss_that_passes_over_nan_does_not_excuse_the_model():
    def error(output, target):
        return (output - target).abs().nanmean()

    samples = [
        (torch.tensor([1.0, value]), torch.tensor([0, gap])) for value, gap in [(1, 0.0), (9, math.nan), (9, 0.0)]
    ]
    model, metrics = Changing(lambda inputs: inputs.where(inputs < 5, torch.nan)), [error]
    assert trainer_of(model, error, samples[:2], metrics=metrics).validate() == {"valid/loss": 1, "valid/error": 1}
    scores = trainer_of(model, error, samples, metrics=metrics).validate()
    assert (
        math.isnan(scores["valid/loss"]) and math.isnan(scores["valid/error"]) and "2" in scores.spoiled["valid/error"]
    )


def test_a_muted_clip_spoils_a_metric_of_the_users_own_class():
    model = Changing(lambda inputs: inputs * (inputs.std(1, keepdim=True) < 0.56))
    scores = trainer_of(model, nn.L1Loss(), noisy_pairs(), metrics=[UndirectedSISDR()]).validate()
    assert scores.spoiled == {"valid/ratio": {"5"}}


def test_a_metric_without_a_direction_needs_a_mode():
    with pytest.raises(tl.TrainlabError, match="mode='max'"):
        trainer_of(Changing(), nn.L1Loss(), noisy_pairs(), metrics=[UndirectedSISDR()], monitor="valid/ratio").check()


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_score_of_the_whole_set_stays_so_beside_one_for_each_sample(batch_size):
    def both(logits, labels):
        return {"f1": f1_score(labels, logits.argmax(1), average="macro"), "right": logits.argmax(1) == labels}

    samples = [(torch.eye(3)[(at // 4 + (at % 4 == 0)) % 3], at // 4) for at in range(12)]
    scores = trainer_of(Changing(), nn.CrossEntropyLoss(), samples, metrics=[both], batch_size=batch_size).validate()
    assert list(scores) == ["valid/loss", "valid/right", "valid/f1"]
    assert (scores["valid/f1"], scores["valid/right"]) == pytest.approx((0.75, 0.75))


@pytest.mark.parametrize("shortened_by", [0, 100])
def test_a_function_written_for_batches_of_one_scores_every_sample(shortened_by):
    def ratio(output, target):
        return scale_invariant_signal_distortion_ratio(output[0], target[0]).item()

    samples = [
        (noisy[at * shortened_by :], clean[at * shortened_by :]) for at, (noisy, clean) in enumerate(noisy_pairs())
    ]
    scores = trainer_of(Changing(), nn.L1Loss(), samples, metrics=[ratio], batch_size=1).validate()
    assert scores["valid/ratio"] == pytest.approx(sum(ratio([noisy], [clean]) for noisy, clean in samples) / 6)


def test_a_source_too_many_does_not_get_a_mixture_left_out(tmp_path):
    names = ["s1/a.wav", "s2/a.wav", "s1/b.wav", "s2/b.wav", "s3/b.wav"]
    for name, pair in zip(names, noisy_pairs(5), strict=True):
        for folder, signal in zip(["estimates"] + ["clean"] * ("s3" not in name), pair, strict=False):
            (path := tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_audio(path, signal.numpy() / 4, 16000)
    scores = tl.metrics.score_folders(tmp_path / "clean", tmp_path / "estimates", [tl.metrics.SISDR()], best_order=True)
    assert math.isnan(scores.mean["si_sdr"]) and scores.spoiled == {"si_sdr": 1}


@pytest.mark.parametrize("length, is_refused", [(50, True), (40, False), (200, False)])
def test_a_cosine_for_more_epochs_than_are_trained_is_refused(length, is_refused):
    optimizer = torch.optim.SGD((model := Changing()).parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
    samples = [(torch.ones(1), torch.ones(1))] * 20
    trainer = tl.Trainer(
        model, nn.L1Loss(), optimizer, train=samples, batch_size=1, scheduler=scheduler, progress=False
    )
    if is_refused:
        with pytest.raises(tl.TrainlabError, match="written for epochs"):
            trainer.fit(epochs=10)
    else:
        assert trainer.fit(epochs=10).summary()["step"] == 200
