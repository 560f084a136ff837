"""A sweep gives the runs that single calls would, survives kills and failures, and repeats nothing."""

import linecache
import os
import signal
import threading

import optuna
import pytest
import torch
from jobs import At, die, finish, start, until
from torch import nn
from torch.utils.data import Subset, TensorDataset

import trainlab as tl

INPUTS = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(INPUTS, INPUTS.sum(1, keepdim=True))


class DiesLater(tl.Plugin):
    def on_step(self, training, step):
        if left := int(os.environ.get("STEPS_TO_LIVE", 0)):
            os.environ["STEPS_TO_LIVE"] = str(left - 1)
            if left == 1:
                die()


def experiment(lr=0.05, fold=0, activation=nn.Identity, fault=""):
    if fault == "raises":
        raise KeyError("a planted fault")
    model = nn.Sequential(nn.Linear(4, 1), activation())
    train, valid = (Subset(DATA, [at for at in range(48) if (at % 3 == fold) == held]) for held in (False, True))
    plugins = [At(2, die)] if fault == "dies" else [DiesLater()]
    optimizer = torch.optim.SGD(model.parameters(), lr)
    return tl.Trainer(model, nn.MSELoss(), optimizer, train=train, valid=valid, batch_size=8, plugins=plugins)


def swept(run_dir, space, **options):
    return tl.sweep(experiment, space, run_dir=run_dir, **{"epochs": 3, "threads": 1} | options).wait()


def assert_same_runs(first, second):
    assert first.trials().equals(second.trials())
    for name, run in first.runs.items():
        torch.testing.assert_close(run.weights("latest"), second.runs[name].weights("latest"), atol=0, rtol=0)


def test_processes_give_the_same_runs(tmp_path):
    space = {"seed": [0, 1], "activation": [nn.Identity, nn.PReLU]}
    here = swept(tmp_path / "here", space)
    assert_same_runs(here, swept(tmp_path / "apart", space, parallel=2))
    assert here.trials()["score"].nunique() == 4 and here.summary()["finished"].tolist() == [2, 2]
    alone = tl.recipe(f"{__file__}:experiment", seed=1, epochs=3, threads=1, run_dir=tmp_path / "alone").fit()
    assert alone.history().equals(here.runs["seed=1,activation=Identity"].history())


CELL = """
class Net(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) / 2

def in_a_cell():
    return tl.Trainer(model := Net(4, 1), nn.MSELoss(), torch.optim.SGD(model.parameters()), train=DATA)
"""


def test_a_notebooks_model_goes_to_a_process_with_its_source(tmp_path, monkeypatch):
    monkeypatch.setitem(linecache.cache, "cell.py", (len(CELL), None, CELL.splitlines(True), "cell.py"))
    exec(compile(CELL, "cell.py", "exec"), scope := globals() | {"__name__": "__main__"})
    runs = tl.sweep(scope["in_a_cell"], {"seed": [0]}, run_dir=tmp_path, steps=1, parallel=2).wait().runs
    assert "forward(inputs) / 2" in next(runs["seed=0"].path.glob("source/model-*")).read_text()


def test_a_failure_is_a_row(tmp_path):
    table = swept(tmp_path, {"fault": ["raises", "dies", "none"]}, parallel=2).trials()
    assert table["status"].tolist() == ["failed", "failed", "finished"]
    assert "KeyError: 'a planted fault'" in table["reason"].iloc[0] and "signal 9" in table["reason"].iloc[1]
    assert "in experiment" in (tmp_path / "logs/fault=raises.log").read_text()


def sweep_until_killed(run_dir, space, options):
    os.environ["STEPS_TO_LIVE"] = "30"
    swept(run_dir, space, **options)


@pytest.mark.parametrize(
    ("space", "options"),
    [({"lr": [0.01, 0.1], "fold": [0, 1]}, {}), ({"lr": "log:1e-3..0.3", "seed": [0, 1]}, {"trials": 3})],
)
def test_a_killed_sweep_carries_on(tmp_path, space, options):
    assert finish(start(sweep_until_killed, tmp_path / "killed", space, options)) == -signal.SIGKILL
    statuses = tl.compare(tmp_path / "killed").trials["status"]
    assert statuses.tolist() == ["finished", "finished", "killed", "waiting"]
    log = (file := tmp_path / "killed" / statuses.index[0] / "train.log").read_text()
    assert_same_runs(swept(tmp_path / "killed", space, **options), swept(tmp_path / "whole", space, **options))
    assert file.read_text() == log


def sweep_for_ever(run_dir):
    swept(run_dir, {"seed": [0, 1, 2]}, parallel=2, epochs=10**7)


