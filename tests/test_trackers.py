"""The real clients of W&B, TensorBoard and Comet, offline and against loopback stand-ins."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import filelock
import jobs
import numpy as np
import psutil
import pytest
import soundfile
from standins import KEY, CometServer, WandBServer
from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator
from tracked import Tones, comet_archives, points, tones, wandb_points, wandb_records, wandb_row

import trainlab as tl
import trainlab.cli.sync
from trainlab.cli.app import captured

pytestmark = pytest.mark.filterwarnings("error:The tracker")
WAIT = 120  # for a busy machine


@contextmanager
def serving(server, home):
    """The server, in an environment without the user's own keys and settings."""
    with server, pytest.MonkeyPatch.context() as patch:
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "COMET_"))}
        before = dict(os.environ)
        os.environ.clear()
        os.environ.update(kept | server.environment(home))
        patch.chdir(home)
        try:
            yield server
        finally:
            if "wandb" in sys.modules:
                sys.modules["wandb"].teardown()
            os.environ.clear()
            os.environ.update(before)
    assert (server.strays, server.faults) == ([], [])


@pytest.fixture
def server(tmp_path):
    with serving(WandBServer(), tmp_path) as server:
        os.environ.update(WANDB_API_KEY=KEY, WANDB_BASE_URL=server.url)
        yield server


