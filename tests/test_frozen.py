"""Frozen weights are not copied, and are still saved, loaded and averaged rightly."""

import copy
from unittest import mock

import pytest
import torch
from jobs import At, assert_same_run
from torch import nn

import trainlab as tl
from trainlab.store import state

DATA = [(torch.tensor(index), torch.full((1,), float(index))) for index in range(4)]


def trainer_for(run_dir, rows=2**15, unfreeze_at=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(rows, 16).requires_grad_(False), nn.Linear(16, 1))
    model.register_buffer("constant", torch.randn(rows, 16))
    options |= {"train": DATA, "batch_size": 4, "ema": 0.5, "checkpoint_every": "1 step", "progress": False}
    options["plugins"] = [At(unfreeze_at, model.requires_grad_)]
    return tl.Trainer(model, nn.MSELoss(), torch.optim.SGD(model.parameters(), 0.05), run_dir=run_dir, **options)


def test_checkpoints_resumes_and_rollbacks_copy_nothing_large(tmp_path):
    with mock.patch.object(state, "_with_side", wraps=state._with_side) as copied:
        trainer_for(tmp_path).fit(2)
        (trainer := trainer_for(tmp_path)).fit(3)
        trainer.rollback(2)
    assert 0 < max(call.args[0].nbytes for call in copied.mock_calls) < 2**16
    assert len([*tmp_path.glob("checkpoints/frozen/*")]) == 1
    torch.testing.assert_close(trainer.run.weights("latest", averaged=False), trainer.model.state_dict())


def test_the_average_of_an_unfrozen_weight_starts_from_its_frozen_value(tmp_path):
    trainer = trainer_for(tmp_path / "whole", rows=4, unfreeze_at=2)
    plain, average = copy.deepcopy(trainer.model), None
    optimizer, (inputs, targets) = torch.optim.SGD(plain.parameters(), 0.05), torch.utils.data.default_collate(DATA)
    for updates in range(5):
        plain[0].requires_grad_(updates >= 2)
        optimizer.zero_grad()
        nn.functional.mse_loss(plain(inputs), targets).backward()
        optimizer.step()
        weight, decay = plain[0].weight.detach().clone(), (1 + updates) / (10 + updates)
        average = weight if average is None else decay * average + (1 - decay) * weight
    torch.testing.assert_close(trainer.fit(5).weights("latest")["0.weight"], average)
    for steps in (2, 3, 5):
        trainer_for(tmp_path / "parts", rows=4, unfreeze_at=2).fit(steps)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


class Tagged(torch.Tensor):
    pass


def test_a_subclass_must_be_one_that_torch_will_load(tmp_path):
    def fit(run_dir, epochs):
        trainer = trainer_for(run_dir, rows=4)
        trainer.model.constant = trainer.model.constant.as_subclass(Tagged)
        return trainer.fit(epochs)

    with pytest.raises(tl.TrainlabError, match=r"add_safe_globals\(\[test_frozen.Tagged\]\)"):
        fit(tmp_path / "refused", 1)
    with torch.serialization.safe_globals([Tagged]):
        fit(tmp_path / "run", 1)
        assert type(fit(tmp_path / "run", 2).weights()["constant"]) is Tagged
