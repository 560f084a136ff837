"""The world changes under a run: folders that cannot be written or that move, workers that die, files that vanish."""

import multiprocessing
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from jobs import At, assert_same_run, trainer_for
from ranks import on_ranks

import trainlab as tl


def as_a_user_who_may_only_read(folder):
    run = trainer_for(folder / "run").fit(1)
    trainer_for(folder / "run").fit(1).suspects()  # so that nothing is left to import
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o555)
    if os.geteuid() == 0:  # who may write anywhere
        os.seteuid(65534)
    messages = []
    for run_dir in (folder / "run", folder / "new"):
        with pytest.raises(tl.TrainlabError) as refusal:
            trainer_for(run_dir).fit(2)
        messages.append(str(refusal.value))
    assert run.weights("latest") and len(run.history()) and len(run.suspects())
    standing = run.status, run.step
    os.seteuid(os.getuid())
    return messages, *standing


def test_a_read_only_run_can_be_read_and_says_why_it_cannot_be_trained():
    with tempfile.TemporaryDirectory() as folder:
        (((resumed, new), *standing),) = on_ranks(1, as_a_user_who_may_only_read, Path(folder))
    assert f"Could not write {folder}/run: Permission denied" in resumed
    assert f"Could not write {folder}/new: Permission denied" in new
    assert standing == ["finished", 12]


def test_a_folder_that_is_moved_in_mid_run_resumes_where_it_now_is(tmp_path):
    def move():
        trainer.engine.state.writer.wait()
        os.rename(tmp_path / "here", tmp_path / "there")

    trainer = trainer_for(tmp_path / "here", plugins=[At(17, move)])
    with pytest.raises(tl.TrainlabError, match=f"{tmp_path / 'here'}.* moved"):
        trainer.fit(3)
    assert not (tmp_path / "here").exists()
    for name in ("there", "unbroken"):
        trainer_for(tmp_path / name, plugins=[At(None, None)]).fit(3)
    assert_same_run(tmp_path / "there", tmp_path / "unbroken")


def train_and_kill_a_worker(run_dir, step):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        kill = At(step, lambda: multiprocessing.active_children()[0].kill())
        trainer_for(run_dir, plugins=[kill], num_workers=2 if step else 0, valid=None, scheduler=None).fit(2)
    return [str(warning.message) for warning in heard if warning.category is tl.TrainlabWarning]


def test_a_killed_worker_is_replaced_and_changes_nothing(tmp_path):
    (heard,) = on_ranks(1, train_and_kill_a_worker, tmp_path / "killed", 4)
    assert heard == ["A loader worker died, and was replaced. No sample was lost."]
    assert on_ranks(1, train_and_kill_a_worker, tmp_path / "unbroken", None) == [[]]
    assert_same_run(tmp_path / "killed", tmp_path / "unbroken")


def test_files_that_vanish_are_named_and_training_goes_on(tmp_path):
    for side in ("noisy", "clean"):
        shutil.copytree(tl.data_samples() / "speech" / "it_m_carlo", tmp_path / side)
    train, valid = tl.PairedAudio(tmp_path / "noisy", tmp_path / "clean", seconds=0.1).split(0.2)
    gone = [train.sample_id(3), valid.sample_id(0)]
    model = torch.nn.Linear(1600, 1600)
    run = tl.Trainer(
        model,
        torch.nn.L1Loss(),
        torch.optim.SGD(model.parameters(), 0.01),
        train=train,
        valid=valid,
        batch_size=len(train),
        plugins=[At(2, lambda: [(tmp_path / "clean" / name).unlink() for name in gone])],
        run_dir=tmp_path / "run",
    ).fit(epochs=5)
    incidents = run.incidents()
    assert (run.status, incidents["samples"].tolist(), run.quarantined()) == ("finished", [gone[:1]] * 2, gone[:1])
    assert str(tmp_path / "clean" / gone[0]) in incidents["message"][0]
    assert set(run.problems()["sample"]) == {gone[1]}
