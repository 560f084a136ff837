"""Whatever training changes survives a resume, a rollback and a fork, and a step that is undone leaves none of it."""

import copy
import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.utils.data import TensorDataset

import trainlab as tl
from trainlab.store.folder import RunFolder
from trainlab.torch_internals import TorchDispatchMode


def samples(spike=0.0):
    inputs = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
    targets = inputs[:, :1].clone()
    targets[9] += spike
    return TensorDataset(inputs, targets)


class Calls(tl.Plugin):
    def __init__(self, **hooks):
        for name, hook in hooks.items():
            setattr(self, name, hook)


def trainer_for(run_dir, model, optimizer=None, loss_fn=None, hooks=None, **options):
    options = {"train": samples(), "valid": samples(), "batch_size": 8, "plugins": [Calls(**hooks or {})]} | options
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.02)
    return tl.Trainer(model, loss_fn or nn.MSELoss(), optimizer, run_dir=run_dir, progress=False, **options)


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1))


def after_first_epoch(change):
    return {"on_epoch": lambda training: training.epoch == 1 and change(training)}


def unfrozen(run_dir):
    (model := layers())[0].requires_grad_(False)
    return trainer_for(run_dir, model, hooks=after_first_epoch(lambda training: training.model.requires_grad_(True)))


def frozen_at_the_start_and_then_not(run_dir):
    hooks = after_first_epoch(lambda training: training.model.requires_grad_(True))
    hooks["on_start"] = lambda training: training.model[0].requires_grad_(False)
    return trainer_for(run_dir, layers(), hooks=hooks)


def with_a_later_group(run_dir):
    optimizer = torch.optim.Adam((model := layers())[3].parameters(), 0.02)
    hooks = after_first_epoch(lambda training: optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1}))
    return trainer_for(run_dir, model, optimizer, hooks=hooks)


def with_a_free_temperature(run_dir):
    model, scale = layers(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([*model.parameters(), scale], 0.02)
    return trainer_for(run_dir, model, optimizer, lambda output, target: (output * scale - target).square())


def with_annealed_options(run_dir):
    model, loss_fn = layers(), nn.HuberLoss(delta=1.0)

    def anneal(training):
        model[2].p, loss_fn.delta = model[2].p / 2, loss_fn.delta / 2
        model[1].eval()

    return trainer_for(run_dir, model, loss_fn=loss_fn, hooks={"on_epoch": anneal})


def with_a_scheduler_of_a_plugins_own(run_dir, **options):
    optimizer = torch.optim.Adam((model := layers()).parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)
    hooks = {"on_epoch": lambda training: scheduler.step()}
    return trainer_for(run_dir, model, optimizer, hooks=hooks, **{"state": {"scheduler": scheduler}} | options)


def with_step(run_dir, model, step, optimizer=None, **options):
    options = {"train": samples(), "valid": samples(), "batch_size": 8, "progress": False} | options
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.02)
    return tl.Trainer(model, None, optimizer, train_step=step, run_dir=run_dir, **options)


def with_a_teacher_in_a_comprehension(run_dir, **options):
    teacher = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), layers())

    def step(model, batch):
        return sum([(model(view) - teacher(view).detach()).square() for view in (batch[0], -batch[0])])

    return with_step(run_dir, layers(), step, **options)


def with_a_critic_that_the_step_trains(run_dir):
    optimizer = torch.optim.Adam((critic := nn.Linear(1, 1)).parameters(), 0.05)

    def step(model, batch):
        output = model(batch[0])
        if model.training:
            optimizer.zero_grad()
            (critic(output.detach()) - batch[1]).square().mean().backward()
            optimizer.step()
        return (critic(output) - batch[1]).square()

    return with_step(run_dir, layers(), step)


