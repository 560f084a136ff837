"""Precisions, compilation and devices, under the whole Trainer. Those marked `gpus` run only where there are GPUs."""

import warnings

import pytest
import torch
from jobs import At, assert_same_run, trainer_for
from ranks import on_ranks
from test_ranks import plain
from torch.utils._python_dispatch import TorchDispatchMode

import trainlab as tl
from trainlab.loop.precision import LossScale

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpus(1))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "kind"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_learns_and_resumes_exactly(tmp_path, device, precision, kind):
    options, seen = {"device": device, "precision": precision, "deterministic": True, "batch_size": 8}, set()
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


def test_a_nan_sample_is_still_an_incident_in_fp16(tmp_path):
    run = trainer_for(tmp_path, faults=True, precision="fp16", batch_size=8).fit(epochs=1)
    assert run.incidents()["samples"].tolist() == [["46/3.wav"]]


def test_a_compiled_run_is_guarded_and_its_checkpoints_load_without_compiling(tmp_path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    options = {"faults": True, "batch_size": 8}
    run = trainer_for(tmp_path, compile={"backend": backend}, **options).fit(epochs=1)
    assert graphs and run.incidents()["samples"].tolist() == [["46/3.wav"]]
    uncompiled = trainer_for(tmp_path, **options)
    uncompiled.model.load_state_dict(torch.load(run.checkpoints()["file"].iloc[-1], weights_only=True)["model"])
    assert uncompiled.fit(epochs=2).epoch == 2


class Fetches(TorchDispatchMode):
    """Counts what would wait for a device: `item`, `bool` and their like."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*arguments, **(options or {}))


def without_validation(run_dir, **options):
    """Its dataset and its optimizer fetch no numbers of their own."""
    data = torch.utils.data.TensorDataset(torch.randn(640, 6), torch.randn(640, 2))
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 2))
    model.register_forward_hook(lambda module, inputs, output: tl.log("size", output.abs()))
    optimizer, loss = torch.optim.SGD(model.parameters(), 0.01), torch.nn.MSELoss()
    return tl.Trainer(model, loss, optimizer, train=data, clip_norm=1.0, run_dir=run_dir, progress=False, **options)


@pytest.mark.parametrize(("layers_every", "measured"), [(None, ()), ("200 steps", (4, 8, 16))])
def test_a_step_fetches_its_numbers_once(tmp_path, monkeypatch, layers_every, measured):
    counts, fetches = [], Fetches()

    def counted(method):
        def fetch(tensor, *arguments, **options):
            fetches.count += 1
            return method(tensor, *arguments, **options)

        return fetch

    for name in ("tolist", "numpy", "cpu"):
        monkeypatch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
    monkeypatch.setattr("trainlab.loop.measures._on_host", lambda tensor: False)
    plugins = [At(step, lambda: counts.append(fetches.count)) for step in (2, 17)]
    with fetches:
        without_validation(tmp_path, device="cpu", plugins=plugins, layers_every=layers_every).fit(steps=18)
    assert counts[1] - counts[0] == 15 + len(measured)


@pytest.mark.gpus(1)
def test_a_step_waits_for_the_gpu_once(tmp_path):
    plugins = [At(step, lambda mode=mode: torch.cuda.set_sync_debug_mode(mode)) for step, mode in [(2, 1), (17, 0)]]
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        without_validation(tmp_path, device="cuda", plugins=plugins).fit(steps=18)
    assert sum("called a synchronizing" in str(warning.message) for warning in heard) == 15


@pytest.mark.gpus(1)
def test_checkpoints_move_between_devices(tmp_path):
    for epochs, device in enumerate(["cuda:0", "cpu", "auto"], 1):
        run = plain(tmp_path / "moved", device=device, num_workers=1).fit(epochs)
    torch.testing.assert_close(
        run.weights("latest"), plain(tmp_path / "cpu").fit(3).weights("latest"), atol=1e-4, rtol=0
    )


def train_on_gpus(run_dir):
    return plain(run_dir, device="auto").fit(3).weights("latest")


@pytest.mark.gpus(2)
def test_two_gpus_give_one_process_s_weights(tmp_path):
    leader, _ = on_ranks(2, train_on_gpus, tmp_path / "gpus")
    torch.testing.assert_close(leader, plain(tmp_path / "cpu").fit(3).weights("latest"), atol=1e-4, rtol=0)
