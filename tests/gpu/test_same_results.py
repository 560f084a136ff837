"""The Trainer trains what a plain loop does, and a run that is stopped or killed ends with the same bits."""

import signal

import pytest
import torch
from jobs import At, assert_same_run, die, finish, start, train, trainer_for
from networks import DEVICE, NETWORKS, PRECISIONS, Recurrent, built, clips, trainer_of
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import trainlab as tl
from trainlab.loop.precision import LossScale

KINDS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
TOLERANCES = {"fp32": 1e-3, "bf16": 0.05, "fp16": 0.02}


def plain_loop(model, precision, epochs):
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), 0.05, momentum=0.9)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**10, enabled=precision == "fp16")
    for _ in range(epochs):
        for inputs, labels in DataLoader(clips(), 8):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, KINDS[precision], enabled=precision != "fp32"):
                logits = model(inputs.to(DEVICE))
            scaler.scale(nn.functional.cross_entropy(logits.float(), labels.to(DEVICE))).backward()
            scaler.step(optimizer)
            scaler.update()


def weights_of(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def assert_same_update(first, model, expected, tolerance):
    """The two models have moved from the `first` weights alike, within a share of the distance."""
    error, distance = (weights_of(model) - weights_of(expected)).norm(), (weights_of(expected) - first).norm()
    assert distance > 0.01 and error < tolerance * distance


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("network", NETWORKS)
def test_it_trains_what_a_plain_loop_does(tmp_path, network, precision):
    first, plain, ours = weights_of(built(network)), built(network), built(network)
    # Under bf16 a plain loop runs cuDNN's recurrent layers in fp16, which the Trainer avoids.
    plain_loop(plain, "fp32" if (network, precision) == (Recurrent, "bf16") else precision, epochs=2)
    assert trainer_of(ours, tmp_path, precision=precision, shuffle=False).fit(2).incidents().empty
    assert_same_update(first, ours, plain, TOLERANCES[precision])


def train_with_dropout(run_dir, network, steps=18, kill_at_step=None, **options):
    options |= {"valid": clips(9), "ema": 0.9, "checkpoint_every": "4 steps", "plugins": [At(kill_at_step, die)]}
    trainer = trainer_of(built(network, 0.2), run_dir, deterministic=True, **options)
    trainer.fit(steps=steps) if steps == 18 else trainer.advance(steps)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("network", NETWORKS)
def test_a_stopped_run_resumes_to_the_same_bits(tmp_path, network, precision):
    train_with_dropout(tmp_path / "unbroken", network, precision=precision)
    for steps in (7, 18):
        train_with_dropout(tmp_path / "resumed", network, steps, precision=precision)
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


def test_a_killed_run_with_dropout_inside_cudnn_resumes_to_the_same_bits(tmp_path):
    assert finish(start(train_with_dropout, tmp_path / "unbroken", Recurrent)) == 0
    assert finish(start(train_with_dropout, tmp_path / "killed", Recurrent, kill_at_step=10)) == -signal.SIGKILL
    assert finish(start(train_with_dropout, tmp_path / "killed", Recurrent)) == 0
    assert_same_run(tmp_path / "killed", tmp_path / "unbroken")


def test_a_killed_run_with_incidents_and_workers_resumes_to_the_same_bits(tmp_path):
    options = {"device": DEVICE, "deterministic": True, "faults": True, "precision": "bf16", "num_workers": 2}
    assert finish(start(train, tmp_path / "unbroken", **options)) == 0
    assert finish(start(train, tmp_path / "killed", kill_at_step=28, **options)) == -signal.SIGKILL
    assert finish(start(train, tmp_path / "killed", **options)) == 0
    assert not tl.Run(tmp_path / "killed").incidents().empty
    assert_same_run(tmp_path / "killed", tmp_path / "unbroken")


class WarmingUp(nn.Linear):
    """Its block depends on the step's number, and logs."""

    def __init__(self, recomputes):
        super().__init__(16, 3)
        self.recomputes = recomputes

    def block(self, inputs):
        tl.log("step", tl.current_step())
        return (super().forward(inputs) * min(tl.current_step() / 4, 1)).tanh()

    def forward(self, inputs):
        return (checkpoint(self.block, inputs, use_reentrant=False) if self.recomputes else self.block(inputs)).mean(1)


def test_a_block_that_is_recomputed_in_the_backward_pass_knows_its_step(tmp_path):
    runs = [trainer_of(built(WarmingUp, again), tmp_path / str(again)).fit(1) for again in (False, True)]
    torch.testing.assert_close(*(run.weights("latest") for run in runs))
    assert runs[1].history("train/step")["value"].tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.gpus(1)
def test_tf32_rounds_matrix_products_only_while_it_trains(tmp_path):
    def error_of_a_product():
        matrix = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).cuda()
        exact = matrix.double() @ matrix.double()
        return float((matrix @ matrix - exact).norm() / exact.norm())

    errors = []
    for precision in ("fp32", "tf32"):
        plugin = At(1, lambda: errors.append(error_of_a_product()))
        trainer_of(built(Recurrent), tmp_path / precision, precision=precision, plugins=[plugin]).fit(steps=1)
    assert errors[0] < 1e-5 < errors[1] < 1e-3 and error_of_a_product() == errors[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_keeps_its_memory_format_and_may_be_expanded(tmp_path, workers):
    def collate(items):
        images = torch.stack([image for (image,) in items]).contiguous(memory_format=torch.channels_last)
        return images, torch.ones(1).expand(len(items))

    def step(model, batch):
        images, weights = batch
        assert images.device.type == DEVICE and images.is_contiguous(memory_format=torch.channels_last)
        return model(images).mean((1, 2, 3)) * weights

    options = {"train": TensorDataset(torch.randn(16, 3, 4, 4)), "collate_fn": collate, "num_workers": workers}
    assert trainer_of(nn.Conv2d(3, 2, 3), tmp_path, train_step=step, **options).fit(1).step == 2


def test_dropout_differs_from_step_to_step(tmp_path):
    """cuDNN keeps a random state of its own for the dropout between recurrent layers."""
    model, outputs = built(Recurrent, 0.5), []
    model.register_forward_hook(lambda module, inputs, output: outputs.append(output.detach().cpu()))
    trainer_of(model, tmp_path, lr=0.0, train=clips(8), shuffle=False).fit(steps=3)
    assert len({tuple(output.flatten().tolist()) for output in outputs[-3:]}) == 3  # The rehearsal came before those.


@pytest.mark.parametrize(("precision", "kind"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_learns_and_resumes_exactly(tmp_path, precision, kind):
    options, seen = {"device": DEVICE, "precision": precision, "deterministic": True, "batch_size": 8}, set()
    summed = {"loss_fn": torch.nn.MSELoss(reduction="sum")}  # whose gradients overflow at the first scale
    trainer = trainer_for(tmp_path / "unbroken", **options).configure(**summed)
    trainer.model[0].register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    run = trainer.fit(epochs=4)
    first, *_, last = run.history("valid/loss")["value"]
    assert seen == {kind} and last < first and run.incidents().empty
    if precision == "fp16":  # it overflowed, and that was no incident
        assert run.history("train/loss_scale")["value"].iloc[-1] < LossScale().scale
    for epochs in (2, 4):
        trainer_for(tmp_path / "resumed", **options).configure(**summed).fit(epochs)
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