def test_a_killed_sweep_leaves_nothing_training(tmp_path):
    process = start(sweep_for_ever, tmp_path)
    until(lambda: len(runs := tl.find_runs(tmp_path)) == 2 and all(run.step for run in runs))
    with pytest.raises(tl.TrainlabError, match="Another process is running"):
        swept(tmp_path, {"seed": [0]})
    os.kill(process.pid, signal.SIGKILL)
    finish(process)
    until(lambda: [run.status for run in tl.find_runs(tmp_path)] == ["stopped"] * 2)


def test_stop_all_stops_the_sweep(tmp_path):
    sweep = tl.sweep(experiment, {"seed": [0, 1]}, run_dir=tmp_path, epochs=10**7)
    until(tl.live_runs)
    assert [run.path.name for run in tl.stop_all()] == ["seed=0"]
    assert not sweep.live and sweep.trials()["status"].tolist() == ["stopped", "waiting"]


def test_a_longer_goal_carries_on_and_other_options_are_not_passed_off_as_trained(tmp_path):
    swept(tmp_path, {"seed": [0, 1]})
    assert swept(tmp_path, {"seed": [0, 1]}, epochs=5).trials()["step"].tolist() == [20, 20]
    for options, cause in [
        ({"lr": 0.01}, "optimizer.lr"),
        ({"lr": 0.01, "epochs": 9}, "lr"),
        ({"epochs": 3}, "longer"),
    ]:
        with pytest.raises(tl.TrainlabError, match=cause):
            swept(tmp_path, {"seed": [0, 1, 2]}, **{"epochs": 5} | options)
    with pytest.raises(tl.TrainlabError, match="another goal"):
        swept(tmp_path, {"seed": [2]}, epochs=9)
    assert swept(tmp_path, {"seed": [0, 1]}, epochs=5).summary()["finished"].tolist() == [2]


@pytest.mark.parametrize(("edit", "cause"), [("rate", "optimizer.lr"), ("gain", "other weights"), ("label", "dataset")])
def test_seeds_of_different_experiments_are_not_averaged(tmp_path, edit, cause):
    settings, targets = {"rate": 0.05, "gain": 1.0, "note": "first"}, DATA.tensors[1].clone()

    def configured():
        nn.init.xavier_normal_((model := nn.Linear(4, 1)).weight, settings["gain"])
        optimizer, data = torch.optim.SGD(model.parameters(), settings["rate"]), list(zip(INPUTS, targets, strict=True))
        print(settings["note"])
        return tl.Trainer(model, nn.MSELoss(), optimizer, train=data[:32], valid=data[32:])

    tl.sweep(configured, {"seed": [0]}, run_dir=tmp_path, epochs=1).wait()
    settings["note"] = "second"
    tl.sweep(configured, {"seed": [0, 1]}, run_dir=tmp_path, epochs=1).wait()
    if edit == "label":
        targets[7] += 1
    else:
        settings[edit] *= 2
    with pytest.raises(tl.TrainlabError, match=cause):
        tl.sweep(configured, {"seed": [2, 3]}, run_dir=tmp_path, epochs=1)
    assert len(tl.find_runs(tmp_path)) == 2


def test_a_shared_model_is_refused(tmp_path):
    model = nn.Linear(4, 1)

    def shares(lr):
        return tl.Trainer(model, nn.MSELoss(), torch.optim.SGD(model.parameters(), lr), train=DATA)

    table = tl.sweep(shares, {"lr": [0.1, 0.01]}, run_dir=tmp_path, epochs=1).wait().trials()
    assert table["status"].tolist() == ["finished", "failed"] and "inside the function" in table["reason"].iloc[1]


def test_what_cannot_go_to_a_process_is_refused(tmp_path):
    lock = threading.Lock()
    with pytest.raises(tl.TrainlabError, match="cannot be sent to another process"):
        tl.sweep(lambda: lock, {"seed": [0, 1]}, run_dir=tmp_path / "sweep", parallel=2)
    assert not (tmp_path / "sweep").exists()


@pytest.mark.parametrize("pruner", [True, optuna.pruners.SuccessiveHalvingPruner(1, 2)])
def test_poor_trials_end_early(tmp_path, pruner):
    rates = [0.02, 0.03, 0.04, 0.05, 0.06, 1e-4, 0.1]
    table = swept(tmp_path, {"lr": rates}, epochs=4, prune=pruner).trials()
    assert table[["status", "step"]].values.tolist()[-3:] == [["finished", 16], ["pruned", 4], ["finished", 16]]
    assert swept(tmp_path, {"lr": rates}, epochs=4, prune=pruner).trials().equals(table)


def test_a_sampler_of_the_users_goes_on_to_new_points(tmp_path):
    space = {"lr": optuna.distributions.FloatDistribution(1e-3, 0.1), "activation": [nn.Identity, nn.PReLU]}
    for trials in (2, 4):
        table = swept(tmp_path, space, trials=trials, sampler=optuna.samplers.RandomSampler(0), epochs=1).trials()
    assert table["lr"].nunique() == 4 and set(table["status"]) == {"finished"}