def with_declared_state(run_dir):
    state = {"calls": 0, "centre": torch.zeros(1), "noise": np.random.default_rng(0), "recent": []}
    state |= {"old": np.random.RandomState(0), "pythons": random.Random(0), "torchs": torch.Generator()}
    state["scaler"] = torch.amp.GradScaler(
        "cpu"
    )  # An object with a state_dict must not keep the rest from being saved.

    def step(model, batch):
        output = model(batch[0])
        if model.training:
            state["calls"] += 1
            state["centre"].lerp_(output.detach().mean(0), 0.1)
            state["recent"].append(sum(state[name].random() for name in ("noise", "old", "pythons")))
            output = output + torch.rand(1, generator=state["torchs"]) + sum(state["recent"][-3:])
        return (output - state["centre"] - batch[1]).square() * min(1, (1 + state["calls"]) / 10)

    return with_step(run_dir, layers(), step, state=state)


class Follower(nn.Module):
    """A momentum encoder too large to be copied unseen, a count and a buffer that `state_dict` lacks."""

    def __init__(self):
        super().__init__()
        self.query, self.head, self.calls = nn.Linear(4, 70_000), nn.Linear(4, 1), 0
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(()), persistent=False)

    def forward(self, inputs):
        if self.training:
            self.key.weight.data.lerp_(self.query.weight.data, 0.1)
            self.centre, self.calls = 0.9 * self.centre + 0.1 * inputs.mean(), self.calls + 1
        return self.head((self.query(inputs) + self.key(inputs))[:, :4] - self.centre) * min(1, self.calls / 10)


def with_a_momentum_encoder(run_dir, **options):
    return trainer_for(run_dir, Follower(), **options)


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 1, dtype=torch.complex64))

    def forward(self, inputs):
        return (inputs.to(torch.complex64) @ self.weight).abs()


def with_complex_weights(run_dir):
    return trainer_for(run_dir, Complex(), ema=0.9)


def gan(run_dir, **options):
    pair = nn.ModuleDict({"critic": layers(), "generator": nn.Linear(4, 4)})
    optimizers = {name: torch.optim.Adam(part.parameters(), 0.02) for name, part in pair.items()}

    def step(model, batch):
        fake = pair.generator(torch.randn_like(batch[0]))
        yield "critic", (pair.critic(batch[0]) - batch[1]).square() + pair.critic(fake.detach()).square()
        yield optimizers["generator"], (pair.critic(fake) - 1).square() * min(1, tl.current_step() / 5)

    options = {"train": samples(), "valid": samples(), "batch_size": 8, "clip_norm": {"critic": 0.5}} | options
    return tl.Trainer(pair, None, optimizers, train_step=step, run_dir=run_dir, progress=False, **options)


def with_spectral_norm(run_dir):
    return trainer_for(run_dir, nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 1)))


class Recurrent(nn.GRUCell):
    """Keeps its last state with that state's graph, a tensor inside a list, and a NumPy number."""

    def __init__(self):
        super().__init__(4, 1)
        self.last, self.means, self.gain = None, [torch.zeros(1)], 1.0

    def forward(self, inputs):
        if not self.training:
            return super().forward(inputs)
        self.last = super().forward(inputs, None if self.last is None else self.last.detach())
        self.means[0].lerp_(self.last.detach().mean(0), 0.1)
        self.gain = self.gain * np.exp(-0.01)
        return (self.last - self.means[0]) * self.gain


def with_state_in_odd_places(run_dir, **options):
    return trainer_for(run_dir, Recurrent(), **options)


class WarmsUp(torch.optim.SGD):
    def __init__(self, weights):
        super().__init__(weights)
        self.count = 0

    def step(self):
        self.count += 1
        self.param_groups[0]["momentum"] = self.count / 40
        super().step()


class Average:
    def __init__(self, weight):
        self.value = weight.detach().clone()


class PullsBack(tl.Plugin):
    def __init__(self, weight, share):
        self.average, self.share = Average(weight), share

    def on_step(self, training, step):
        self.share *= 0.9
        self.average.value.lerp_(training.model[0].weight.data, 0.5)
        training.model[0].weight.data.lerp_(self.average.value, self.share)


def with_state_in_an_optimizer_and_a_plugin(run_dir):
    model = layers()
    return trainer_for(run_dir, model, WarmsUp(model.parameters()), plugins=[PullsBack(model[0].weight, 0.5)])


