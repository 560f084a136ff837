"""Several ranks give what one process gives, act together on trouble, and resume exactly."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from jobs import At, Augmented, assert_same_run, die, trainer_for, until
from ranks import LOOPBACK, free_port, launched, on_ranks
from torch import nn

import trainlab as tl


class Labelled(Augmented):
    """Three tokens a sample, of which a varying number count."""

    def __getitem__(self, index):
        inputs, _ = super().__getitem__(index)
        return inputs, torch.where(torch.arange(3) <= index % 3, (inputs[:3] > 0).long(), -100)


class Unreadable(Augmented):
    def __getitem__(self, index):
        if index == 20:
            raise OSError("bad header")
        return super().__getitem__(index)


def plain(run_dir, seed=0, loss=None, **options):
    """Without dropout or BatchNorm. With 3 ranks, the last batch of 13 leaves two ranks with nothing."""
    import torchmetrics  # This takes seconds, which the ranks that torchrun starts for other set-ups are spared.

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 6), nn.Unflatten(1, (2, 3)))
    defaults = {"train": Labelled(13), "valid": Labelled(7), "batch_size": 4, "clip_norm": 0.5, "progress": False}
    defaults |= {
        "metrics": {"f1": torchmetrics.F1Score("multiclass", num_classes=2, ignore_index=-100, average="macro")}
    }
    loss, optimizer = loss or nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return tl.Trainer(model, loss, optimizer, run_dir=run_dir, **{"device": "cpu"} | defaults | options)


CASES = {
    "uneven": {},
    "accumulated": {"batch_size": 2, "accumulate": 3},
    "summed": {"loss": nn.CrossEntropyLoss(reduction="sum")},
    "workers": {"num_workers": 1, "ema": 0.5, "sample_weights": range(1, 14)},
}


def train_cases(root):
    trainers = {name: plain(root / name, seed=tl.rank(), **options) for name, options in CASES.items()}
    for trainer in trainers.values():
        trainer.fit(epochs=3)
    return {name: trainer.model.state_dict() for name, trainer in trainers.items()}


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_give_one_process_s_weights_and_history(tmp_path, size):
    (alone,), each = on_ranks(1, train_cases, tmp_path), on_ranks(size, train_cases, tmp_path / "ranks")
    torch.testing.assert_close(each[0], alone, atol=2e-6, rtol=0)
    torch.testing.assert_close(each, [each[0]] * size, atol=0, rtol=0)
    for name in CASES:
        one, several = tl.Run.open(tmp_path / name), tl.Run.open(tmp_path / "ranks" / name)
        pd.testing.assert_frame_equal(several.history(), one.history(), rtol=1e-4)
        losses = [
            run.sample_losses().astype({"set": str, "sample": str}).sort_values(["step", "set", "index", "value"])
            for run in (one, several)
        ]
        pd.testing.assert_frame_equal(*(table.reset_index(drop=True) for table in losses), rtol=1e-3)
        assert losses[1].query("set == 'valid'")["index"].tolist() == [*range(7)] * 3


def troubled(run_dir, kill=(None, None), epochs=5, **options):
    """With dropout, BatchNorm, a NaN, an unreadable file and a spike that is rolled back."""
    rank, step = kill
    plugins = [At(step if rank == tl.rank() else None, die)]
    options = {"train": Unreadable(46, faults=True), "batch_size": 12, "accumulate": 1, "device": "cpu"} | options
    trainer = trainer_for(run_dir, faults=True, plugins=plugins, **options)
    trainer.fit(epochs)
    return [*trainer.model.parameters()], trainer.step


@pytest.fixture(scope="module", params=[2, 3])
def unbroken(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("unbroken")
    return request.param, path, on_ranks(request.param, troubled, path)


def test_all_ranks_act_together_on_any_rank_s_trouble(unbroken):
    size, path, each = unbroken
    torch.testing.assert_close(each, [each[0]] * size, atol=0, rtol=0)
    incidents = tl.Run.open(path).incidents()
    assert {(row.kind, *row.samples) for row in incidents.itertuples()} == {
        ("non-finite loss", "46/3.wav"),
        ("load error", "46/20.wav"),
        ("loss spike", "46/11.wav"),
    }
    assert incidents["action"].str.contains("rolled back").sum() == 1


def test_a_killed_rank_ends_the_others_and_the_job_resumes_exactly(unbroken, tmp_path):
    size, reference, _ = unbroken
    for rank, step in [(size - 1, 7), (0, 17)]:
        each = on_ranks(size, troubled, tmp_path, kill=(rank, step))
        assert each.pop(rank) == -signal.SIGKILL
        assert all("lost another rank" in str(error) for error in each), each
    assert [step for _, step in on_ranks(size, troubled, tmp_path, num_workers=1)] == [20] * size
    assert_same_run(tmp_path, reference)


def train_to(run_dir, steps):
    return plain(run_dir).fit(steps=steps).step


def test_another_number_of_ranks_repeats_and_misses_no_sample(tmp_path):
    for size, steps in [(2, 2), (3, 5), (1, 8)]:
        assert on_ranks(size, train_to, tmp_path / "changed", steps) == [steps] * size
    run, one = tl.Run.open(tmp_path / "changed"), plain(tmp_path / "one").fit(steps=8)
    seen = run.sample_losses().query("set == 'train'")
    assert [sorted(epoch["index"]) for _, epoch in seen.groupby("epoch")] == [[*range(13)]] * 2
    torch.testing.assert_close(run.weights("latest"), one.weights("latest"), atol=2e-6, rtol=0)
    assert run.events().query("subject == 'ranks'")["step"].tolist() == [2, 5]


class StopOnOne(tl.Plugin):
    def on_step(self, training, step):
        if tl.rank() == 1 and step.number == 3:
            training.stop("rank 1 said so")


def fails_on_one(output, target):
    if tl.rank() == 1 and fails_on_one.armed:
        raise ZeroDivisionError("a bug")
    return nn.functional.cross_entropy(output, target)


def endings(root):
    found = [
        plain(root / "plugin", plugins=[StopOnOne()]).fit(epochs=9).step,
        plain(root / "target").fit(epochs=9, targets=["valid/loss < 9"]).step,
        plain(root / "time", validate_every="0.001 minutes").fit(minutes=0.005).step,
    ]
    fails_on_one.armed = False
    try:
        plain(root / "bug", loss=fails_on_one, plugins=[At(2, lambda: vars(fails_on_one).update(armed=True))]).fit(1)
    except ZeroDivisionError as error:
        found.append(str(error))
    return [*found, plain(root / "after").fit(steps=1).step]


def test_stops_targets_and_errors_are_agreed(tmp_path):
    leader, follower = on_ranks(2, endings, tmp_path)
    assert leader == follower == [3, 4, leader[2], "a bug", 1]
    assert (run := tl.Run.open(tmp_path / "bug")).status == "failed" and run.checkpoints()["step"].max() == 2


def endless(run_dir):
    trainer = plain(run_dir)
    trainer.fit(epochs=10**6)
    return trainer.step, trainer.config.optimizer.param_groups[0]["lr"]


def test_another_process_steers_the_job(tmp_path):
    with launched(2, endless, tmp_path) as (_, results):
        until(lambda: (tmp_path / "run.json").exists() and tl.Run.open(tmp_path).step)
        run = tl.Run.open(tmp_path)
        run.save()
        until(lambda: "save" in set(run.events()["kind"]))
        run.pause()
        until(lambda: run.status == "paused")
        run.request("set_lr", lr=0.01)
        run.request("rollback", checkpoint=123456)
        until(lambda: "refused" in set(run.events()["kind"]))
        paused_at = run.step
        run.resume()
        until(lambda: run.step > paused_at)
        run.stop()
        assert results() == [(run.step, 0.01)] * 2
    assert (run.status, run.checkpoints()["step"].max()) == ("stopped", run.step)


def test_sigterm_to_one_rank_saves_and_ends_all(tmp_path):
    with launched(2, endless, tmp_path) as (ranks, results):
        until(lambda: (tmp_path / "run.json").exists() and tl.Run.open(tmp_path).step)
        ranks[1].terminate()
        assert results() == [-signal.SIGTERM] * 2
    run = tl.Run.open(tmp_path)
    assert (run.status, run.checkpoints()["step"].max()) == ("stopped", run.step)


SCRIPT = """
import os, sys
from test_ranks import troubled
troubled(sys.argv[1], kill=(1, 7 if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else None))
"""


def torchrun(source, run_dir, restarts=0):
    (script := run_dir.with_suffix(".py")).write_text(source)
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=2"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *place, f"--max-restarts={restarts}", script, run_dir],
        env=os.environ | LOOPBACK | {"PYTHONPATH": str(Path(__file__).parent)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_torchrun_restarts_a_killed_rank(tmp_path):
    done = torchrun(SCRIPT, tmp_path / "restarted", restarts=1)
    assert done.stdout.count("Resuming") == 1 and "find_unused_parameters" not in done.stderr
    on_ranks(2, troubled, tmp_path / "unbroken")
    assert_same_run(tmp_path / "restarted", tmp_path / "unbroken")


LISTS_ITS_THREADS = """
import atexit, sys
from pathlib import Path

