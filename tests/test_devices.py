"""Precisions, compilation and devices, under the whole Trainer. Those that need a real GPU are in `gpu/`."""

import pytest
import torch
from jobs import trainer_for

import trainlab as tl
from trainlab.loop.logs import Logged, counting_steps, logging_to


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


def doubled(inputs):
    tl.log("input", inputs)
    return 2 * inputs


def test_a_function_that_logs_is_one_graph_inside_a_run_and_one_outside():
    graphs = []
    compiled = torch.compile(doubled, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    compiled(torch.tensor(100.0))
    with Logged() as logged:
        for number in range(21):
            compiled(torch.tensor(float(number)))
    compiled(torch.tensor(100.0))
    assert (logged.means(), len(graphs)) == ({"input": 10}, 2)


def test_compiled_code_in_a_hook_logs_at_once_and_knows_the_present_step():
    recorded, steps = [], iter(range(1, 4))
    compiled = torch.compile(lambda inputs: doubled(inputs * tl.current_step()), backend="eager")
    with logging_to(recorded.append), counting_steps(lambda: next(steps)):
        assert [compiled(torch.tensor(1.0)).item() for _ in range(3)] == [2, 4, 6]
    assert recorded == [{"train/input": step} for step in (1, 2, 3)]


def test_a_compiled_model_may_ask_for_its_input_s_mask_and_lengths():
    def mean_of_each(padded):
        return (padded * tl.mask_of(padded)).sum(1) / tl.lengths_of(padded)

    batch = tl.pad_collate([torch.full((2,), 3.0), torch.full((5,), 4.0)], value=9)
    assert torch.compile(mean_of_each, backend="eager")(batch).tolist() == [3, 4]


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
            if fails and passes[-1] > 1 and passes.count(passes[-1]) > 1:  # The first step is rehearsed.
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
