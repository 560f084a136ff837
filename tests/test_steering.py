"""Rollbacks, forks, rates and quarantines do what they say, alone and in any mixture, and lose no work."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from jobs import At, die, finish, start
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.utils.data import TensorDataset

import trainlab as tl

INPUTS = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
TARGETS = INPUTS.sum(1, keepdim=True)
RATE = 1 / 16


def new_model():
    torch.manual_seed(0)
    return nn.Linear(3, 1)


def trainer_for(run_dir, warmup=0, kill_at=None):
    optimizer = torch.optim.SGD((model := new_model()).parameters(), RATE, momentum=0.5)
    scheduler = LambdaLR(optimizer, lambda step: min((step + 1) / warmup, 1)) if warmup else None
    data = TensorDataset(INPUTS, TARGETS)
    options = {"train": data, "valid": data, "batch_size": 4, "shuffle": False, "checkpoint_every": "2 steps"}
    options |= {"scheduler": scheduler, "plugins": [At(kill_at, die)], "run_dir": run_dir, "progress": False}
    return tl.Trainer(model, nn.MSELoss(), optimizer, **options)


def rates_of(run):
    return run.history("train/lr")["value"].tolist()


@pytest.mark.parametrize(("warmup", "shares"), [(0, [1] * 6), (4, [0.25, 0.5, 0.75, 1, 1, 1])])
@pytest.mark.parametrize("way", ["fork", "rollback and set_lr", "set_lr and rollback"])
def test_a_rate_from_the_start_is_the_peak(tmp_path, warmup, shares, way):
    (trainer := trainer_for(tmp_path / "run", warmup)).fit(2)
    if way == "fork":
        trainer = trainer.fork(0, lr=1e-3)
    elif way == "rollback and set_lr":
        trainer.rollback(0)
        trainer.set_lr(1e-3)
    else:
        trainer.set_lr(1e-3)
        trainer.rollback(0)
    assert rates_of(trainer.fit(2)) == pytest.approx([1e-3 * share for share in shares])


def test_the_rate_now_can_be_set_in_a_warm_up(tmp_path):
    (trainer := trainer_for(tmp_path, warmup=4)).advance(1)
    trainer.set_lr(1e-3, now=True)
    assert rates_of(trainer.fit(steps=4))[1:] == pytest.approx([1e-3, 1.5e-3, 2e-3])


def test_a_rate_set_after_a_decay_is_kept_as_a_rate(tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.configure(scheduler=tl.Schedule(StepLR(trainer.config.optimizer, 3, 0.1))).fit(2)
    trainer.set_lr(0.01)
    trainer.rollback(0)
    assert rates_of(trainer.fit(2)) == pytest.approx([0.01] * 3 + [0.001] * 3)


@pytest.mark.parametrize("rate", [0.01, 0.02, RATE * 2])
@pytest.mark.parametrize("way", ["script", "optimizer"])
def test_an_edited_rate_replaces_one_that_was_set(tmp_path, way, rate):
    (trainer := trainer_for(tmp_path)).fit(1)
    trainer.set_lr(0.01)
    trainer = trainer_for(tmp_path) if way == "script" else trainer
    trainer.config.optimizer.param_groups[0]["lr"] = rate
    assert rates_of(trainer.fit(2))[3:] == pytest.approx([rate] * 3)
    trainer.rollback(0)
    assert rates_of(trainer.fit(1)) == pytest.approx([rate] * 3)


def test_a_command_keeps_the_goal(tmp_path):
    options = (run := trainer_for(tmp_path).fit(2)).path.joinpath("options.yaml").read_text()
    trainer_for(tmp_path).quarantine(3)
    assert (run.path / "options.yaml").read_text() == options and run.folder.about()["total_steps"] == 6


def test_an_undo_has_all_the_best_checkpoints(tmp_path):
    best = (trainer := trainer_for(tmp_path).configure(keep_best=3)).fit(5).checkpoints()["step"].tolist()
    trainer.rollback(0)
    trainer.rollback("undo")
    assert {9, 12, 15} <= {*best} & {*trainer.run.checkpoints()["step"]}


@pytest.mark.filterwarnings("error")
def test_a_fork_is_quiet_and_has_nothing_to_undo(tmp_path, capsys):
    (parent := trainer_for(tmp_path / "parent", warmup=4)).fit(2)
    parent.rollback(4)
    parent.fork(0).fit(1)
    assert "replace the model's" not in capsys.readouterr().out
    with pytest.raises(tl.TrainlabError, match="no rollback to undo"):
        parent.fork().rollback("undo")


def train_until_killed(run_dir, step):
    trainer_for(run_dir, kill_at=step).fit(steps=step + 1)


def fork_until_killed(run_dir):
    shutil.copyfile = lambda *paths: die()
    trainer_for(run_dir).fork("latest", run_dir.with_name("child"))


def test_a_fork_appears_whole_or_not_at_all(tmp_path):
    (parent := trainer_for(tmp_path / "parent")).fit(2)
    assert finish(start(fork_until_killed, tmp_path / "parent")) == -signal.SIGKILL
    with pytest.raises(tl.TrainlabError, match="batch_size"):
        parent.fork("latest", tmp_path / "child", batchsize=2)
    assert [run.path.name for run in tl.find_runs(tmp_path)] == ["parent"] and not (tmp_path / "child").exists()
    assert parent.fork("latest", tmp_path / "child").fit(3).step == 9
    assert sorted(path.name for path in tmp_path.iterdir()) == ["child", "parent"]


def plain_loop(line):
    """The weights after steps that each have a rate and some samples to leave out."""
    optimizer = torch.optim.SGD((model := new_model()).parameters(), RATE, momentum=0.5)
    for number, (rate, held) in enumerate(line):
        rows = [row for row in range(number % 3 * 4, number % 3 * 4 + 4) if row not in held]
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        nn.functional.mse_loss(model(INPUTS[rows]), TARGETS[rows]).backward()
        optimizer.step()
    return model.state_dict()


RATES, STEPS = st.sampled_from([RATE, RATE / 2, RATE / 8]), st.integers(1, 5)


@settings(
    max_examples=int(os.environ.get("EXAMPLES", 10)),
    stateful_step_count=14,
    deadline=None,
    derandomize=True,
    database=None,
)
class Steering(RuleBasedStateMachine):
    """Beside the run is its `line`: the rate and the quarantine of each step that its weights have been through."""

    def __init__(self):
        super().__init__()
        self.root, self.line, self.rate, self.held = Path(tempfile.mkdtemp()), [], RATE, frozenset()
        self.abandoned, self.kept = None, {}  # the line before the last rollback; files that must stay as they are
        self.folder = self.root / "0"
        self.trainer = trainer_for(self.folder)
        self.train(1)

    @property
    def run(self):
        return tl.Run.open(self.folder)

    def was_recorded(self, kind):
        assert self.run.events()["kind"].iloc[-1] == kind

    @rule(steps=STEPS)
    def train(self, steps):
        self.trainer.fit(steps=len(self.line) + steps)
        self.line = self.line + [(self.rate, self.held)] * steps

    @rule(steps=STEPS)
    def kill_and_resume(self, steps):
        assert finish(start(train_until_killed, self.folder, len(self.line) + steps)) == -signal.SIGKILL
        assert self.run.status == "killed"
        self.trainer = trainer_for(self.folder)
        self.train(steps)

    @rule(rate=RATES)
    def set_lr(self, rate):
        status, self.rate = self.run.status, rate
        self.trainer.set_lr(rate)
        self.was_recorded("set_lr")
        assert self.run.status == status

    @rule(sample=st.sampled_from([0, 1, 5, 11]))
    def quarantine_or_release(self, sample):
        command, self.held = "release" if sample in self.held else "quarantine", self.held ^ {sample}
        getattr(self.trainer, command)(sample)
        self.was_recorded(command)

    @rule(data=st.data())
    def roll_back(self, data):
        step, best = data.draw(st.sampled_from(self.run.checkpoints()["step"].tolist())), self.run.folder.checkpoint()
        if step < len(self.line):  # Otherwise no branch is abandoned, and a better one may take its place.
            self.kept[file] = (file := self.run.folder.file(best)).read_bytes()
        self.trainer.rollback(step)
        self.abandoned, self.line = self.line, self.line[:step]
        self.was_recorded("rollback")

    @precondition(lambda self: self.abandoned is not None)
    @rule()
    def undo(self):
        self.trainer.rollback("undo")
        self.abandoned, self.line = self.line, self.abandoned
        self.kept = {file: content for file, content in self.kept.items() if not file.is_relative_to(self.folder)}

    @rule(data=st.data())
    def roll_back_and_undo(self, data):
        there, healthy = self.run.checkpoints(), self.run.folder.about()["healthy"][1]
        self.roll_back(data)
        self.undo()
        assert {*there["file"]} <= {*self.run.checkpoints()["file"]}
        assert self.run.folder.about()["healthy"][1] == healthy

    @rule(steps=STEPS)
    def diverge_roll_back_and_undo(self, steps):
        """On a fork, since a run that has diverged is no longer the plain loop's."""
        (fork := self.trainer.fork("latest", Path(tempfile.mkdtemp(dir=self.root)), lr=100.0)).advance(steps)
        there = fork.run.checkpoints()
        fork.rollback("healthy")
        fork.rollback("undo")
        assert {*there["file"]} <= {*fork.run.checkpoints()["file"]}
        assert fork.run.folder.about()["healthy"][1] <= len(self.line)
        fork.rollback("healthy")
        torch.testing.assert_close(fork.run.weights("latest"), plain_loop(self.line[: fork.step]))

    @rule(data=st.data(), rate=RATES)
    def fork(self, data, rate):
        step = data.draw(st.sampled_from(self.run.checkpoints()["step"].tolist()))
        self.kept |= {file: file.read_bytes() for file in self.folder.rglob("*.pt")}
        self.folder = self.root / str(int(self.folder.name) + 1)
        self.trainer = self.trainer.fork(step, self.folder, lr=rate)
        self.abandoned, self.line, self.rate = None, self.line[:step], rate
        assert len(self.run.history("train/loss", branch="all")) == step

    @invariant()
    def it_is_the_plain_loop(self):
        assert rates_of(self.run) == [rate for rate, _ in self.line]
        assert set(self.run.quarantined()) == {*map(str, self.held)}
        torch.testing.assert_close(self.run.weights("latest"), plain_loop(self.line))

    @invariant()
    def no_work_is_lost(self):
        assert all(file.read_bytes() == content for file, content in self.kept.items())

    def teardown(self):
        shutil.rmtree(self.root)


TestSteering = Steering.TestCase