def list_threads(when):
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    sys.stdout.write(f"gloo {when}: {any('gloo' in name for name in names)}\\n")

atexit.register(list_threads, "at exit")  # registered first, so it runs last
from test_ranks import plain
trainer = plain(sys.argv[1])
trainer.fit(steps=2)
list_threads("after training")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_thread_of_gloo_outlives_the_interpreter(tmp_path):
    """One that frees a tensor while Python shuts down aborts the process, and a job that finished counts as failed."""
    said = torchrun(LISTS_ITS_THREADS, tmp_path / "run").stdout
    assert said.count("gloo after training: True") == said.count("gloo at exit: False") == 2


class Centred(nn.Module):
    """A loss with a running centre, as DINO's has."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(2, 3))

    def forward(self, output, target):
        loss, self.centre = nn.functional.cross_entropy(output - self.centre, target), output.detach().mean(0)
        return loss


def adversarial(run_dir):
    """The generator's backward pass goes through the critic, and the last batch leaves rank 1 with nothing."""
    torch.manual_seed(0)
    pair = nn.ModuleDict({"critic": nn.Linear(2, 1), "generator": nn.Linear(6, 2), "idle": nn.Linear(1, 1)})
    optimizers = {name: torch.optim.SGD(part.parameters(), 0.1, weight_decay=0.1) for name, part in pair.items()}
    optimizers["critic"].add_param_group(optimizers.pop("idle").param_groups[0])

    def step(pair, batch):
        fake = pair.generator(batch[0])
        yield optimizers["critic"], (pair.critic(fake.detach()) - pair.critic(batch[1])).sigmoid()
        yield optimizers["generator"], -pair.critic(fake).sigmoid()

    options = {"train": Augmented(13, faults=True), "batch_size": 4, "train_step": step, "device": "cpu"}
    tl.Trainer(pair, None, optimizers, run_dir=run_dir, progress=False, **options).fit(2)
    return pair.state_dict()


