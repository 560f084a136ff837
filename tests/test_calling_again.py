"""A second call uses the user's weights, gives no old result as a new one, and loses nothing."""

import copy

import loralib
import pytest
import torch
from jobs import At, die, finish, start
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import trainlab as tl

INPUTS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
TARGETS = INPUTS.sum(1, keepdim=True)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def trainer_for(run_dir, model=None, loss_fn=None, targets=TARGETS, **options):
    model = network() if model is None else model
    train, valid = TensorDataset(INPUTS[:48], targets[:48]), TensorDataset(INPUTS[48:], targets[48:])
    options = {"train": train, "valid": valid, "test": valid, "batch_size": 16, "shuffle": False} | options
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.05)
    return tl.Trainer(model, loss_fn or nn.MSELoss(), optimizer, run_dir=run_dir, progress=False, **options)


def plain_epoch(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for inputs, targets in zip(INPUTS[:48].split(16), TARGETS[:48].split(16), strict=True):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return model.state_dict()


EDITS = {
    "pruned": lambda trainer: trainer.model[0].weight.data[:, :2].zero_(),
    "through NumPy": lambda trainer: trainer.model[2].bias.detach().numpy().fill(3),
    "loaded": lambda trainer: trainer.model.load_state_dict(network().state_dict()),
    "a checkpoint": lambda trainer: trainer.load_weights(0),
    "a checkpoint, by the run": lambda trainer: trainer.run.load_weights(trainer.model, 0),
    "statistics": lambda trainer: trainer.model(5 * INPUTS),
}


WAYS = [(edit, way) for edit in EDITS for way in ("fit", "save and fit", "another trainer")]


@pytest.mark.parametrize(("edit", "way"), [*WAYS, *((edit, "paused") for edit in EDITS if "checkpoint" not in edit)])
def test_training_goes_on_from_edited_weights(tmp_path, edit, way):
    (trainer := trainer_for(tmp_path)).fit(2)
    before = trainer.run.weights("best"), trainer.run.summary()["best"]
    if way == "paused":
        trainer.configure(plugins=[At(9, lambda: trainer.pause())]).start(4)
        with pytest.warns(tl.TrainlabWarning, match="paused"):
            trainer.wait()
    EDITS[edit](trainer)
    expected = plain_epoch(copy.deepcopy(trainer.model))
    if way == "save and fit":
        trainer.save()
        torch.testing.assert_close(
            (trainer.run.weights("best"), trainer.run.summary()["best"]["valid/loss"]),
            (before[0], before[1]["valid/loss"]),
        )
        trainer = trainer_for(tmp_path)
    if way == "paused":
        trainer.resume()
        run = trainer.wait()
    else:
        run = (trainer_for(tmp_path, trainer.model) if way == "another trainer" else trainer).fit(3)
    torch.testing.assert_close(run.weights("latest"), expected)
    assert run.events()["kind"].tolist().count("weights") == 1


def test_edited_weights_are_not_given_the_scores_of_a_finished_run(tmp_path):
    (trainer := trainer_for(tmp_path, ema=0.9)).fit(3)
    trained = trainer.test()["test/loss"]
    nn.init.zeros_(trainer.model[2].weight)
    with pytest.raises(tl.TrainlabError, match=r"2\.weight changed"):
        trainer.fit(3)
    zeroed = nn.functional.mse_loss(trainer.model[2].bias.expand(16, 1), TARGETS[48:]).item()
    assert trainer.test()["test/loss"] == pytest.approx(zeroed)
    assert trainer.run.summary()["latest"]["test/loss"] == trained
    trainer.save()
    assert trainer.fit(3).summary()["latest"]["valid/loss"] == pytest.approx(zeroed)
    assert not trainer.run.weights("latest")["2.weight"].any()


def test_a_switch_of_mode_is_no_edit(tmp_path):
    def adapted():
        torch.manual_seed(0)
        return nn.Sequential(loralib.Linear(4, 1, r=2))

    (trainer := trainer_for(tmp_path / "parts", adapted())).fit(2)
    trainer.model.eval()
    run, whole = trainer.fit(4), trainer_for(tmp_path / "whole", adapted()).fit(4)
    torch.testing.assert_close(run.weights("latest"), whole.weights("latest"), rtol=0, atol=0)
    assert run.events().empty


def in_stages(run_dir, kill_at=None, epochs=(2, 4, 6), factor=0.5):
    trainer = trainer_for(run_dir, plugins=[At(kill_at, die)], checkpoint_every="1 step")
    for stage, length in enumerate(epochs, 1):
        trainer.fit(length)
        trainer.model[0].weight.data *= factor if stage < 3 else 1
        trainer.config.optimizer.param_groups[0]["lr"] = 0.05 / (stage + 1)


@pytest.mark.parametrize("kill_at", [4, 7, 9, 11, 14, None])
def test_a_script_that_edits_between_stages_resumes_to_the_same_bits(tmp_path, kill_at):
    in_stages(tmp_path / "whole")
    finish(start(in_stages, tmp_path / "killed", kill_at))
    in_stages(tmp_path / "killed")
    killed, whole = (tl.Run.open(tmp_path / name).weights("latest") for name in ("killed", "whole"))
    torch.testing.assert_close(killed, whole, rtol=0, atol=0)


def test_a_script_in_stages_may_go_further_but_not_edit_otherwise(tmp_path):
    in_stages(tmp_path / "parts")
    with pytest.raises(tl.TrainlabError, match="edit is another one, in 0.weight"):
        in_stages(tmp_path / "parts", factor=0.25)
    for name in ("parts", "whole"):
        in_stages(tmp_path / name, epochs=(2, 4, 8))
    parts, whole = (tl.Run.open(tmp_path / name).weights("latest") for name in ("parts", "whole"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)


@pytest.mark.parametrize("way", ["copied", "loaded into a new model", "from another run"])
def test_weights_that_come_by_another_way_are_kept(tmp_path, way):
    run = (first := trainer_for(tmp_path / "run")).fit(2)
    if way == "from another run":
        model = trainer_for(tmp_path / "other").fit(1).load_weights(first.model)
    else:
        model = copy.deepcopy(first.model) if way == "copied" else network()
        model.load_state_dict(run.weights("latest"))
        EDITS["pruned"](trainer_for(tmp_path / "run", model))
    expected = plain_epoch(copy.deepcopy(model))
    torch.testing.assert_close(trainer_for(tmp_path / "run", model).fit(3).weights("latest"), expected)


def test_an_edit_is_not_healthy_until_it_has_trained(tmp_path):
    (trainer := trainer_for(tmp_path)).fit(2)
    trainer.model[0].weight.data.fill_(torch.nan)
    trainer.save()
    trainer.rollback()
    assert trainer.model[0].weight.isfinite().all()


def test_a_finished_run_refuses_other_first_weights_and_a_change_that_was_saved(tmp_path):
    trainer_for(tmp_path).fit(1)
    nn.init.ones_((model := network())[0].weight)
    with pytest.raises(tl.TrainlabError, match="began with other weights, in 0.weight"):
        trainer_for(tmp_path, model).fit(1)
    trainer_for(tmp_path, batch_size=8).save()
    with pytest.raises(tl.TrainlabError, match="batch_size, from 16 to 8"):
        trainer_for(tmp_path, batch_size=8).fit(1)
    assert trainer_for(tmp_path).fit(1).step == 3


class Cached(Dataset):
    def __init__(self, targets):
        self.targets, self.cache, self.visits, self.log = targets[:48].tolist(), {}, torch.zeros(48), []

    def __len__(self):
        return 48

    def __getitem__(self, index):
        self.visits[index] += 1
        self.log.append(index)
        return self.cache.setdefault(index, INPUTS[index]), torch.tensor(self.targets[index])


def test_one_corrected_label_is_refused_and_a_cache_is_not(tmp_path):
    (trainer := trainer_for(tmp_path, train=Cached(TARGETS))).fit(1)
    assert trainer.fit(1).events().empty and trainer_for(tmp_path, train=Cached(TARGETS)).fit(2).events().empty
    corrected = TARGETS.clone()
    corrected[5] += 1
    for options in ({}, {"allow_changes": ["train"]}):
        with pytest.raises(tl.TrainlabError, match="other values in targets"):
            trainer_for(tmp_path, train=Cached(corrected), **options).fit(2)
    assert trainer_for(tmp_path, train=Cached(corrected), allow_changes=["train"]).fit(3).epoch == 3


class Scale(tl.Plugin):
    def __init__(self, factor):
        self.factor = factor


@pytest.mark.parametrize(
    ("option", "first", "second"),
    [
        ("loss_fn", lambda output, target: (output - target).abs(), lambda output, target: (output - target).square()),
        ("metrics", {"gap": lambda output, target: output - target}, {"gap": lambda output, target: target - output}),
        ("collate_fn", None, lambda items: torch.utils.data.default_collate(items[::-1])),
        ("plugins", [Scale(1)], [Scale(2)]),
    ],
)
def test_a_finished_run_refuses_other_code(tmp_path, option, first, second):
    for _ in range(2):
        trainer_for(tmp_path, **{option: first}).fit(1)
    with pytest.raises(tl.TrainlabError, match=f"nothing left to train.*{option.removesuffix('_fn')}"):
        trainer_for(tmp_path, **{option: second}).fit(1)


def test_a_finished_run_refuses_another_seed(tmp_path):
    trainer_for(tmp_path).fit(1)
    model = network()
    torch.manual_seed(1)
    with pytest.raises(tl.TrainlabError, match="the seed, from 0 to 1"):
        trainer_for(tmp_path, model).fit(1)


def test_other_validation_data_starts_best_and_patience_afresh(tmp_path):
    earlier = trainer_for(tmp_path).fit(6).summary()
    harder = torch.cat([TARGETS[:48], TARGETS[48:] + 5])
    run = trainer_for(tmp_path, targets=harder, allow_changes=["valid"]).fit(9, patience=2)
    assert run.summary()["best_step"] > earlier["step"] and run.epoch == 9
    trainer_for(tmp_path, targets=harder, allow_changes=["valid"]).rollback(earlier["best_step"])
    assert run.summary()["best_step"] is None


def test_checkpoints_that_were_asked_for_stay(tmp_path):
    trainer_for(tmp_path, keep_last="all", checkpoint_every="1 step").fit(1)
    (trainer := trainer_for(tmp_path, checkpoint_every="1 step")).fit(steps=7)
    trainer.save()
    steps = trainer.fit(6).checkpoints()["step"].tolist()
    assert {0, 1, 2, 3, 7} <= {*steps} and 8 not in steps


def test_a_command_keeps_the_state_of_an_absent_plugin(tmp_path):
    average = trainer_for(tmp_path, ema=0.9).fit(2).weights("latest")
    (forgetful := trainer_for(tmp_path)).save()
    torch.testing.assert_close(forgetful.run.weights("latest"), average, rtol=0, atol=0)


def test_a_model_has_the_attributes_of_its_checkpoint(tmp_path):
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(4, 1)
            self.steps = 0

        def forward(self, inputs):
            self.steps += self.training
            return super().forward(inputs)

    run = trainer_for(tmp_path, Counting(), keep_last="all", checkpoint_every="1 epoch").fit(3)
    assert [run.model(step).steps for step in (0, 3, "latest")] == [0, 3, 9]
    assert run.load_weights(Counting(), 6).steps == 6