@contextmanager
def one_warning():
    """Gives a list that ends up holding the text of the only warning."""
    texts = []
    with warnings.catch_warnings(record=True, action="always", category=tl.TrainlabWarning) as caught:
        yield texts
    texts += [str(one.message) for one in caught if one.category is tl.TrainlabWarning]
    assert len(texts) == 1, texts


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def holding(folder, text):
    return [file for file in Path(folder).rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


def preview(run, role, step, branch=0):
    stamp = f"{step:08d}" + f"-branch-{branch}" * bool(branch)
    (file,) = run.path.glob(f"previews/*/{role}-step-{stamp}.*")
    return file.read_bytes()


def column(table, name):
    return [row[table["columns"].index(name)] for row in table["data"]]


def story(run_dir, trackers):
    """Three epochs with a bad sample, then a rollback to the first and a second session."""
    tones(run_dir, fault=True, trackers=trackers).fit(steps=12)
    trainer = tones(run_dir, fault=True, trackers=trackers)
    trainer.rollback(4, lr_factor=0.5)
    return trainer.fit(steps=10)


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """That run with all three trackers, and with no key and no address."""
    home, every = tmp_path_factory.mktemp("offline"), {"histograms_every": tl.steps(5), "wait": WAIT}
    trackers = [
        tl.WandB(project="speech", entity="us", name="first", notes="a note", tags=["a", "b"], suspects=3, **every),
        tl.TensorBoard(**every),
        tl.Comet(project="speech", metrics=["valid/*", "train/loss"], wait=WAIT),
    ]
    with serving(WandBServer(), home) as server, redirect_stdout(said := io.StringIO()):
        run = story(home / "run", trackers)
    assert server.requests == 0
    run.said = said.getvalue()
    return run


def test_trackers_leave_training_as_it_is(offline, tmp_path):
    jobs.assert_same_run(offline.path, story(tmp_path, ()).path)
    assert "failed" not in (offline.path / "train.log").read_text()


def test_wandb_offline_log_holds_the_run(offline):
    assert (
        f"W&B is offline, as it has no key. To upload: wandb login, then trainlab sync {offline.path}" in offline.said
    )
    logs = sorted(offline.path.glob("trackers/wandb/wandb/offline-run-*/*.wandb"))
    records = [record for log in logs for record in wandb_records(log)]
    first, second = (record.run for record in records if record.HasField("run"))
    assert first.run_id == second.run_id
    described = (first.project, first.entity, first.display_name, first.notes, first.tags)
    assert described == ("speech", "us", "first", "a note", ["a", "b"])
    config = {item.key: json.loads(item.value_json) for item in second.config.update}
    assert (config["trainer.optimizer.lr"], config["trainer.goal.steps"]) == (0.05, 10)
    assert ("*", "step") in [(one.metric.glob_name, one.metric.step_metric) for one in records]

    rows = [wandb_row(record) for record in records if record.HasField("history")]
    assert wandb_points(rows) == points(offline, "all")
    assert [row["_step"] for row in rows] == list(range(len(rows)))

    (last,) = (row for row in rows if (row["branch"], row["step"]) == (1, 10) and "train/loss" in row)
    for name, kind in [("take_2_wav/output", "audio-file"), ("filter/weights", "image-file")]:
        medium = last[f"previews/{name}"]
        assert medium["_type"] == kind
        assert (logs[1].parent / "files" / medium["path"]).read_bytes() == preview(offline, name.split("/")[1], 10, 1)
    weights = offline.weights("latest")["0.weight"].numpy()
    assert last["weights/0.weight"]["values"] == np.histogram(weights, 64)[0].tolist()
    assert sum(last["gradients/0.weight"]["values"]) == weights.size
    models = [
        record.artifact for record in records if record.artifact.type == "model" and "best" in record.artifact.aliases
    ]
    assert json.loads(models[-1].metadata)["score"] == offline.summary()["best"]["valid/loss"]


def test_tensorboard_holds_the_current_branch_once(offline):
    # Without the reader's own purging, which would hide a doubled curve.
    events = EventAccumulator(
        str(offline.path / "trackers/tensorboard"), STORE_EVERYTHING_SIZE_GUIDANCE, purge_orphaned_data=False
    ).Reload()
    expected = {
        name: list(zip(rows["step"], np.float32(rows["value"]), strict=True))
        for name, rows in offline.history().groupby("name")
    }
    found = {name: [(one.step, one.value) for one in events.Scalars(name)] for name in events.Tags()["scalars"]}
    assert found == expected
    heard = [(one.step, one.encoded_audio_string) for one in events.Audio("previews/take 2.wav/output")]
    assert heard == [(step, preview(offline, "output", step, branch)) for branch, step in [(0, 4), (1, 8), (1, 10)]]
    assert events.Images("previews/filter/weights")[-1].encoded_image_string == preview(offline, "weights", 10, 1)
    assert [one.step for one in events.Histograms("gradients/0.weight")] == [5, 10]
    assert b"trainer.goal.steps: 10" in events.Tensors("options")[-1].tensor_proto.string_val[0]


def test_comet_archives_hold_one_experiment(offline):
    assert "Comet is offline. To upload: comet login" in offline.said
    archives = list(comet_archives(offline))
    described = [(about["offline_id"], about["project_name"], about["resume_strategy"]) for _, about, _ in archives]
    assert described == [(offline.folder.about()["id"], "speech", "get_or_create")] * 2
    messages = [message for _, _, some in archives for message in some]
    metrics = [one["metric"] for one in messages if "/" in one.get("metric", {}).get("metricName", "")]
    expected = offline.history("valid/loss", "train/loss", branch="all")[["name", "step", "epoch", "value"]]
    found = [[one["metricName"], one["step"], one["epoch"], one["metricValue"]] for one in metrics]
    assert sorted(found) == sorted(expected.values.tolist())
    parameters = [(one["param"]["paramName"], one["param"]["paramValue"]) for one in messages if "param" in one]
    assert ("trainer.optimizer.lr", 0.05) in parameters
    assert {1, 2, 3} <= {value for name, value in parameters if name == "curr_epoch"}
    files, _, last = archives[-1]
    heard = [one for one in last if one.get("upload_type") == "audio"][-1]
    assert (heard["additional_params"]["step"], files[heard["file_path"]]) == (10, preview(offline, "output", 10, 1))


def test_sync_uploads_an_offline_run_once(offline, server, tmp_path):
    run = tl.Run.open(shutil.copytree(offline.path, tmp_path / "moved"))
    assert re.search(r"wandb: sent \d+ rows", captured("sync", run.path, "trackers=wandb").out)
    assert "no row was missing" in captured("sync", run.path, "trackers=wandb").out
    ((name, held),) = server.runs.items()
    assert (held["project"], held["entity"], held["displayName"], held["tags"]) == ("speech", "us", "first", ["a", "b"])
    assert wandb_points(server.rows(name)) == points(run, "all")

    for title, samples in [("incidents", "samples"), ("suspects", "sample")]:
        folder = f"artifact-{server.artifact(f'run-{name}-{title}:latest')['id']}"
        table = json.loads(server.blobs[f"{folder}/{title}.table.json"])
        assert column(table, samples)[0] == "take 5.wav"
        assert "audio-file" in json.dumps(table["column_types"]["params"]["type_map"]["target"])
        sound, _ = soundfile.read(io.BytesIO(server.blobs[f"{folder}/{column(table, 'target')[0]['path']}"]))
        np.testing.assert_allclose(sound, Tones(16).clean(5)[0], atol=1e-4)
    assert column(table, "sample") == offline.suspects()["sample"][:3].tolist()


def test_wandb_resumes_its_run_and_restores_it_on_a_new_machine(server, tmp_path):
    def train(name, steps, trackers):
        """The highest loss counts as best, so that the best checkpoint is not the latest."""
        trainer = tones(tmp_path / name, trackers=trackers, monitor="valid/loss", mode="max")
        return trainer.fit(steps=steps)

    tracker = tl.WandB(every=2, suspects=0, wait=WAIT)
    train("old", 8, tracker)
    run = train("old", 12, tracker)
    (name,) = server.runs
    thinned = [one for one in points(run) if one[1] == 1 or one[1] % 2 == 0]
    assert wandb_points(server.rows(name)) == thinned
    assert (server.config(name)["trainer.goal.steps"], server.runs[name]["exitcode"]) == (12, 0)
    summary, best = run.summary(), json.loads(server.artifact(f"model-{name}:best")["metadata"])
    assert (best["step"], best["score"]) == (summary["best_step"], summary["best"]["valid/loss"])
    assert best["step"] < 12
    assert not holding(run.path, KEY) and not any(KEY.encode() in blob for blob in server.blobs.values())

    shutil.rmtree(run.path)
    assert f"at step {best['step']}." in captured("restore", f"me/trainlab/{name}:best", "--run-dir", "best").out
    assert tl.Run.open(tl.restore(f"me/trainlab/{name}", "latest")).step == 12
    whole = train("whole", 16, ())

    jobs.assert_same_run(whole.path, train("latest", 16, tracker).path)
    assert (list(server.runs), server.runs[name]["displayName"]) == ([name], "old")
    assert wandb_points(server.rows(name)) == [one for one in points(whole) if one[1] == 1 or one[1] % 2 == 0]
    # An earlier checkpoint knows of fewer rows than the server holds, and what it then sends must not be dropped.
    held = len(server.rows(name))
    jobs.assert_same_run(whole.path, train("best", 16, tracker).path)
    assert [row["step"] for row in server.rows(name)[held:]] == [10, 12, 14, 16]

    missing = captured("restore", "me/trainlab/other", "--run-dir", "other")
    assert missing.status == 2 and "model-other:latest" in missing.err and "not found" in missing.err
    assert not list(tmp_path.glob("*other*"))


def test_a_server_that_is_down_costs_one_warning_and_no_data(server, tmp_path):
    server.down = lambda path: True
    with one_warning() as said:
        run = tones(tmp_path / "run", trackers=tl.WandB(wait=9)).fit(steps=8)
    assert said[0].endswith(f"trainlab sync {run.path}") and run.status == "finished"
    server.down = lambda path: False
    assert captured("sync", run.path).status == 0
    assert wandb_points(server.rows(*server.runs)) == points(run)


def test_an_outage_in_mid_run_is_made_up_without_doubles(server, tmp_path):
    tones(tmp_path / "run", trackers=tl.WandB(suspects=0, wait=WAIT)).fit(steps=4)
    uploaders = []

    class Outage(tl.Plugin):
        def on_step(self, training, step):
            """Train on, slowly, until the client has come; then go down."""
            time.sleep(0.05)
            if server.config(*server.runs)["trainer.goal.steps"] != 4:
                server.down = lambda path: True
                uploaders.extend(one for one in psutil.Process().children(recursive=True) if "wandb" in one.name())
                for uploader in uploaders:
                    uploader.suspend()  # as on a busy machine, where it is slow to notice that it is not wanted
                training.stop("the server is down")

    with one_warning() as said:
        run = tones(tmp_path / "run", trackers=tl.WandB(suspects=0, wait=6), plugins=[Outage()], previews=0).fit(
            steps=2000
        )
    assert "wandb failed" in said[0] and len(wandb_points(server.rows(*server.runs))) < len(points(run))
    assert uploaders
    jobs.until(lambda: all(map(has_ended, uploaders)))
    server.down = lambda path: False
    held = len(server.rows(*server.runs))
    assert tl.sync(run) == {"wandb": run.step - held}
    assert wandb_points(server.rows(*server.runs)) == points(run)
    assert json.loads(server.artifact(f"model-{next(iter(server.runs))}:latest")["metadata"])["step"] == run.step


@pytest.mark.parametrize("refused", ["file_stream", "/checkpoints/"])
def test_what_a_server_refuses_does_not_pass_for_delivered(server, tmp_path, refused):
    server.down, server.down_status = lambda path: refused in path, 403
    with one_warning():
        run = tones(tmp_path / "run", trackers=tl.WandB(suspects=0, wait=WAIT)).fit(steps=4)
    server.down = lambda path: False
    tl.sync(run)
    (name,) = server.runs
    assert wandb_points(server.rows(name)) == points(run) and server.artifact(f"model-{name}:best")


def test_a_key_from_a_login_is_never_repeated(server, tmp_path):
    """The server does not know this key, and quotes it in its refusal."""
    key = os.environ.pop("WANDB_API_KEY")[::-1]
    (tmp_path / ".netrc").write_text(f"machine {server.url.removeprefix('http://')}\n login user\n password {key}\n")
    (tmp_path / ".netrc").chmod(0o600)
    tones(tmp_path / "runs/run", trackers=tl.WandB(offline=True, wait=WAIT)).fit(steps=4)
    assert server.requests == 0
    with one_warning() as said:
        run = tones(tmp_path / "runs/run", trackers=tl.WandB(wait=WAIT)).fit(steps=8)
    refusal = captured("restore", "me/trainlab/any", "--run-dir", "any").err
    assert all("the key <redacted> is not known" in text for text in (said[0], refusal))
    tl.write_report(run, tmp_path / "runs/report.html")
    assert not holding(tmp_path / "runs", key)


def train_until_killed(run_dir):
    class Kill(tl.Plugin):
        def on_step(self, training, step):
            time.sleep(0.05)
            if step.number > 8 and (run_dir / "trackers/tensorboard/sent.sqlite").exists() and step.number % 4 == 3:
                training.writer.wait()
                jobs.die()

    tones(run_dir, trackers="tensorboard", plugins=[Kill()], previews=0).fit(steps=2000)


def test_a_killed_run_is_delivered_and_resumes_without_doubled_curves(tmp_path):
    def losses():
        events = EventAccumulator(str(tmp_path / "trackers/tensorboard"), purge_orphaned_data=False).Reload()
        return [(one.step, one.value) for one in events.Scalars("train/loss")]

    assert jobs.finish(jobs.start(train_until_killed, tmp_path)) == -9
    killed_at = tl.Run.open(tmp_path).step
    with filelock.FileLock(tmp_path / "trackers/tensorboard/.lock", timeout=WAIT):  # the follower has ended by itself
        assert [step for step, _ in losses()] == list(range(1, killed_at + 1))
    run = tones(tmp_path, trackers="tensorboard", previews=0, lr=0.01).fit(steps=killed_at + 2)
    assert losses() == [(step, np.float32(value)) for _, step, name, value in points(run) if name == "train/loss"]


def test_a_sweep_drives_a_recipe_from_the_command_line(server, tmp_path):
    command = [sys.executable, "-m", "trainlab", "train", "denoise", "trackers=[wandb]", f"wandb.wait={WAIT}"]
    small = ["steps=2", "batch_size=2", "valid_subset=1", "wandb.suspects=0", "--run-dir", "run"]
    server.sweep["command"] = [*command, *small, "${args_no_hyphens}"]
    chosen = {"optimizer.lr": 3e-05, "data.snr_db": [5, 10], "guard.enabled": False}
    server.trials.append(("trial1", chosen))
    subprocess.run([sys.executable, "-m", "wandb", "agent", "--count", "1", "us/tuning/s1"], check=True, timeout=300)
    run, held = tl.Run.open(tmp_path / "run"), server.runs["trial1"]
    assert (held["sweep"], held["project"], held["entity"]) == ("s1", "tuning", "us")
    assert run.options["config"]["optimizer"]["lr"] == 3e-05 and run.options["config"]["data"]["snr_db"] == [5, 10]
    assert chosen.items() <= server.config("trial1").items()
    assert json.loads(held["summary"])["valid/stoi"] == run.summary()["latest"]["valid/stoi"]


def test_a_sweep_drives_a_function(server, tmp_path):
    import wandb

    (tmp_path / "mine.py").write_text("import tracked\ndef make():\n    return tracked.tones()")
    server.trials += [("slow", {"optimizer.lr": 0.001}), ("fast", {"optimizer.lr": 0.1})]

    def trial():
        tl.recipe("mine.py:make", tl.sweep_options() | {"wandb.wait": WAIT}, steps=4).fit()

    wandb.agent("us/tuning/s1", trial, count=2)
    rates = {name: (held["sweep"], server.rows(name)[0]["train/lr"]) for name, held in server.runs.items()}
    assert rates == {"slow": ("s1", pytest.approx(0.001)), "fast": ("s1", pytest.approx(0.1))}


def comet_points(server):
    batches = [request for path, request in server.posts if path.endswith("experiment/metric")]
    metrics = [one for batch in batches for one in batch["values"] if "/" in one["metricName"]]
    return sorted((0, one["step"], one["metricName"], one["metricValue"]) for one in metrics)


def test_metrics_that_comet_refuses_are_sent_again(tmp_path):
    with serving(CometServer(), tmp_path) as server:
        os.environ["COMET_API_KEY"], server.metric_statuses = KEY, [400] * 100
        with one_warning() as texts:
            run = tones(tmp_path / "run", trackers=tl.Comet(wait=WAIT)).fit(steps=4)
        assert "Not everything reached Comet" in texts[0] and not comet_points(server)
        server.metric_statuses = []
        tl.sync(run)
    assert comet_points(server) == points(run)


def test_only_the_closing_checkpoints_stay_in_wandb(server, tmp_path, monkeypatch):
    monkeypatch.setattr("trainlab.trackers.plugin._BRIEF_SECONDS", 0)  # so that sending begins at the first step

    def until_uploaded():
        deadline = time.monotonic() + WAIT
        while not any(one["committed"] for one in server.artifacts) and time.monotonic() < deadline:
            time.sleep(0.1)

    tracker = tl.WandB(wait=WAIT, checkpoint_minutes=0, suspects=0)
    tones(tmp_path / "run", trackers=tracker, plugins=[jobs.At(2, until_uploaded)]).fit(steps=4)
    lives = [one.get("ttlDurationSeconds") for one in server.artifacts if one["artifactTypeName"] == "model"]
    assert (lives[0], lives[-1]) == (7 * 86_400, None)


def test_comet_online_resumes_its_experiment(tmp_path):
    with serving(CometServer(), tmp_path) as server:
        os.environ["COMET_API_KEY"] = KEY
        for steps in (4, 8):
            run = tones(tmp_path / "run", trackers=tl.Comet(wait=WAIT)).fit(steps=steps)
    assert server.experiments == [run.folder.about()["id"]]
    assert comet_points(server) == points(run)
    assert any(preview(run, "output", 8) in request.get("body", b"") for _, request in server.posts)
    assert not holding(run.path, KEY)


def test_text_reaches_tensorboard_and_wandb_as_text(server, tmp_path):
    class Transcripts(tl.Plugin):
        def on_preview(self, training):
            training.writer.preview("call", {"output": tl.text_media("press <b>two", "Press one.")})

    trackers = [tl.TensorBoard(wait=WAIT), tl.WandB(wait=WAIT, suspects=0)]
    run = tones(tmp_path / "run", trackers=trackers, plugins=[Transcripts()]).fit(steps=2)
    (events,) = run.path.glob("trackers/**/*tfevents*")
    assert b"hypothesis: press [<b>two]" in events.read_bytes()
    assert any(b"reference: Press [one.]\nhypothesis: press [&lt;b&gt;two]" in blob for blob in server.blobs.values())


def test_another_users_run_goes_to_this_users_server_and_account(offline, server, tmp_path, monkeypatch):
    run = shutil.copytree(offline.path, tmp_path / "received")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
    with WandBServer() as theirs:
        for file in ("options.json", "notes.json"):
            record = json.loads((path := run / "trackers/wandb" / file).read_text())
            path.write_text(json.dumps(record | {"base_url": theirs.url, "entity": "them"}))
        with pytest.raises(tl.TrainlabError, match=r"wandb.entity=them.*trackers=wandb"):
            tl.sync(run)
        tl.sync(run, "wandb")
    ((name, held),) = server.runs.items()
    assert (theirs.requests, held["entity"], held["project"]) == (0, "me", "trainlab")
    assert wandb_points(server.rows(name)) == points(offline, "all")


@pytest.mark.parametrize("name", ["wandb", "comet"])
def test_another_users_folder_cannot_write_into_this_users_run(name, tmp_path):
    with serving(WandBServer() if name == "wandb" else CometServer(), tmp_path) as server:
        os.environ.update({f"{name.upper()}_API_KEY": KEY}, **{"WANDB_BASE_URL": server.url} if name == "wandb" else {})
        tl.sync(mine := tones("mine").fit(steps=2), name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
            theirs = tones("theirs").fit(steps=4)
        theirs.folder.describe(id=(own_id := mine.folder.about()["id"]))
        (notes := theirs.path / "trackers" / name / "notes.json").parent.mkdir(parents=True, exist_ok=True)
        notes.write_text(json.dumps({"id": own_id, "rows_online": 3}))
        theirs = tones("theirs").fit(steps=6)  # training it does not make its id the user's
        tl.sync(theirs, name)
        tl.sync(tl.Run.open("theirs", trust=True), name)
    first, second = server.runs if name == "wandb" else server.experiments
    assert first == own_id != second
    if name == "wandb":
        assert [wandb_points(server.rows(one)) for one in (first, second)] == [points(mine), points(theirs)]
    else:
        assert sorted(comet_points(server)) == sorted(points(mine) + points(theirs))


def test_a_run_restored_by_another_user_carries_on_where_it_came_from(server, tmp_path, monkeypatch):
    tones(tmp_path / "run", trackers=tl.WandB(project="speech", entity="us", suspects=0, wait=WAIT)).fit(steps=4)
    (name,) = server.runs
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
    restored = tl.restore(f"us/speech/{name}", "restored")
    run = tones(restored, trackers=tl.WandB(suspects=0, wait=WAIT)).fit(steps=8)
    assert [(held["entity"], held["project"]) for held in server.runs.values()] == [("us", "speech")]
    assert wandb_points(server.rows(name)) == points(run)


def test_without_previews_no_sound_reaches_wandb(server, tmp_path):
    tones(tmp_path / "run", fault=True, trackers=tl.WandB(offline=True, wait=WAIT)).fit(steps=4)
    run = tones(tmp_path / "run", fault=True, trackers=tl.WandB(wait=WAIT), previews=0).fit(steps=8)
    tl.sync(run)
    assert {f"{title}.table.json" for title in ("incidents", "suspects")} <= {Path(key).name for key in server.blobs}
    assert not [key for key, blob in server.blobs.items() if b"RIFF" in blob or "incidents/0" in key]