class ByRank(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Labelled(8)[index] for index in range(tl.rank(), 8, 2))


def other_shapes(root):
    for name, epochs in [("unbroken", 2), ("resumed", 1), ("resumed", 2)]:
        (trainer := plain(root / name, loss=Centred())).fit(epochs)
    if tl.rank() == 0:
        trainer.save()
    refusals, sampler = [], torch.utils.data.DistributedSampler(Labelled(8))
    for valid in (ByRank(), torch.utils.data.DataLoader(Labelled(8), sampler=sampler)):
        with pytest.raises(tl.TrainlabError) as refusal:
            plain(root / "refused", valid=valid).fit(1)
        refusals.append(str(refusal.value))
    sizes, trainer = set(), plain(root / "checked")
    trainer.model.register_forward_pre_hook(lambda model, inputs: sizes.add(len(inputs[0])))
    trainer.check()
    return adversarial(root / "gan"), refusals, sizes


def test_phases_stateful_losses_and_sets_that_are_split_already(tmp_path):
    (weights, refusals, sizes), _ = on_ranks(2, other_shapes, tmp_path)
    torch.testing.assert_close(weights, adversarial(tmp_path / "alone"), atol=2e-6, rtol=0)
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
    assert "other samples than rank 0 in the valid set" in refusals[0] and "DistributedSampler" in refusals[1]
    assert sizes == {2}
