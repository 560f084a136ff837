"""Signals, a second writer and a full disk, each against a real process."""

import os
import resource
import signal
import subprocess
import sys

import pytest
from jobs import At, assert_same_run, finish, processes, start, train, trainer_for, until

import trainlab as tl


def started(path, **options):
    process = start(train, path, epochs=10**6, ready=(ready := processes.Event(), 7), **options)
    assert ready.wait(120)
    return process


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, -signal.SIGTERM)])
def test_a_signal_to_the_whole_group_saves_between_steps(tmp_path, number, status):
    process = started(tmp_path / "stopped", num_workers=2)
    os.killpg(process.pid, number)
    assert finish(process) == status
    run = tl.Run.open(tmp_path / "stopped")
    assert (run.status, run.checkpoints()["step"].max()) == ("stopped", run.step)

    epochs = run.epoch + 1
    assert [finish(start(train, tmp_path / name, epochs=epochs)) for name in ("stopped", "unbroken")] == [0, 0]
    assert_same_run(tmp_path / "stopped", tmp_path / "unbroken")


def test_a_second_interrupt_stops_a_step_that_hangs(tmp_path):
    process = started(tmp_path, hang_at_step=7)
    os.kill(process.pid, signal.SIGINT)
    process.join(0.5)
    assert process.is_alive()
    os.kill(process.pid, signal.SIGINT)
    assert finish(process) == 1
    assert tl.Run.open(tmp_path).status == "stopped"


def test_a_second_writer_is_refused_and_readers_can_steer(tmp_path):
    process = started(tmp_path)
    try:
        run = tl.Run.open(tmp_path)
        with pytest.raises(tl.TrainlabError, match="already being trained"):
            trainer_for(tmp_path).fit(1)
        until(lambda: len(run.history()) > 0)
        run.pause()
        until(lambda: run.status == "paused")
        run.request("quarantine", names=["46/5.wav"])
        until(lambda: run.quarantined() == ["46/5.wav"])
        paused_at = run.step
        run.resume()
        until(lambda: run.step > paused_at + 24)
        run.stop()
        assert (finish(process), run.status) == (0, "stopped")
    finally:
        process.kill()
    assert "46/5.wav" not in set(run.sample_losses().query("step > @paused_at")["sample"])


def train_until_the_disk_is_full(path, errors):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))

    def settle():
        trainer.engine.state.writer.wait()

    trainer = trainer_for(path, plugins=[At(17, settle), At(17, fill), At(None, None)])
    try:
        trainer.fit(5)
    except tl.TrainlabError as error:
        errors.put(str(error))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_is_named_and_loses_no_checkpoint(tmp_path):
    assert finish(start(train_until_the_disk_is_full, tmp_path / "full", errors := processes.SimpleQueue())) == 0
    assert not errors.empty()
    message = errors.get()
    assert f"Could not write {tmp_path / 'full'}" in message and "disk has space" in message
    assert tl.Run.open(tmp_path / "full").checkpoints()["step"].max() == 15

    assert [finish(start(train, tmp_path / name)) for name in ("full", "unbroken")] == [0, 0]
    assert_same_run(tmp_path / "full", tmp_path / "unbroken")


SCRIPT = """
import torch, trainlab as tl

class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        clean = torch.tensor(tl.audio.read_audio(tl.data_samples() / "speech/ru_m_nsh/ru_0006.flac", frames=32000)[0])
        return (clean + 0.01 * torch.randn(32000))[None], clean[None]

model = torch.nn.Conv1d(1, 1, 1)
trainer = tl.Trainer(model, torch.nn.L1Loss(), torch.optim.Adam(model.parameters()), train=Clips(), valid=Clips(),
                     num_workers=1, metrics=[tl.metrics.PESQ()], run_dir="run")
trainer.fit(epochs=1)
trainer.start()
trainer.advance(2)
trainer.resume()
"""


def test_a_script_needs_no_main_guard_and_saves_when_it_ends(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("Training 2 parameters") == 1 and "valid/pesq" in done.stdout
    run = tl.Run.open(tmp_path / "run")
    assert run.status == "stopped" and run.checkpoints()["step"].max() == run.step >= 3