BUILDS = [
    with_a_teacher_in_a_comprehension,
    with_a_critic_that_the_step_trains,
    with_declared_state,
    with_spectral_norm,
    with_state_in_odd_places,
    with_state_in_an_optimizer_and_a_plugin,
    unfrozen,
    frozen_at_the_start_and_then_not,
    with_a_later_group,
    with_a_free_temperature,
    with_annealed_options,
    with_a_scheduler_of_a_plugins_own,
    with_a_momentum_encoder,
    with_complex_weights,
    gan,
]


def built(build, *arguments, **options):
    torch.manual_seed(0)
    return build(*arguments, **options)


def assert_same_end(first, second):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), atol=0, rtol=0)
    assert first.run.summary()["latest"] == second.run.summary()["latest"]


@pytest.fixture(params=BUILDS)
def trained(request, tmp_path):
    (trainer := built(request.param, tmp_path / "whole").configure(keep_last="all", checkpoint_every="1 epoch")).fit(4)
    return request.param, trainer


@pytest.mark.filterwarnings("error::trainlab.TrainlabWarning")
def test_a_resume(trained, tmp_path):
    build, whole = trained
    for steps in (2, 4, 3):
        built(build, tmp_path / "parts").advance(steps)
    (parts := built(build, tmp_path / "parts")).fit(4)
    assert_same_end(parts, whole)
    assert "option" not in set(parts.run.events()["kind"])


def test_two_calls_of_fit(trained, tmp_path):
    build, whole = trained
    (parts := built(build, tmp_path / "parts")).fit(2)
    parts.find_lr(steps=10)
    parts.fit(4)
    assert_same_end(parts, whole)


@pytest.mark.parametrize("step", [0, 8])
def test_a_rollback(trained, tmp_path, step):
    build, whole = trained
    (again := built(build, tmp_path / "again").configure(keep_last="all", checkpoint_every="1 epoch")).fit(3)
    again.rollback(step)
    again.fit(4)
    assert_same_end(again, whole)


@pytest.mark.parametrize("step", [0, 8])
def test_a_fork_leaves_its_parent_alone(trained, step):
    _, whole = trained
    before = copy.deepcopy(whole.model.state_dict())
    (child := whole.fork(step)).fit(4)
    torch.testing.assert_close(whole.model.state_dict(), before, atol=0, rtol=0)
    assert_same_end(child, whole)


class SpikesLate(TensorDataset):
    def set_epoch(self, epoch):
        self.tensors = samples(1e4 if epoch == 8 else 0).tensors


@pytest.mark.parametrize("build", [gan, with_a_momentum_encoder, with_state_in_odd_places])
def test_a_recorded_spike_changes_no_bit(build, tmp_path):
    trainers = [
        built(build, tmp_path / str(on), train=SpikesLate(*samples().tensors), guard=on) for on in (True, False)
    ]
    runs = [trainer.fit(10) for trainer in trainers]
    assert "recorded" in set(runs[0].incidents()["action"])
    assert_same_end(*trainers)


def test_a_gans_losses_have_the_same_names_in_validation(tmp_path):
    names = set(built(gan, tmp_path).fit(1).summary()["latest"])
    assert {f"{role}/loss/{name}" for role in ("train", "valid") for name in ("critic", "generator")} <= names


def test_a_group_added_between_fits_and_the_script_run_again(tmp_path):
    def script(run_dir, epochs):
        torch.manual_seed(0)
        optimizer = torch.optim.Adam((model := layers())[3].parameters(), 0.02)
        (trainer := trainer_for(run_dir, model, optimizer)).fit(1)
        optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})
        trainer.fit(epochs)
        return trainer

    whole = script(tmp_path / "whole", 4)
    assert whole.run.summary()["latest"]["train/lr/group1"] == 0.1
    script(tmp_path / "parts", 2)
    assert_same_end(script(tmp_path / "parts", 4), whole)


def test_what_the_user_sets_between_fits_holds(tmp_path):
    (trainer := built(unfrozen, tmp_path)).fit(2)
    trainer.model[2].p, before = 0.0, trainer.model[0].requires_grad_(False).weight.clone()
    trainer.fit(3)
    assert trainer.model[2].p == 0 and torch.equal(trainer.model[0].weight, before)


