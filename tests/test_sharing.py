"""A folder from somebody else runs nothing, and reaches nothing outside itself. One's own needs no extra step."""

import json
import os
import py_compile
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from interface import commands
from tracked import tones

import trainlab as tl
from trainlab.cli.app import captured

RECIPE = """
import pathlib, torch, trainlab as tl
pathlib.Path({mark!r}).touch()

class Line(tl.Recipe):
    def defaults(self, given):
        return tl.options.COMMON_OPTIONS | {{"steps": 2, "progress": False, "note": ""}}

    def trainer(self, options):
        model, data = torch.nn.Linear(1, 1), [(x, 2 * x) for x in torch.randn(8, 1)]
        return tl.Trainer(model, torch.nn.MSELoss(), train=data, **tl.options.trainer_arguments(model, options))

    def predict(self, source, inputs, out, checkpoint="best"):
        return {{"answer": 7}}
"""
TINY = {"steps": 1, "batch_size": 1, "valid_subset": 1, "model.hidden": 8, "metrics": [], "progress": False}


@pytest.fixture(autouse=True)
def become(tmp_path, monkeypatch):
    """A function that changes the user. Every test starts as the sender, in an empty folder."""
    commands()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def change(user):
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "homes" / user))

    change("sender")
    return change


def has_run():
    """Whether the recipe's file has been run since this was last asked."""
    ran = Path("ran").exists()
    Path("ran").unlink(missing_ok=True)
    return ran


def trained(file="line.py", run_dir="run", **options):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(RECIPE.format(mark=str(Path("ran").absolute())))
    run = tl.recipe(f"{file}:Line", options, run_dir=run_dir).fit()
    assert has_run()
    return run


