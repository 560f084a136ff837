"""The Trainer's features on the simulated accelerator."""

import gc
import os

import pytest
import torch
from jobs import At, Augmented, assert_same_run, trainer_for
from torch import nn
from torch.utils.data import TensorDataset

import trainlab as tl


def trainer(run_dir, model, data, loss_fn=None, lr=0.01, **options):
    defaults = {"device": "sim", "batch_size": 8, "shuffle": False, "run_dir": run_dir, "progress": False}
    loss_fn = loss_fn or (None if "train_step" in options else nn.MSELoss())
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr)
    return tl.Trainer(model, loss_fn, optimizer, train=data, **defaults | options)


def regression(size=32, width=4):
    inputs = torch.randn(size, width, generator=torch.manual_seed(0))
    return TensorDataset(inputs, inputs[:, :1].clone())


def test_the_device_refuses_what_cuda_would(meter):
    there = torch.ones(2, device="sim")
    for mistake in [lambda: there + torch.ones(2), lambda: torch.cat([there, torch.ones(2)]), there.numpy]:
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mistake()
    assert (there.sum().item(), there.tolist(), meter.waits.total()) == (2, [1, 1], 2)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_incidents_rollbacks_and_a_resume_give_the_unbroken_run(tmp_path, precision):
    options = {"faults": True, "device": "sim", "precision": precision, "batch_size": 4, "deterministic": True}
    run = trainer_for(tmp_path / "unbroken", **options).fit(epochs=4)
    assert {"46/3.wav", "46/11.wav"} <= {name for names in run.incidents()["samples"] for name in names}
    for steps in (7, run.step):
        resumed = trainer_for(tmp_path / "resumed", **options)
        resumed.fit(steps=steps) if steps == run.step else resumed.advance(steps)
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


def test_the_device_trains_what_the_cpu_does_and_runs_move_between_them(tmp_path):
    def fit(name, device, epochs):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
        options = {"device": device, "valid": Augmented(9), "ema": 0.9, "accumulate": 2, "num_workers": epochs % 2}
        return trainer(tmp_path / name, model, Augmented(48), **options).fit(epochs)

    moved = [fit("moved", device, epochs) for epochs, device in enumerate(["sim", "cpu", "sim"], 1)][-1]
    torch.testing.assert_close(moved.weights("latest"), fit("cpu", "cpu", 3).weights("latest"))


def test_every_other_call_works_on_the_chosen_device(tmp_path):
    data, model, seen = regression(), nn.Linear(4, 1), set()

    def note(module, inputs, output):
        seen.add((output.device.type, torch.sim.is_chosen(), torch.are_deterministic_algorithms_enabled()))

    model.register_forward_hook(note)
    os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
    own = trainer(tmp_path / "run", model, data, valid=data, test=data, deterministic=True)
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] and not seen
    own.check(), own.find_lr(steps=10), own.validate()
    own.start(steps=6), own.wait()
    own.test(checkpoint="best"), own.scan(), own.rollback(0)
    assert own.predict(data).is_cpu and own.fork(run_dir=tmp_path / "fork", steps=2).fit().step == 2
    assert seen == {("sim", True, True)}


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {"accumulate": 2, "ema": 0.9, "clip_norm": 1e-3}])
def test_a_step_waits_for_the_device_once(tmp_path, meter, options):
    model, counts = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)), []
    model.register_forward_hook(lambda module, inputs, output: tl.log("size", output.abs()))
    plugins = [At(step, lambda: counts.append(meter.waits.copy())) for step in (17, 30)]
    trainer(tmp_path, model, regression(640), plugins=plugins, **options).fit(steps=30)
    assert counts[1] - counts[0] == {"measures.py:to_host": 13}


def test_a_python_float_reaches_a_device_without_float64(tmp_path, meter):
    meter.has_float64 = False
    items = [{"input": inputs, "target": float(target), "snr": 3.5} for inputs, target in regression()]
    model = nn.Sequential(nn.Linear(4, 1), nn.Flatten(0))
    run = trainer(tmp_path, model, items, valid=items, input_keys=["input"]).fit(epochs=2)
    assert run.incidents().empty and len(run.history("valid/loss")) == 2


class Sums(tl.Plugin):
    def __init__(self):
        self.total, self.best = torch.zeros(1, 4, device="sim"), torch.empty(0)

    def on_step(self, training, step):
        self.total += training.model.weight.detach()
        self.best = torch.cat([self.best.to("sim") if step.number == 1 else self.best, self.total[0]])
        self.on_host = getattr(self, "on_host", torch.zeros(4)) + self.total[0].cpu()


