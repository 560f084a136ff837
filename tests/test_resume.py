"""Real kills: whenever the process dies, the same call carries on to the bits of an unbroken run."""

import os
import signal

import pytest
import torch
from jobs import Count, assert_same_run, finish, start, train, trainer_for

import trainlab as tl


@pytest.fixture(scope="module", params=[False, True], ids=["healthy", "with incidents and a rollback"])
def unbroken(request, tmp_path_factory):
    path, faults = tmp_path_factory.mktemp("unbroken"), request.param
    assert finish(start(train, path, faults=faults)) == 0
    actions = " ".join(tl.Run.open(path).incidents()["action"])
    assert ("quarantined" in actions and "rolled back" in actions) == faults
    return path, faults


def test_kills_in_mid_epoch_with_changing_workers(unbroken, tmp_path):
    reference, faults = unbroken
    for step, workers in [(3, 0), (14, 2), (24, 1), (25, 0), (43, 2)]:
        assert finish(start(train, tmp_path, faults=faults, kill_at_step=step, num_workers=workers)) == -signal.SIGKILL
        assert tl.Run.open(tmp_path).status == "killed"
    assert finish(start(train, tmp_path, faults=faults, num_workers=1)) == 0
    assert_same_run(tmp_path, reference)


def test_kills_inside_saves(unbroken, tmp_path):
    """Each attempt dies one flush later than the last: before and after each rename, from the first file on."""
    reference, faults = unbroken
    kills = 0
    while (status := finish(start(train, tmp_path, faults=faults, kill_at_flush=kills))) != 0:
        assert status == -signal.SIGKILL
        kills += 1
    assert kills > 12
    assert_same_run(tmp_path, reference)
    assert not list(tmp_path.rglob("*partial"))
    for path in tmp_path.glob("checkpoints/*.pt"):
        torch.load(path, weights_only=True)


def test_two_epochs_and_then_more_in_a_moved_folder(unbroken, tmp_path):
    reference, faults = unbroken
    assert finish(start(train, tmp_path / "here", epochs=2, faults=faults)) == 0
    os.rename(tmp_path / "here", tmp_path / "there")
    assert finish(start(train, tmp_path / "there", faults=faults)) == 0
    assert_same_run(tmp_path / "there", reference)


def test_a_damaged_checkpoint_costs_only_time(unbroken, tmp_path):
    reference, faults = unbroken
    assert finish(start(train, tmp_path, epochs=4, faults=faults)) == 0
    latest = tl.Run.open(tmp_path).checkpoints()["file"].iloc[-1]
    latest.write_bytes(latest.read_bytes()[:-200])
    assert finish(start(train, tmp_path, faults=faults)) == 0
    assert_same_run(tmp_path, reference)


def test_the_clock_steers_nothing(unbroken, tmp_path):
    reference, faults = unbroken
    timed = {"checkpoint_every": ["5 steps", "0.0001 minutes"], "validate_every": ["1 epoch", "0.0001 minutes"]}
    assert finish(start(train, tmp_path, faults=faults, **timed)) == 0
    run, other = tl.Run.open(tmp_path), tl.Run.open(reference)
    assert len(run.history("valid/loss")) > len(other.history("valid/loss"))
    torch.testing.assert_close(run.weights("latest"), other.weights("latest"), atol=0, rtol=0)


def test_a_renamed_plugin_claims_its_state_or_a_warning_names_it(tmp_path):
    class Renamed(Count):
        pass

    class Claims(Count):
        state_key = "Count"

    for name in ("warned", "claimed"):
        trainer_for(tmp_path / name).fit(steps=2)
    with pytest.warns(tl.TrainlabWarning, match="give it state_key = 'Count'"):
        trainer_for(tmp_path / "warned").configure(plugins=[renamed := Renamed()]).fit(steps=3)
    trainer_for(tmp_path / "claimed").configure(plugins=[claims := Claims()]).fit(steps=3)
    assert (renamed.seen, claims.seen) == (4, 12)
