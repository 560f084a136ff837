"""`compile=` trains what the uncompiled model does. The CPU only traces, because Inductor takes minutes there."""

import pytest
import torch
from networks import DEVICE, assert_same_weights, built, clips, trainer_of
from ranks import on_ranks
from torch import nn

import trainlab as tl


def compiling(**options):
    torch.compiler.reset()
    if DEVICE == "cpu":
        return {name: value for name, value in options.items() if name != "mode"} | {"backend": "aot_eager"}
    return options or True


class Small(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 3))

    def forward(self, inputs):
        logits = self.body(inputs).mean(1)
        tl.log("size", logits.abs())
        return logits


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("options", [{"fullgraph": True}, {"mode": "reduce-overhead"}], ids=str)
def test_it_trains_and_records_the_same_and_names_a_nan(tmp_path, options, accumulate):
    def fit(name, **more):
        (data := clips(96)).tensors[0][70] = torch.nan
        more |= {"train": data, "valid": clips(9), "accumulate": accumulate, "shuffle": False}
        return trainer_of(built(Small), tmp_path / name, **more).fit(2)

    compiled, eager = fit("compiled", compile=compiling(**options)), fit("eager")
    assert compiled.incidents()["samples"].tolist() == [["70"], ["70"]]
    torch.testing.assert_close(compiled.weights("latest"), eager.weights("latest"), atol=1e-4, rtol=1e-4)
    for name in ["train/loss", "train/size"]:
        assert compiled.history(name)["value"].tolist() == pytest.approx(eager.history(name)["value"].tolist(), 1e-3)


@pytest.mark.parametrize("options", [{}, {"mode": "reduce-overhead"}], ids=str)
def test_it_resumes_to_the_same_bits_with_dropout(tmp_path, options):
    for name, steps in [("unbroken", 12), ("resumed", 5), ("resumed", 12)]:
        more = {"compile": compiling(**options), "deterministic": True}
        trainer_of(built(Small, 0.2), tmp_path / name, **more).fit(steps=steps)
    assert_same_weights(tmp_path / "resumed", tmp_path / "unbroken")


def in_the_background_twice(run_dir):
    trainer = trainer_of(built(Small), run_dir, compile=compiling(mode="reduce-overhead"))
    for epochs in (1, 2):
        trainer.start(epochs)
        trainer.wait()
    return trainer.fit(3).step


def test_cuda_graphs_may_be_asked_for_on_any_thread(tmp_path):
    assert on_ranks(1, in_the_background_twice, tmp_path) == [18]


class WithOwnLoss(Small):
    def forward(self, inputs, labels):
        return nn.functional.cross_entropy(super().forward(inputs), labels)


def test_a_model_s_own_loss_is_recorded_by_sample_under_cuda_graphs(tmp_path):
    def losses(name, **options):
        options |= {"train_step": tl.own_loss(lambda model, batch: model(*batch)), "accumulate": 2}
        return trainer_of(built(WithOwnLoss), tmp_path / name, **options).fit(3).sample_losses()["value"].tolist()

    compiled, eager = losses("compiled", compile=compiling(mode="reduce-overhead")), losses("eager")
    assert len(eager) == 3 * 48 and compiled == pytest.approx(eager, 1e-3)