def test_state_that_cannot_be_saved_is_named_once(tmp_path):
    (model := layers()).files = []
    model.register_forward_hook(lambda model, inputs, output: model.files.append(tmp_path))
    with warnings.catch_warnings(record=True, action="always") as said:
        trainer_for(tmp_path, model).fit(3)
    assert sum("model.files changed in training" in str(one.message) for one in said) == 1


def test_a_checkpoint_is_scored_as_it_was_validated(tmp_path):
    best = built(with_a_free_temperature, tmp_path / "free").fit(4).summary()["best"]["valid/loss"]
    assert built(with_a_free_temperature, tmp_path / "free").validate(checkpoint="best")["valid/loss"] == best
    (annealed := built(with_annealed_options, tmp_path / "annealed")).fit(4)
    assert built(with_annealed_options, tmp_path / "annealed").validate(checkpoint="latest") == annealed.validate()


def test_validating_with_the_training_step_changes_nothing(tmp_path):
    def trained(name, valid):
        torch.manual_seed(0)
        model, head = nn.Linear(4, 4), layers()
        model.calls = 0

        def step(model, batch):
            model.calls += 1
            return (head(model(batch[0])) - batch[1]).square() * model.calls

        optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()])
        options = {"train": samples(), "valid": valid, "batch_size": 8, "run_dir": tmp_path / name, "progress": False}
        tl.Trainer(model, None, optimizer, train_step=step, **options).fit(3)
        return model.state_dict(), head.state_dict()

    torch.testing.assert_close(trained("with", samples()), trained("without", None), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda training: training.model.__setitem__(2, nn.Tanh()), "model.2 changed in training"),
        (lambda training: training.model[0].weight.register_hook(torch.sign), "the hooks of model.0 changed"),
        (lambda training: training.source.dataset.tensors[1].zero_(), "train.tensors was changed in place"),
    ],
)
def test_changes_beyond_a_checkpoint_are_named(tmp_path, change, named):
    with pytest.warns(tl.TrainlabWarning, match=named):
        trainer_for(tmp_path, layers(), hooks=after_first_epoch(change)).fit(2)


def hidden_factors():
    counter, noise, centre = itertools.count(1), np.random.default_rng(0), torch.ones(())
    return [lambda: next(counter), noise.random, lambda: centre.mul_(0.999).item()]


@pytest.mark.parametrize("factor", hidden_factors())
def test_hidden_state_is_refused_unless_the_check_is_off(tmp_path, factor):
    def step(model, batch):
        return (model(batch[0]) - batch[1]).square() * factor()

    with pytest.raises(tl.TrainlabError, match="computed twice.*state="):
        with_step(tmp_path, layers(), step).fit(1)
    assert with_step(tmp_path, layers(), step, state=False).fit(1).step == 4


def test_a_generator_that_only_decides_a_branch_is_refused(tmp_path):
    def step(model, batch):
        return (model(-batch[0] if rarely.random() < 1e-3 else batch[0]) - batch[1]).square()

    rarely = np.random.default_rng(0)
    with pytest.raises(tl.TrainlabError, match="draws from train_step.rarely.*state="):
        with_step(tmp_path, layers(), step).fit(1)
    assert with_step(tmp_path, layers(), step, state={"rarely": rarely}).fit(1).step == 4


def test_a_rehearsal_leaves_a_steps_variables_alone(tmp_path):
    calls, seen, noise = 0, [], torch.Generator()

    def step(model, batch):
        nonlocal calls
        calls += 1
        seen.append((calls, tl.current_step()))
        return model(batch[0]).square() + torch.rand(1, generator=noise.manual_seed(tl.current_step()))

    with_step(tmp_path, layers(), step, valid=None).fit(1)
    assert seen == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_a_validation_step_collects_each_sample_once(tmp_path):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.samples = torch.zeros(())

    targets, total = [], Total()

    def valid_step(model, batch):
        targets.append(batch[1])
        total.samples += len(batch[1])
        return (model(batch[0]) - batch[1]).square()

    trainer_for(tmp_path, layers(), valid_step=valid_step).fit(1)
    assert torch.equal(torch.cat(targets), samples().tensors[1]) and total.samples == 32