def test_a_plugin_s_tensors_go_back_to_their_own_side(tmp_path):
    for steps in (3, 6):
        own = trainer(tmp_path, nn.Linear(4, 1), regression(), plugins=[sums := Sums()], checkpoint_every="3 steps")
        own.check()
        own.fit(steps=steps)
    own.rollback(3)
    assert own.fit(steps=7).step == 7
    assert [one.device.type for one in (sums.total, sums.best, sums.on_host)] == ["sim", "sim", "cpu"]


def test_carried_state_resumes_and_replays_on_its_own_side(tmp_path):
    def step(model, window, carry):
        carry["state"] = model(window[0]).mean(1) + carry.get("state", 0)
        carry["counts"] = carry.get("counts", torch.zeros(3)) + torch.ones(3)
        return carry["state"].square().mean(1)

    inputs = torch.randn(16, 6, 4)
    inputs[3, 4] = torch.nan
    options = {"train_step": step, "windows": lambda batch: [[part] for part in batch[0].split(2, 1)]}
    for steps in (2, 6):
        run = trainer(tmp_path, nn.Linear(4, 4), TensorDataset(inputs), **options).fit(steps=steps)
    outcome = run.incident(1).replay()
    assert outcome.error is None and "the data, first met by addmm in Linear" in outcome.where
    assert run.incident(1).samples == ["3"]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.lstm = nn.Linear(4, 4), nn.LSTM(4, 4, 2, batch_first=True, dropout=0.5)

    def forward(self, inputs):
        return self.lstm(self.before(inputs)[:, None].expand(-1, 3, -1))[0][:, -1, :1]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.05)])
def test_faint_gradients_pass_through_a_frozen_lstm_in_eval_mode(tmp_path, precision, tolerance):
    def update(name, **options):
        model = (torch.manual_seed(0), Recurrent())[1]
        model.lstm.requires_grad_(False).eval()
        before = model.before.weight.detach().clone()
        faint = lambda output, target: 1e-8 * (output - target).square().mean()  # noqa: E731
        run = trainer(tmp_path / name, model, regression(), faint, lr=1e8, **options).fit(steps=1)
        assert not model.lstm.training and "forward" not in vars(model.lstm)
        return run.weights("latest")["before.weight"] - before

    expected = update("cpu", device="cpu")
    assert (update("sim", precision=precision) - expected).norm() < tolerance * expected.norm()


def test_ctc_is_deterministic(tmp_path):
    class Reader(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).log_softmax(2).transpose(0, 1)

    data = [(torch.randn(6, 4), (torch.randint(1, 5, (2,)), 2)) for _ in range(8)]
    assert trainer(tmp_path, Reader(4, 5), data, nn.CTCLoss(), deterministic=True).fit(steps=2).incidents().empty


@pytest.mark.parametrize(("fault", "precision"), [(300.0, "fp32"), (torch.nan, "fp32"), (torch.nan, "bf16")])
def test_a_diagnosis_needs_no_more_of_the_device_than_a_step(tmp_path, meter, fault, precision):
    inputs, peaks = torch.randn(64 * 24, 128), []
    targets = inputs.repeat(1, 4)
    targets[64 * 21] = fault
    model = nn.Sequential(nn.Linear(128, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 512))

    def note_peak():
        gc.collect()
        peaks.append(meter.peak)
        meter.peak = 0

    options = {"batch_size": 64, "precision": precision, "plugins": [At(step, note_peak) for step in (17, 20, 24)]}
    run = trainer(tmp_path, model, TensorDataset(inputs, targets), layers_every=None, **options).fit(steps=24)
    assert run.incident(1).samples == [str(64 * 21)]
    assert peaks[2] <= 1.01 * peaks[1]  # a few numbers for each sample


class Logged(Augmented):
    def __getitem__(self, index):
        EVENTS.append(index)
        return super().__getitem__(index)


EVENTS = []


@pytest.mark.parametrize(("plugins", "first_wait"), [([], 16), ([At(0, print)], 8)])
def test_the_next_batch_loads_before_the_wait_unless_a_plugin_could_change_it(tmp_path, meter, plugins, first_wait):
    model, loaded_by_step = nn.Linear(6, 2), []
    own = trainer(tmp_path, model, Logged(48), plugins=plugins)
    model.register_forward_hook(lambda *_: EVENTS.clear() if tl.current_step() == 1 else None)
    own.config.optimizer.register_step_pre_hook(lambda *_: loaded_by_step.append(len(EVENTS) + 8))
    own.fit(steps=3)
    assert loaded_by_step == [first_wait, first_wait + 8, first_wait + 16]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "ema": 0.9}, {"precision": "bf16", "guard": False}])
