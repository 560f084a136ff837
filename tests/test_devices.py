"""Precisions, compilation and devices, under the whole Trainer. Those marked `gpus` run only where there are GPUs."""

import warnings

import pytest
import torch
from jobs import At, assert_same_run, trainer_for
from ranks import on_ranks
from test_ranks import plain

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


def without_validation(run_dir, **options):
    """Its dataset and its optimizer fetch no numbers of their own."""
    data = torch.utils.data.TensorDataset(torch.randn(640, 6), torch.randn(640, 2))
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 2))
    model.register_forward_hook(lambda module, inputs, output: tl.log("size", output.abs()))
    optimizer, loss = torch.optim.SGD(model.parameters(), 0.01), torch.nn.MSELoss()
    return tl.Trainer(model, loss, optimizer, train=data, clip_norm=1.0, run_dir=run_dir, progress=False, **options)


@pytest.mark.gpus(1)
def test_a_step_waits_for_the_gpu_once(tmp_path):
    plugins = [At(step, lambda mode=mode: torch.cuda.set_sync_debug_mode(mode)) for step, mode in [(2, 1), (17, 0)]]
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        without_validation(tmp_path, device="cuda", plugins=plugins, layers_every=None).fit(steps=18)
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


def spiky(run_dir, model, spikes, size=240, **options):
    inputs = torch.randn(size, 4, generator=torch.manual_seed(0))
    targets = inputs.sum(1, keepdim=True)
    targets[spikes] = 300
    options |= {"train": torch.utils.data.TensorDataset(inputs, targets), "batch_size": 8, "shuffle": False}
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    return tl.Trainer(model, torch.nn.MSELoss(), optimizer, run_dir=run_dir, progress=False, **options)


def test_a_step_that_is_sound_in_float32_blames_no_sample_and_loses_none(tmp_path):
    class Level(torch.nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).square().log()

    def fit(precision):
        model, inputs = Level(1, 1, bias=False), torch.tensor([1.0, 2.0, 1e-5, 3.0])[:, None]
        torch.nn.init.ones_(model.weight)
        options = {"train": list(zip(inputs, inputs, strict=True)), "precision": precision, "progress": False}
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        return tl.Trainer(model, torch.nn.L1Loss(), optimizer, run_dir=tmp_path / precision, **options).fit(steps=3)

    incidents = (run := fit("fp16")).incidents()
    assert incidents[["verdict", "action", "samples"]].values.tolist() == [["precision", "redone in float32", []]] * 3
    torch.testing.assert_close(run.weights("latest"), fit("fp32").weights("latest"))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), KeyError("a bug in a hook")])
def test_a_diagnosis_that_fails_names_nobody_and_changes_nothing(tmp_path, error):
    def fit(name, fails):
        model, passes = (torch.manual_seed(0), torch.nn.Linear(4, 1))[1], []

        def count(module, inputs):
            passes.append(tl.current_step())
            if fails and passes.count(passes[-1]) > 1:
                raise error

        model.register_forward_pre_hook(count)
        return spiky(tmp_path / name, model, [224]).fit(steps=30)

    run = fit("failing", True)
    assert run.incidents()[["verdict", "action", "samples"]].values.tolist() == [["unknown", "recorded", []]]
    torch.testing.assert_close(run.weights("latest"), fit("sound", False).weights("latest"), atol=0, rtol=0)


def test_recorded_spikes_take_a_tenth_of_the_passes(tmp_path):
    model, passes = torch.nn.Linear(4, 1), []
    model.register_forward_pre_hook(lambda module, inputs: passes.append(None))
    run = spiky(tmp_path, model, slice(80, None, 80), size=8000).fit(steps=1000)
    assert len(run.incidents()) > 20 and len(passes) - 1000 <= 60 + 1000 / 10


def test_a_sharded_model_is_refused(tmp_path):
    from torch.distributed.fsdp import FSDPModule

    with pytest.raises(tl.TrainlabError, match="fits on one device"):
        tl.Trainer(
            type("FSDPLinear", (FSDPModule, torch.nn.Linear), {"__new__": lambda kind, *_: object.__new__(kind)})(4, 1)
        )