@pytest.mark.parametrize("unfreezes_at_end", [True, False])
def test_a_step_that_freezes_its_critic_and_is_redone(tmp_path, unfreezes_at_end):
    def trained(name, freezes):
        def step(pair, batch):
            if not unfreezes_at_end:
                pair.critic.requires_grad_(True)
            yield "critic", pair.critic(pair.generator(batch[0]).detach()).square()
            pair.critic.requires_grad_(not freezes)
            yield "generator", (pair.critic(pair.generator(batch[0])) - batch[1].abs().log()).square()
            if unfreezes_at_end:
                pair.critic.requires_grad_(True)

        torch.manual_seed(0)
        critic = nn.Sequential(nn.Linear(4, 70_000), nn.Linear(70_000, 1))  # It is too large to be copied when frozen.
        pair = nn.ModuleDict({"critic": critic, "generator": nn.Linear(4, 4)})
        optimizers = {name: torch.optim.SGD(part.parameters(), 1e-5) for name, part in pair.items()}
        (data := samples()).tensors[1][9] = 0
        run = with_step(tmp_path / name, pair, step, optimizers, train=data, shuffle=False).fit(1)
        assert run.incidents()["samples"].tolist() == [["9"]]
        return pair.state_dict()

    torch.testing.assert_close(trained("frozen", True), trained("free", False), atol=0, rtol=0)


def test_a_scheduler_that_nothing_holds_is_refused(tmp_path):
    with pytest.raises(tl.TrainlabError, match="on_epoch.scheduler changed in training.*state="):
        with_a_scheduler_of_a_plugins_own(tmp_path, state=None).fit(2)


def test_a_module_that_only_runs_later_is_refused(tmp_path):
    norm = nn.BatchNorm1d(4)

    def step(model, batch):
        return (model(norm(batch[0]) if tl.current_step() > 2 else batch[0]) - batch[1]).square()

    with pytest.raises(tl.TrainlabError, match="train_step.norm changed in training.*state="):
        with_step(tmp_path, layers(), step).fit(1)


def test_a_checkpoint_with_the_state_of_a_functions_variable(tmp_path):
    """Earlier releases named such a module by its variable."""

    def trainer(run_dir, name):
        torch.manual_seed(0)
        teacher = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        step = lambda model, batch: (model(teacher(batch[0])) - batch[1]).square()  # noqa: E731
        return with_step(run_dir, layers(), step, state={name: teacher} if name else None)

    (whole := trainer(tmp_path / "whole", None)).fit(2)
    trainer(tmp_path / "parts", "train_step.teacher").fit(1)
    with pytest.raises(tl.TrainlabError, match="holds the state of train_step.teacher.*state="):
        trainer(tmp_path / "parts", None).fit(2)
    (parts := trainer(tmp_path / "parts", "train_step.teacher")).fit(2)
    assert_same_end(parts, whole)
    trainer(tmp_path / "released", "train_step.teacher").fit(1)
    RunFolder(tmp_path / "released").describe(refuses_mistakes=False)  # as in a run that a release began
    (released := trainer(tmp_path / "released", None)).fit(2)
    assert_same_end(released, whole)


def test_a_new_trainer_scores_with_its_teacher_as_it_was(tmp_path):
    latest = built(with_a_teacher_in_a_comprehension, tmp_path).fit(2).summary()["latest"]["valid/loss"]
    assert built(with_a_teacher_in_a_comprehension, tmp_path).validate(checkpoint="latest")["valid/loss"] == latest


def test_a_large_teacher_goes_back_to_its_first_weights(tmp_path):
    teacher = nn.Linear(4, 70_000).requires_grad_(False)
    first, decay = teacher.weight.clone(), Calls(on_epoch=lambda training: teacher.weight.data.mul_(0.5))
    step = lambda model, batch: (model(batch[0]) - teacher(batch[0])[:, :1]).square()  # noqa: E731
    (trainer := with_step(tmp_path, layers(), step, plugins=[decay], keep_last="all")).fit(2)
    assert torch.equal(teacher.weight, first / 4)
    trainer.rollback(0)
    assert torch.equal(teacher.weight, first)


