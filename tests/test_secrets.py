"""No secret reaches a run folder, and no resume, rollback, fork or replay takes one from a live object."""

import os
import sqlite3
import warnings
import zlib
from collections import deque, namedtuple
from contextlib import closing

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import trainlab as tl
from trainlab.store.state import from_checkpoint, to_checkpoint
from trainlab.store.withholding import Awaited, with_live_secrets, withheld

OLD, NEW = ("hf_" + letters * 8 for letters in ("Old1", "New2"))
Login = namedtuple("Login", "user password")


def files_with(secret, folder):
    """The files that hold `secret`, in clear or in the history's packed lists of names."""
    found = [path.name for path in folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    with closing(sqlite3.connect(folder / "history.sqlite")) as history:
        lists = history.execute("SELECT names FROM sample_lists").fetchall()
    return found + ["a list of names" for (names,) in lists if secret.encode() in zlib.decompress(names)]


class Notifier(tl.Plugin):
    """Its attributes are saved for it. Training depends on the count that lies beside the token."""

    def __init__(self, token):
        self.token = token
        self.client = {"headers": {"Authorization": f"Bearer {token}"}, "sent": 0, "keys": {token.encode()}}
        self.calls = {token: 0}

    def on_step(self, training, step):
        self.client["sent"] += 1
        self.calls[self.token] += 1
        training.model.bias.data += 1e-3 * (self.client["sent"] + self.calls[self.token])


class Uploader(tl.Plugin):
    def __init__(self, token):
        self.password, self.count = token[3:11], 0

    def on_step(self, training, step):
        self.count += 1
        training.model.bias.data *= 1 - 1e-3 * self.count

    def state_dict(self):
        return {"password": self.password, "count": self.count}

    def load_state_dict(self, state):
        self.password, self.count = state["password"], state["count"]


class Model(nn.Linear):
    def __init__(self, token):
        super().__init__(4, 1)
        self.hub, self.login = {"token": token, "calls": 0}, token

    def forward(self, inputs):
        self.hub["calls"] += self.training
        return super().forward(inputs) * (1 + self.hub["calls"] / 100)

    def get_extra_state(self):
        return {"from": self.login}

    def set_extra_state(self, state):
        self.login = state["from"]


class Remote(torch.utils.data.Dataset):
    def __init__(self, token):
        self.urls = [f"https://store.example/{number}.wav?sig={token[3:]}{number}" for number in range(8)]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        number = float(self.urls[index][-1])
        return torch.full((4,), number / 8), torch.tensor([number])


class Turns(tl.Plugin):
    def __init__(self, data):
        self._data = data
        self.page, self.led = f"{data.urls[0]}&page=", {}

    def on_epoch(self, training):
        self.page += "1"
        self.led[self._data.urls[0]] = training.epoch
        self._data.urls = self._data.urls[3:] + self._data.urls[:3]


class Job:
    def __init__(self, run_dir, token):
        torch.manual_seed(0)
        model, data = Model(token), Remote(token)
        optimizer = torch.optim.Adam([{"params": model.parameters(), "api_key": token}], 0.02)
        self.plugins = [Notifier(token), Uploader(token), Turns(data)]
        options = {"batch_size": 4, "keep_last": "all", "checkpoint_every": "1 epoch", "progress": False}
        options |= {"train": data, "plugins": self.plugins, "config": {"note": f"with {token}"}}
        self.trainer = tl.Trainer(model, nn.MSELoss(), optimizer, run_dir=run_dir, **options)
        self.model, self.data, self.optimizer = model, data, optimizer

    def all_it_holds(self):
        notifier, uploader, turns = self.plugins
        of_model = [self.model.weight.tolist(), self.model.bias.tolist(), self.model.hub, self.model.login]
        of_plugins = [notifier.token, notifier.client, notifier.calls, uploader.state_dict(), turns.page, turns.led]
        return [*of_model, *of_plugins, self.data.urls, self.optimizer.param_groups[0]["api_key"]]


@pytest.fixture
def whole(tmp_path):
    (job := Job(tmp_path / "whole", NEW)).trainer.fit(4)
    return job


def test_a_resume_keeps_a_new_token_and_restores_all_else(whole, tmp_path):
    Job(tmp_path / "parts", OLD).trainer.fit(2)
    run = (parts := Job(tmp_path / "parts", NEW)).trainer.fit(4)
    assert parts.all_it_holds() == whole.all_it_holds()
    assert "option" not in set(run.events()["kind"])
    assert files_with("Old1Old1", run.path) + files_with("New2New2", run.path) == []


@pytest.mark.parametrize("step", [0, 4])
def test_a_rollback_keeps_the_token(whole, tmp_path, step):
    (again := Job(tmp_path / "again", NEW)).trainer.fit(3)
    again.trainer.rollback(step)
    run = again.trainer.fit(4)
    assert again.all_it_holds() == whole.all_it_holds()
    assert "option" not in set(run.events()["kind"])


def test_a_token_that_is_assigned_between_two_calls_stays(tmp_path):
    (job := Job(tmp_path / "run", OLD)).trainer.fit(2)
    job.plugins[0].client["headers"]["Authorization"] = job.model.hub["token"] = NEW
    run = job.trainer.fit(3)
    job.trainer.rollback(0)
    assert job.plugins[0].client["headers"] == {"Authorization": NEW} and job.model.hub == {"token": NEW, "calls": 0}
    assert "option" not in set(run.events()["kind"])


def test_a_fork_of_a_run_that_holds_its_token_in_clear_does_not(whole, tmp_path, monkeypatch):
    with monkeypatch.context() as as_released:
        as_released.setattr("trainlab.store.writer.withheld", dict)
        run = Job(tmp_path / "old", OLD).trainer.fit(2)
    assert files_with(OLD, run.path)
    (child := Job(tmp_path / "old", NEW).trainer.fork(4)).fit(4)
    assert (child.model.weight.tolist(), child.model.login) == (whole.model.weight.tolist(), NEW)
    assert files_with("Old1Old1", child.run.path) == []


def test_weights_that_are_loaded_from_a_run_bring_no_mark(whole):
    assert whole.trainer.run.load_weights(Model(OLD)).login == OLD


class Talks(tl.Plugin):
    def on_validation(self, training, scores):
        training.record_event("upload", OLD, headers={"X-Api-Key": "Old1Old1"})
        training.record({f"upload/{OLD}": 1.0})
        training.remark(OLD, [("train", OLD, 1.0, OLD)])
        training.note(OLD)

    def on_preview(self, training):
        media = {"output": tl.text_media(OLD, OLD), "picture": tl.image_media(torch.eye(2), caption=OLD)}
        training.writer.preview(f"https://store.example/a?token={OLD}", media)

    def on_epoch(self, training):
        if training.epoch == 2:
            training.halt(f"{OLD} was refused")


def test_names_events_previews_incidents_and_reviews_are_scrubbed(tmp_path):
    def item(number):
        inputs = torch.full((4,), float("nan") if number == 5 else 0.1)
        return {"input": inputs, "target": torch.ones(1), "name": f"https://me:{OLD[3:]}@store.example/{number}.wav"}

    def step(model, batch):
        return tl.Result((model(batch["input"]) - batch["target"]).square().mean(1))

    model, data = Model(OLD), [item(number) for number in range(24)]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    options = {
        "train": data,
        "valid": data[6:],
        "allow_overlap": True,
        "batch_size": 4,
        "plugins": [Talks()],
        "progress": False,
    }
    run = tl.Trainer(model, None, optimizer, train_step=step, run_dir=tmp_path / "run", **options).fit(3)
    assert run.incident(1).replay().loss != 0 and (model.hub["token"], model.login) == (OLD, OLD)
    run.review.exclude(data[5]["name"])
    run.review.export()
    assert len(run.previews()) and files_with("Old1Old1", run.path) == []


class Unreachable(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 7:
            raise ValueError(f"404 for https://me:{OLD[3:]}@store.example/7.wav")
        return torch.ones(4), torch.ones(1)


def test_the_password_in_a_load_error_reaches_no_report(tmp_path):
    model = nn.Linear(4, 1)
    options = {"train": Unreachable(), "valid": Unreachable(), "run_dir": tmp_path / "run", "progress": False}
    run = tl.Trainer(model, nn.MSELoss(), torch.optim.SGD(model.parameters(), 0.1), **options).fit(3)
    report = tl.write_report(run, run.path / "report.html")
    assert "store.example/7.wav" in report.read_text() and files_with("Old1Old1", run.path) == []


FORMS = ["{}", "alice:{}@proxy:8080", "alice:{}@tcp(db:3306)/runs", "postgresql://alice:{}@db:5432/runs", "Bearer {}"]
FORMS += ["redis://:{}@db:6379/0", "Server=x;Password={};", "host=db password={} dbname=x", "https://h/a?token={}&x=1"]
FORMS += ["curl -u alice:{} https://h", "Cookie: sid={}", "--api-key {}", '{{"password": "{}"}}', "auth = (me, '{}')"]
NAMES = st.sampled_from(["address", "password", "token", "key", "login", "user", "train_pass", "auth", "-u"])
PIECES = st.sampled_from([*":@/=&?;'\" \n", "<redacted>", "://", "db:5432", "password"]) | st.text(max_size=4)
FILLED = st.builds(str.format, st.sampled_from(FORMS), st.sampled_from([OLD, NEW, "Zq8madeUp41x", "p@ss:w/rd"]))
TEXTS = st.lists(FILLED | PIECES, min_size=1, max_size=4).map("".join)
STATES = st.recursive(
    TEXTS | TEXTS.map(str.encode) | st.integers() | st.none() | st.sets(TEXTS, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(deque)
        | st.tuples(inner, inner)
        | st.builds(Login, inner, inner)
        | st.dictionaries(NAMES | TEXTS, inner, max_size=3)
    ),
    max_leaves=6,
)


@pytest.mark.filterwarnings("ignore:Generating overly large repr")
@settings(max_examples=300, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(NAMES, STATES, max_size=3))
def test_withholding_and_restoring_with_the_live_value_changes_nothing(live):
    stored = withheld({"plugins": {"Own": to_checkpoint(live)}})
    saved = stored["plugins"]["Own"]
    assert withheld(stored) == stored  # as when a fork copies it
    assert from_checkpoint(with_live_secrets(saved, live)) == live
    assert "<redacted:" not in repr(with_live_secrets(saved, {}))
    (awaited := Awaited()).add("Own", saved, lambda: live)
    with warnings.catch_warnings(action="error"):
        awaited.name_lost(resumed=True)


def fit(folder, epochs, *plugins, model=None, **options):
    model = model or nn.Linear(1, 1)
    options |= {"train": [(torch.ones(1), torch.ones(1))] * 4, "plugins": plugins, "progress": False}
    return tl.Trainer(model, nn.MSELoss(), torch.optim.SGD(model.parameters(), 0.1), run_dir=folder, **options).fit(
        epochs
    )


class Sets(tl.Plugin):
    """Starts with some attributes, and gives them other values in the first epoch."""

    def __init__(self, first, later):
        vars(self).update(first, _later=later)

    def on_epoch(self, training):
        if training.epoch == 1:
            vars(self).update(self._later)


class LogsIn(Sets):
    def on_start(self, training):
        vars(self).update(self._later)


@pytest.mark.filterwarnings("error::trainlab.TrainlabWarning")
def test_logins_are_not_stored_and_stay_whole(tmp_path):
    def logins(password):
        proxy = {"address": f"alice:{password}@proxy:8080"}
        return {"ftp": Login("alice", password), "login": ("alice", password), "proxies": proxy}

    fit(tmp_path, 1, Sets(logins("Zq8madeUp41x"), {}))
    fit(tmp_path, 2, plugin := Sets(new := logins("Other9madeUp"), {}))
    assert {name: getattr(plugin, name) for name in new} == logins("Other9madeUp") and type(plugin.ftp) is Login
    assert files_with("madeUp", tmp_path) == []


@pytest.mark.filterwarnings("error::trainlab.TrainlabWarning")
def test_ordinary_text_comes_back(tmp_path):
    later = {"train_pass": "stage2", "best": "clips/Ring bearer speech_01.wav", "hard": ["spk1:utt2@session:3"]}
    fit(tmp_path, 1, Sets(dict.fromkeys(later), later))
    fit(tmp_path, 2, plugin := Sets(dict.fromkeys(later), {}))
    assert {name: getattr(plugin, name) for name in later} == later


@pytest.mark.parametrize(
    ("first", "later"),
    [(None, "postgresql://alice:Zq8madeUp41x@db:5432/runs"), (None, Login("alice", "Zq8madeUp41x")), (OLD, NEW)],
)
def test_what_cannot_come_back_is_named_unless_on_start_sets_it(tmp_path, first, later):
    fit(tmp_path / "lost", 1, Sets({"db": first}, {"db": later}))
    with pytest.warns(tl.TrainlabWarning, match="^Sets.db could not be restored"):
        fit(tmp_path / "lost", 2, plugin := Sets({"db": first}, {}))
    assert plugin.db == first
    with warnings.catch_warnings(action="error", category=tl.TrainlabWarning):
        for epochs in (1, 2):
            fit(tmp_path / "again", epochs, plugin := LogsIn({"db": first}, {"db": later}))
    assert plugin.db == later


def test_a_changed_chat_marker_gives_no_old_result(tmp_path):
    fit(tmp_path, 1, config={"user_token": "<|start_header_id|>user<|end_header_id|>"})
    with pytest.raises(tl.TrainlabError, match="user_token"):
        fit(tmp_path, 1, config={"user_token": "USER:"})


def test_the_saved_source_holds_no_password(tmp_path):
    class Downloads(nn.Linear):
        def fetch(self):
            user, password = "alice", "Aa1madeUp"
            password = os.getenv("LAB") or password or "Bb2madeUp"
            return {"auth": (user, "Cc3madeUp")}

    fit(tmp_path, 1, model=Downloads(1, 1))
    assert '{"auth": (user, "<redacted>")}' in next(tmp_path.glob("source/model-*.py")).read_text()
    assert files_with("madeUp", tmp_path) == []