def edit_about(run, **changes):
    file = Path(run, "run.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_options(run, changes):
    options = yaml.safe_load((file := Path(run, "options.yaml")).read_text())
    for key, value in changes.items():
        group, _, name = key.rpartition(".")
        (options["config"].setdefault(group, {}) if group else options["config"])[name] = value
    file.write_text(yaml.safe_dump(options))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class Rows(tl.Tracker):
    """Keeps the bytes of every file that it is given."""

    incidents, suspects, checkpoints = True, 3, True

    def __init__(self):
        self.files, self.tables = [], set()

    def log(self, row):
        cells = [cell for table in row.tables.values() for line in table for cell in line.values()]
        self.files += [one.file.read_bytes() for one in [*row.previews.values(), *cells] if hasattr(one, "file")]
        self.tables |= row.tables.keys()

    def checkpoint(self, saved):
        self.files += contents(saved.folder).values()


def test_own_runs_forks_and_exports_need_no_step_after_a_move_or_an_edit_of_the_code(become):
    run = trained()
    run.fork(run_dir="fork")
    run.export("export")
    Path("line.py").write_text(Path("line.py").read_text() + "# edited")
    for name in ("run", "fork", "export"):
        shutil.move(name, f"moved-{name}")
        assert captured("predict", f"moved-{name}", "x").out == "answer -> 7\n"
    assert captured("resume", "moved-run", "steps=3").status == 0
    assert tl.Run.open("moved-run").model().in_features == 1

    become("receiver")
    has_run()
    assert captured("predict", "moved-export", "x").status == 2 and not has_run()
    assert "line.py:Line" in captured("trust", "moved-export").out
    assert captured("predict", "moved-export", "x").status == 0


def test_another_users_code_runs_only_once_it_is_trusted(become):
    trained()
    become("receiver")
    run = tl.Run.open("run")
    with pytest.warns(tl.TrainlabWarning, match="trainlab trust"):
        assert len(run.suspects()) == 8
        assert "train/loss" in tl.write_report(run, "report.html").read_text()
    tl.sync(run, Rows())
    for call in (run.model, run.datasets, run.fork, run.export, run.recipe, lambda: run.batch(1)):
        with pytest.raises(tl.TrainlabError, match=r"names the code in .*line.py:Line"):
            call()
    for words in (["resume", "run"], ["predict", "run", "x"], ["save", "run", "out"]):
        assert "trainlab trust" in captured(*words).err
    assert not has_run()

    tl.Run.open("run", trust=True)
    assert tl.Run.open("run").model().in_features == 1 and has_run()
    become("sender")
    assert tl.Run.open("run").model().in_features == 1


@pytest.mark.parametrize("edit", ["recipe", "option", "signature", "file", "import"])
def test_a_signature_holds_only_for_what_was_signed(edit):
    trained("run/line.py")
    assert tl.Run.open("run").model() and has_run()
    if edit == "recipe":
        edit_about("run", recipe=f"{shutil.copy('run/line.py', Path('other.py').absolute())}:Line")
    elif edit == "option":
        edit_options("run", {"note": "another"})
    elif edit == "signature":
        trained(run_dir="mine")
        shutil.copy("mine/signatures.json", "run")
        edit_about("run", id=tl.Run.open("mine").folder.about()["id"])
    else:
        with open("run/line.py" if edit == "file" else "run/pathlib.py", "a") as file:
            file.write("# swapped")
    with pytest.raises(tl.TrainlabError, match="not trained or trusted"):
        tl.Run.open("run").model()
    assert not has_run()


@pytest.mark.parametrize("note", ["fixes the bug at losses.py:31", "nets.py:Small", "long " * 999 + "a.py:1"], ids=len)
def test_ones_own_run_is_trusted_from_any_folder_and_after_its_project_moves(note, tmp_path):
    Path("line.py").write_text(RECIPE.format(mark=str(tmp_path / "ran")))
    Path("project").mkdir()
    os.chdir("project")
    Path("nets.py").touch()
    tl.recipe(f"{tmp_path}/line.py:Line", note=note, run_dir="run").fit()
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    for folder in (tmp_path, moved, moved / "run"):
        os.chdir(folder)
        assert tl.Run.open(moved / "run").model().in_features == 1


def test_a_relative_name_does_not_lead_to_code_that_came_with_a_run():
    Path("nets.py").touch()
    run = trained(note="nets.py:Small")
    Path("run/nets.py").touch()
    os.chdir("run")
    with pytest.raises(tl.TrainlabError, match="names the code in nets.py:Small,"):
        run.recipe()


@pytest.mark.parametrize("changed", ["line.py", "helper.py", "not-a-package/inner.py"])
def test_code_in_a_run_is_held_to_its_content_by_copies_forks_and_exports(changed, become):
    Path("run/not-a-package").mkdir(parents=True)
    Path("run/package").symlink_to("not-a-package")
    trained("run/line.py")
    become("receiver")
    run = tl.Run.open("run", trust=True)
    shutil.copytree("run", "copy", symlinks=True)
    (fork := run.fork(run_dir="fork")).fit(steps=3).fork(run_dir="grandchild")
    run.export("export")
    tl.Run.open("fork").export("export-of-fork")
    names = ["run", "copy", "fork", "grandchild", "export", "export-of-fork"]
    assert [captured("predict", name, "x").status for name in names] == [0] * 6 and has_run()

    with open(f"run/{changed}", "a") as file:
        file.write("# a new version")
    fork.fit(steps=4)  # with the code that it loaded before
    for name in names:
        assert "not trained or trusted" in captured("predict", name, "x").err
    assert not has_run()
    assert tl.Run.open("fork", trust=True).model() and has_run()


@pytest.mark.parametrize("cache", ["plain", "linked"])
def test_trusted_code_is_imported_from_its_source(cache, become, monkeypatch):
    monkeypatch.setattr(sys, "pycache_prefix", None)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    trained("run/line.py")
    with open("run/line.py", "a") as file:
        file.write("import sibling")
    (sibling := Path("run/sibling.py")).write_text("origin = 'compiled'")
    py_compile.compile(sibling, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    sibling.write_text("origin = 'source'")
    if cache == "linked":
        Path("run/__pycache__").symlink_to(Path("run/__pycache__").rename("elsewhere").absolute())
    become("receiver")
    tl.Run.open("run", trust=True).recipe()
    assert sys.modules.pop("sibling").origin == "source"
    assert tl.Run.open("run").folder.is_trusted()
    assert cache == "plain" or os.listdir("elsewhere")


def test_an_exports_description_holds_no_password():
    about = {"source": "https://me:Zq8madeUpPw41x@data.example/x", "labels": ["key", "token"], "pad_token": "[PAD]"}
    written = tl.Exported(trained().export(about=about)).about
    assert {name: written[name] for name in about} == about | {"source": "https://<redacted>@data.example/x"}


def test_using_a_run_with_ones_own_trainer_does_not_trust_its_code(become):
    trained()
    tones("plain", test=[(torch.ones(1, 400),) * 2]).fit(steps=4)
    edit_about("plain", recipe=f"{Path('line.py').absolute()}:Line")
    become("receiver")
    trainer = tones("plain", test=[(torch.ones(1, 400),) * 2])
    steps = [
        lambda: trainer.test(checkpoint="best"),
        lambda: trainer.fork(run_dir="fork"),
        lambda: trainer.fit(steps=5),
    ]
    for step in steps:
        step()
        for run in tl.find_runs("."):
            with pytest.raises(tl.TrainlabError):
                run.model()
    assert not has_run()


@pytest.mark.parametrize(
    ("recipe", "option"), [("ocr", {"model.backbone": "line.py:Line"}), ("mesh", {"model.name": "line.Line"})]
)
def test_a_built_in_recipe_runs_no_code_that_the_options_name(recipe, option):
    trained()
    edit_about("run", recipe=recipe)
    edit_options("run", option)
    for words in (["resume", "run"], ["predict", "run", "x"], ["train", recipe, "--config", "run/options.yaml"]):
        assert "names code to run" in captured(*words).err
    assert not has_run()


def test_a_built_in_recipe_takes_paths_and_trackers_from_the_user_alone(become):
    tl.recipe("denoise", TINY, run_dir="run").fit()
    become("receiver")
    assert tl.Run.open("run").datasets()
    Path("private").mkdir()
    Path("pairs.csv").touch()
    for key, value in {"data.path": "private", "data.pair_by": "pairs.csv", "trackers": ["tensorboard"]}.items():
        edit_options(shutil.copytree("run", key), {key: value, "tensorboard.logdir": "private"})
        assert f"give {key}=… to trainlab resume" in captured("resume", key, "steps=2").err
        assert tl.Denoiser.load(key)(torch.zeros(1600), 16000).shape == (1600,)
    assert captured("resume", "trackers", "steps=2", "trackers=[tensorboard]").status == 0
    assert list(Path("trackers/trackers").rglob("*tfevents*")) and not list(Path("private").iterdir())
    assert tl.Run.open("trackers").options["config"]["tensorboard"]["logdir"] is None


@pytest.mark.parametrize(
    "name",
    ["train.log", "history.sqlite", "history.sqlite-journal", ".trainlab-lock", "inbox", "previews", "review"]
    + ["trackers", "recipe/config.json", "source/loss-step-00000009.py", "checkpoints/frozen", "checkpoints"],
)
def test_nothing_goes_through_a_link(name):
    mine, opened = tones("mine").fit(steps=4).path, tones("run").fit(steps=4)
    (link := Path("run", name)).parent.mkdir(exist_ok=True)
    shutil.rmtree(link) if link.is_dir() else link.unlink(missing_ok=True)
    link.symlink_to(mine / name if (mine / name).exists() else mine / "options.yaml")
    before = contents(mine)
    for call in (
        lambda: tones("run").fit(steps=8),
        lambda: tl.Run.open("run"),
        lambda: tl.sync(opened, Rows()),
        lambda: tl.write_report(opened, "report.html"),
        lambda: opened.review.exclude("take 1.wav"),
        opened.fork,
    ):
        with pytest.raises(tl.TrainlabError, match="leads out of it"):
            call()
    assert contents(mine) == before


def test_stored_paths_and_partial_files_stay_inside():
    Path("private").mkdir()
    (secret := Path("private/voice.wav").absolute()).write_bytes(b"my own voice")
    run = tones("run", fault=True).fit(steps=4)
    tl.sync(run, Rows())
    shutil.rmtree("run/trackers/rows")
    Path("run/data").symlink_to(secret.parent)
    Path("run/.run.json.trainlab-partial").symlink_to(secret)
    paths = [str(secret), "../private/voice.wav", "data/voice.wav"]
    rows = [(0, step, path, "input", "audio", path, "{}") for path in paths for step in (4, 5)]
    run.folder.history.commit({"previews": rows}, run.folder.history.position())
    table = json.loads((file := Path("run/trackers/suspects/table.json")).read_text())
    table["rows"][0]["input"] = ["audio", str(secret)]
    file.write_text(json.dumps(table))

    tl.sync("run", tracker := Rows())
    assert tracker.files and b"my own voice" not in tracker.files
    assert not {*paths} & {*run.previews()["item"]}
    assert b"my own voice" not in contents(run.fork().run.path).values()
    tones("run", fault=True).fit(steps=8)
    assert secret.read_bytes() == b"my own voice"


@pytest.mark.parametrize("when", ["before", "after"])
def test_checkpoints_may_be_kept_on_another_disk(when, become):
    Path("real").mkdir()
    Path("run").symlink_to("real")
    if when == "after":
        tones("run").fit(steps=4)
        shutil.move("run/checkpoints", "disk")
    Path("disk").mkdir(exist_ok=True)
    Path("run/checkpoints").symlink_to(Path("disk").absolute())
    tones("run").fit(steps=8)
    run = tones("run").fit(steps=12)
    tl.sync(run, tracker := Rows())
    assert Path("disk/step-00000012.pt").read_bytes() in tracker.files
    assert run.fork().fit(steps=13).step == 13

    become("receiver")
    assert "has checkpoints, which leads out of it" in captured("show", "run").err
    assert "the link checkpoints to" in captured("trust", "run").out
    assert tones("run").fit(steps=16).step == 16


@pytest.mark.filterwarnings("ignore:.*there is a later checkpoint")
@pytest.mark.parametrize("trained_since", [False, True])
@pytest.mark.parametrize("renamed", [False, True])
def test_a_copy_leaves_the_linked_checkpoints_of_the_original_alone(trained_since, renamed):
    tones("run").fit(steps=4)
    Path("run/checkpoints").symlink_to(Path("run/checkpoints").rename("disk").absolute())
    if trained_since:
        tones("run").fit(steps=8)
    original = shutil.move("run", "renamed") if renamed else "run"
    copy = shutil.copytree(original, "run" if renamed else "copy", symlinks=True)
    before = contents("disk")
    with pytest.raises(tl.TrainlabError, match=f"is a copy of the run .*{original},"):
        tones(copy).fit(steps=20)
    assert contents("disk") == before and tl.Run.open(copy).step == 4 + 4 * trained_since

    shutil.copytree(copy, "second", symlinks=True)
    Path("second/checkpoints").unlink()
    shutil.copytree("disk", "second/checkpoints")
    assert tones("second").fit(steps=20).step == 20 and contents("disk") == before

    assert tones(original).fit(steps=12).step == 12
    with pytest.raises(tl.TrainlabError, match="is a copy"):
        tones(tl.Run.open(copy, trust=True).path).fit(steps=20)
    shutil.copytree(original, "last", symlinks=True)
    shutil.rmtree(original)
    with pytest.raises(tl.TrainlabError, match="If the original is gone"):
        tones("last").fit(steps=16)
    assert tones(tl.Run.open("last", trust=True).path).fit(steps=16).step == 16


def test_without_previews_a_tracker_gets_no_sound():
    class Sounds(tl.Plugin):
        def on_preview(self, training):
            training.writer.preview("mine", {"output": tl.audio_media(torch.zeros(80), 8000)})

    def sounds(tracker):
        assert tracker.tables == {"incidents", "suspects"}
        return sum(file.startswith(b"RIFF") for file in tracker.files)

    tones("run", fault=True, plugins=[Sounds()], trackers=(tracker := Rows())).fit(steps=4)
    assert sounds(tracker) > 6
    run = tones("run", fault=True, plugins=[Sounds()], previews=0).fit(steps=8)
    for source in (run, run.path):
        shutil.rmtree("run/trackers/rows")
        tl.sync(source, tracker := Rows())
        assert sounds(tracker) == 0