def test_a_device_side_assert_closes_the_run_and_names_its_sample(tmp_path, meter, background, options):
    model, labels = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)), torch.arange(48) % 3
    model.register_buffer("unsaved", torch.ones(4), persistent=False)
    labels[37] = 3
    data = TensorDataset(torch.randn(48, 4), labels)
    own = trainer(tmp_path, model, data, nn.CrossEntropyLoss(), checkpoint_every="2 steps", **options)
    with pytest.raises(RuntimeError, match="device-side assert") as raised:
        (own.start if background else own.fit)(1)
        own.wait()
    notes = "\n".join(raised.value.__notes__)
    assert "the batch was 32, 33, 34" in notes and "On the CPU, 37 raised 'IndexError: Target 3 is out" in notes
    assert tl.Run(tmp_path).status == "failed" and "exclude=['37']" in (tmp_path / "train.log").read_text()


def test_no_sample_is_named_if_all_raise_on_the_cpu(tmp_path, meter):
    data = TensorDataset(torch.randn(8, 4), torch.full((8,), 3))
    with pytest.raises(RuntimeError, match="device-side assert") as raised:
        trainer(tmp_path, nn.Linear(4, 3), data, nn.CrossEntropyLoss()).fit(1)
    assert "the batch was 0, 1, 2" in str(raised.value.__notes__) and "exclude" not in str(raised.value.__notes__)


def test_a_nan_does_not_reach_the_assert_in_bce(tmp_path, meter):
    inputs = regression().tensors[0]
    data = TensorDataset(inputs.index_fill(0, torch.tensor(13), torch.nan), (inputs[:, :1] > 0).float())
    runs = []
    for device in ("sim", "cpu"):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
        runs.append(trainer(tmp_path / device, model, data, nn.BCELoss(), valid=data, device=device).fit(1))
    assert runs[0].incident(1).samples == ["13"]
    torch.testing.assert_close(*(run.weights("latest") for run in runs), atol=0, rtol=0)
    assert len({run.summary()["latest"]["valid/loss"] for run in runs}) == 1


def test_the_backward_pass_knows_its_step(tmp_path):
    model, steps = nn.Linear(4, 1), []
    own = trainer(tmp_path, model, regression())
    model.weight.register_hook(lambda gradient: steps.append(tl.current_step()))
    own.fit(steps=3)
    assert steps == [1, 1, 1, 2, 3]  # The first two are the rehearsal's.


def test_the_masks_of_padded_samples_are_sent_without_a_wait(tmp_path, meter):
    data, counts = [(torch.randn(2 + index % 5, 4), torch.randn(2 + index % 5, 1)) for index in range(160)], []
    plugins = [At(step, lambda: counts.append(meter.waits.copy())) for step in (9, 14)]
    trainer(tmp_path, nn.Linear(4, 1), data, collate_fn=tl.pad_collate, plugins=plugins).fit(steps=14)
    assert counts[1] - counts[0] == {"measures.py:to_host": 5}


class Binned(nn.Module):
    """A loss whose labels depend on a buffer that checkpoints hold, and on one that they do not."""

    def __init__(self):
        super().__init__()
        self.register_buffer("width", torch.tensor(10))
        self.register_buffer("first", torch.tensor(100), persistent=False)

    def forward(self, output, target):
        return nn.functional.cross_entropy(output, (target - self.first) // self.width, reduction="none")


class Pooling(nn.Conv1d):
    def forward(self, inputs):
        return super().forward(inputs[:, None]).mean(2)


def test_sound_samples_are_not_blamed_for_a_device_side_assert(tmp_path, meter):
    """Sample 1 is shorter than the kernel, and runs only with its padding."""
    data = [(torch.randn(6 if index == 1 else 20), 150 if index == 5 else 100 + 3 * index) for index in range(8)]
    with pytest.raises(RuntimeError, match="device-side assert") as raised:
        trainer(tmp_path, Pooling(1, 3, 10), data, Binned(), collate_fn=tl.pad_collate).fit(1)
    assert "exclude=['5']" in "".join(raised.value.__notes__)


def test_a_check_that_loses_the_device_names_its_batch(tmp_path, meter):
    data = TensorDataset(torch.randn(8, 4), torch.arange(8))
    with pytest.raises(RuntimeError, match="device-side assert") as raised:
        trainer(tmp_path, nn.Linear(4, 3), data, nn.CrossEntropyLoss()).check()
    assert "the batch was 0, 1, 2" in raised.value.__notes__[0]


def test_a_frozen_base_is_on_the_device_once(tmp_path, meter):
    gc.collect()
    meter.peak = before = meter.held
    model = nn.Sequential(nn.Embedding(2**16, 16).requires_grad_(False), nn.Linear(16, 1))
    data = TensorDataset(torch.arange(16), torch.randn(16, 1))
    for epochs in (1, 2):
        run = trainer(tmp_path, model, data, valid=data, ema=0.99).fit(epochs)
    assert meter.peak - before < 1.5 * model[0].weight.nbytes
    assert torch.equal(run.weights()["0.weight"], model[0].weight.cpu())