class LateCodebook(nn.Linear):
    """A large buffer that is first written in step `start`, in place or through `.data`."""

    def __init__(self, start, through_data):
        super().__init__(4, 1)
        self.start, self.through_data = start, through_data
        self.register_buffer("book", torch.zeros(2**19))

    def forward(self, inputs):
        if self.training and tl.current_step() >= self.start:
            (self.book.data if self.through_data else self.book).add_(1 + 0 * super().forward(inputs).detach().sum())
        return super().forward(inputs)


@pytest.mark.filterwarnings("ignore::trainlab.TrainlabWarning")
@pytest.mark.parametrize(("start", "through_data"), [(1, True), (3, True), (2, False), (3, False)])
def test_a_rejected_step_leaves_no_trace_in_a_large_codebook(tmp_path, start, through_data):
    (data := samples()).tensors[0][17, 0] = 3e38  # It is in step 3, and is finite until the layer sums it.
    model = LateCodebook(start, through_data)
    nn.init.constant_(model.weight, 2)
    run = trainer_for(tmp_path, model, train=data, shuffle=False).fit(1)
    assert len(run.incidents()) == 1 and model.book.unique().tolist() == [5 - start]


class CountsCopies(TorchDispatchMode):
    def __init__(self, *tensors):
        super().__init__()
        self.addresses, self.copies = {tensor.data_ptr() for tensor in tensors}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket.__name__ in ("clone", "_to_copy", "copy_") and args[0].numel() > 2**18:
            self.copies += args[0].data_ptr() in self.addresses
        return operation(*args, **(kwargs or {}))


def test_frozen_weights_are_not_copied_by_steps_or_validations(tmp_path):
    class Overrides(nn.Sequential):
        def train(self, mode=True):
            return super().train(mode)

    model = Overrides(nn.Linear(4, 70_000).requires_grad_(False), nn.Linear(70_000, 1))
    model.register_buffer("quantized", torch.zeros(2**19, dtype=torch.int32))
    counter, copies = CountsCopies(model[0].weight, model.quantized), []
    hooks = {"on_epoch_start": lambda training: copies.append(counter.copies)}
    with counter:
        trainer_for(tmp_path, model, hooks=hooks, keep_best=0).fit(3)
    assert copies[0] == copies[-1]


def test_hooks_that_a_first_call_installs_are_no_change(tmp_path):
    class Installs(nn.Linear):
        def forward(self, inputs):
            if not getattr(self, "installed", False):
                self.register_forward_hook(lambda module, inputs, output: 2 * output)
                self.installed = True
            return super().forward(inputs)

    with warnings.catch_warnings(action="error", category=tl.TrainlabWarning):
        trainer_for(tmp_path, model := Installs(4, 1), valid=None).fit(1)
    assert torch.equal(model(torch.zeros(4)), 2 * model.bias)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("compile_", [torch.jit.script, lambda model: torch.jit.trace(model, torch.randn(8, 4))])
def test_a_torchscript_model_trains_and_resumes(tmp_path, compile_):
    def build(run_dir):
        (data := samples()).tensors[1][5] = torch.nan
        return trainer_for(run_dir, compile_(layers()), train=data)

    (whole := built(build, tmp_path / "whole")).fit(3)
    built(build, tmp_path / "parts").fit(1)
    (parts := built(build, tmp_path / "parts")).fit(3)
    torch.testing.assert_close(parts.model.state_dict(), whole.model.state_dict())


def train_with_a_collective(run_dir, hides_state):
    torch.manual_seed(0)
    counter, teacher = itertools.count(1), nn.BatchNorm1d(4)

    def step(model, batch):
        torch.distributed.all_reduce(mean := batch[0].mean(0))
        return (model(teacher(batch[0] - mean)) - batch[1]).square() * (next(counter) if hides_state else 1)

    with_step(run_dir, layers(), step, valid=None).fit(1)
    assert teacher.num_batches_tracked == 4


def test_ranks_rehearse_together(tmp_path):
    assert not any(on_ranks(2, train_with_a_collective, tmp_path / "sound", False))
    assert all("computed twice" in str(error) for error in on_ranks(2, train_with_a_collective, tmp_path / "no", True))
