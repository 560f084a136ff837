"""What goes wrong on a device is named, and the run carries on or is closed in good order."""

import pytest
import torch
from networks import DEVICE, NETWORKS, PRECISIONS, Convolutional, Spectral, built, clips, trainer_of
from ranks import on_ranks
from torch import nn
from torch.utils.data import TensorDataset

import trainlab as tl


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("network", NETWORKS)
def test_a_nan_sample_is_named_and_leaves_no_trace(tmp_path, network, precision):
    def fit(name, data, **options):
        return trainer_of(built(network), tmp_path / name, train=data, precision=precision, **options).fit(1)

    (spoiled := clips()).tensors[0][13, 5, 5] = torch.nan
    run, without = (
        fit("spoiled", spoiled, deterministic=True),
        fit("sound", clips(), deterministic=True, exclude=["13"]),
    )
    assert run.incidents()[["verdict", "samples"]].values.tolist() == [["data", ["13"]]]
    assert "the data, first met by" in run.incident(1).replay().where
    torch.testing.assert_close(run.weights("latest"), without.weights("latest"), atol=0, rtol=0)


def test_a_nan_gradient_is_traced_to_its_line_from_the_backward_pass(tmp_path):
    (data := clips()).tensors[0][13] = 0
    run = trainer_of(built(Spectral), tmp_path, train=data).fit(1)
    assert run.incident(1).samples == ["13"]
    assert "the backward pass of sqrt in Spectral, networks.py" in run.incident(1).replay().where


class Tagger(nn.Module):
    """Like most transformers, it has a buffer that checkpoints leave out."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 4), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
        self.register_buffer("gains", torch.ones(4), persistent=False)

    def forward(self, tokens):
        return self.head(self.embedding(tokens) * self.gains)


def out_of_range(run_dir, role="train", column=1, background=False, **options):
    """Train with one token or label that is too large. Returns the error with its notes, if there is one."""
    sets = {name: TensorDataset(torch.arange(48) % 10, torch.arange(48) % 3) for name in ("train", "valid")}
    sets[role].tensors[column][29] = 77
    loss_fn = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 1.0]))
    trainer = trainer_of(Tagger(), run_dir, loss_fn, shuffle=False, checkpoint_every="2 steps", **sets, **options)
    try:
        (trainer.start if background else trainer.fit)(1)
        trainer.wait()
    except Exception as error:
        return "\n".join([str(error), *error.__notes__])


@pytest.mark.parametrize(("column", "background"), [(0, True), (1, False)])
def test_an_index_out_of_range_is_named_and_the_run_resumes_without_it(tmp_path, column, background):
    (message,) = on_ranks(1, out_of_range, tmp_path, column=column, background=background)
    print(message)
    assert tl.Run(tmp_path).status == "failed" and "batch was 24, 25, 26, 27, 28, 29, 30, 31." in message
    if DEVICE == "cuda":
        assert "device-side assert" in message and "On the CPU, 29 raised 'IndexError" in message
        assert "exclude=['29']" in message and "resumes from step 2" in message
    assert on_ranks(1, out_of_range, tmp_path, column=column, exclude=["29"]) == [None]
    assert (tl.Run(tmp_path).status, tl.Run(tmp_path).step) == ("finished", 6)


def test_a_label_out_of_range_in_validation_names_its_batch(tmp_path):
    (message,) = on_ranks(1, out_of_range, tmp_path, "valid")
    assert tl.Run(tmp_path).status == "failed" and "The valid batch was 24, 25, 26, 27, 28, 29, 30, 31." in message


def with_nan_into_bce(run_dir):
    inputs, labels = clips().tensors
    inputs[13] = torch.nan
    model = nn.Sequential(built(Convolutional), nn.Sigmoid())
    data = TensorDataset(inputs, nn.functional.one_hot(labels).float())
    return trainer_of(model, run_dir, nn.BCELoss(), train=data).fit(1).incidents()["samples"].tolist()


def test_a_nan_that_reaches_bce_is_an_incident(tmp_path):
    assert on_ranks(1, with_nan_into_bce, tmp_path) == [[["13"]]]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_fp16_weights_are_refused_until_they_are_float32(tmp_path, precision):
    model = nn.Embedding(10, 3).half()
    options = {"train": TensorDataset(torch.arange(48) % 10, torch.arange(48) % 3), "precision": precision}
    with pytest.raises(tl.TrainlabError, match="Step 1 would train float16 weights"):
        trainer_of(model, tmp_path, **options).fit(1)
    assert trainer_of(model.float(), tmp_path, **options).fit(1).step == 6


@pytest.mark.gpus(1)
def test_running_out_of_memory_saves_and_the_same_process_resumes(tmp_path):
    def trainer(name, greedy_step=None):
        def take_too_much(module, inputs):
            if tl.current_step() == greedy_step:
                torch.empty(2**50, device="cuda")

        (model := built(Convolutional, 0.2)).head.register_forward_pre_hook(take_too_much)
        return trainer_of(model, tmp_path / name, deterministic=True)

    with pytest.raises(torch.OutOfMemoryError):
        trainer("resumed", greedy_step=4).fit(1)
    assert tl.Run(tmp_path / "resumed").checkpoints()["step"].max() == 3
    weights = [trainer(name).fit(1).weights("latest") for name in ("resumed", "unbroken")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
