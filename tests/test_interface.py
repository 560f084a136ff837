"""A program written against a release keeps working: its names, arguments, flags and options are all still there."""

import dataclasses
import json
from pathlib import Path

import interface
import pytest
from jobs import trainer_for

import trainlab as tl


@pytest.fixture(
    params=sorted((Path(__file__).parent / "released").glob("interface-*.json")), ids=lambda path: path.stem
)
def released(request):
    return json.loads(request.param.read_text())


def breaks(before, now):
    """The ways in which a call that fitted the parameters `before` may not fit those of `now`."""
    known = {name: (kind, default) for name, kind, default in now}
    positional = [[name for name, kind, _ in each if kind.startswith("POSITIONAL")] for each in (before, now)]
    found = [] if positional[1][: len(positional[0])] == positional[0] else ["the order has changed"]
    for name, kind, default in before:
        if kind.startswith("VAR_"):
            if kind not in {own for own, _ in known.values()}:
                found.append(f"*{name} has gone")
        elif name not in known:
            found.append(f"{name} has gone")
        elif default not in (None, known[name][1]):
            found.append(f"the default of {name} has changed")
    old = {name for name, _, _ in before}
    new = [name for name, kind, default in now if default is None and name not in old and not kind.startswith("VAR_")]
    return found + [f"{name} is new and required" for name in new]


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, []),
        (lambda a: 0, ["the order has changed", "b has gone"]),
        (lambda a, *, b=1: 0, ["the order has changed"]),
        (lambda a, b=2: 0, ["the default of b has changed"]),
        (lambda a, b=1, *, c: 0, ["c is new and required"]),
    ],
)
def test_breaks_are_told_from_additions(now, expected):
    assert breaks(interface.parameters(lambda a, b=1: 0), interface.parameters(now)) == expected


def test_names_methods_and_arguments(released):
    problems = []
    for path, before in released["names"].items():
        try:
            now = interface.find(path)
        except (ImportError, AttributeError):
            owner, _, name = path.rpartition(".")
            is_field = ":" in owner and dataclasses.is_dataclass(kind := interface.find(owner))
            if not (is_field and name in interface.members(kind)):
                problems.append(f"{path} has gone")
            continue
        if path == "trainlab:Trainer":  # with no seed of the user's anywhere, None still means 0
            before = [[name, kind, "None" if name == "seed" else default] for name, kind, default in before]
        if path == "trainlab:Trainer.start":  # Its cells used to change a run's random numbers by default.
            before = [[name, kind, "True" if name == "exclusive" else default] for name, kind, default in before]
        if before is not None:
            problems += [f"{path}: {problem}" for problem in breaks(before, interface.parameters(now))]
    assert not problems


def test_only_what_the_docs_show_is_pinned(released):
    assert [path for path in released["names"] if not interface.is_shown(path)] == []


def test_commands_and_flags(released):
    now = interface.commands()
    for name, before in released["commands"].items():
        count = len(before["arguments"])
        assert now[name]["arguments"][:count] == before["arguments"], name
        assert {flag: now[name]["flags"].get(flag) for flag in before["flags"]} == before["flags"], name
        new = [
            *now[name]["arguments"][count:],
            *(one for flag, one in now[name]["flags"].items() if flag not in before["flags"]),
        ]
        assert not any(required for _, required in new), name


def test_recipe_options(released):
    """A recipe may get better defaults, since a run records its own. Its keys and its presets stay."""
    for name, before in released["recipes"].items():
        assert before.keys() <= interface.recipe_options(*name.split()).keys(), name


def test_what_hooks_receive_and_trainers_hold(tmp_path):
    seen = {}

    class Looks(tl.Plugin):
        def on_step(self, training, step):
            seen["step"] = (step.number, step.size, len(step.names), step.loss == step.values["train/loss"])
            seen["batch"] = [tuple(part.shape) for part in step.batches[0].data]

        def on_validation(self, training, scores):
            seen["validation"] = (scores.steers, training.scores["valid/loss"] == scores["valid/loss"])
            seen["state"] = (training.model, list(training.optimizers.values()), training.step, training.epoch)
            seen["folder"] = (training.writer.folder.path, training.device.type)
            training.say("a word")
            training.save()
            training.stop("seen enough")

    trainer = trainer_for(tmp_path, plugins=[Looks()], device="cpu")
    run = trainer.fit(epochs=3)
    assert seen == {
        "step": (12, 2, 2, True),
        "batch": [(2, 6), (2, 2)],
        "validation": (True, True),
        "state": (trainer.model, [trainer.config.optimizer], 12, 1),
        "folder": (tmp_path, "cpu"),
    }
    assert (trainer.run, run.trainer, run.path, run.summary()["reason"]) == (run, trainer, tmp_path, "seen enough")
    assert "a word" in (tmp_path / "train.log").read_text()
