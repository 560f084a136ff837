"""A text classifier as people write one: dict batches, padding, a DataLoader, and a model that gives its own loss."""

from dataclasses import dataclass

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

import trainlab as tl


def texts(count):
    """The label says whether token 1 occurs."""
    chance = torch.Generator().manual_seed(count)
    tokens = [torch.randint(1, 7, (2 + index % 4,), generator=chance) for index in range(count)]
    return [{"ids": ids, "labels": int(1 in ids)} for ids in tokens]


def padded(items):
    ids = nn.utils.rnn.pad_sequence([item["ids"] for item in items], batch_first=True)
    return {"ids": ids, "labels": torch.tensor([item["labels"] for item in items])}


@dataclass
class Output:
    loss: torch.Tensor | None
    logits: torch.Tensor


class Classifier(nn.Module):
    def __init__(self, as_dict=True):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head, self.as_dict = nn.Embedding(7, 8, 0), nn.Sequential(nn.Linear(8, 2)), as_dict

    def forward(self, ids, labels=None):
        logits = self.head(self.words(ids).sum(1) / (ids > 0).sum(1, keepdim=True))
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        if not self.as_dict:
            return Output(loss, logits)
        return {"logits": logits} if loss is None else {"loss": loss, "logits": logits}


def trainer_for(run_dir, model=None, train=None, **options):
    model, loader = model or Classifier(), DataLoader(train or texts(96), 8, shuffle=True, collate_fn=padded)
    optimizer = torch.optim.AdamW(model.parameters())
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, epochs=6, steps_per_epoch=12)
    accuracy = {"accuracy": torchmetrics.Accuracy("multiclass", num_classes=2)}
    options = {"train": loader, "valid": texts(40), "scheduler": cycle, "metrics": accuracy} | options
    return tl.Trainer(model, None, optimizer, run_dir=run_dir, progress=False, device="cpu", **options)


@pytest.mark.parametrize(("as_dict", "options"), [(True, {}), (False, {"target_key": "labels"})])
def test_it_learns(tmp_path, as_dict, options):
    assert trainer_for(tmp_path, Classifier(as_dict), **options).fit(6).summary()["latest"]["valid/accuracy"] > 0.9


def test_it_predicts_and_exports_without_labels(tmp_path):
    (trainer := trainer_for(tmp_path)).fit(1)
    logits = trainer.predict(texts(40), checkpoint="best")["logits"]
    exported = tl.Exported(trainer.export())
    torch.testing.assert_close(torch.tensor(exported(padded(texts(40))["ids"])), logits)


def test_an_empty_text_does_not_end_the_sweep(tmp_path):
    train = [*texts(23), {"ids": torch.zeros(1, dtype=torch.int64), "labels": 0}]
    sweep = trainer_for(tmp_path, train=train).find_lr(steps=40)
    assert len(sweep.table) > 25 and 1e-3 < sweep.suggestion < 10


def test_mistakes_are_named(tmp_path):
    with pytest.raises(tl.TrainlabError, match="OneCycleLR ends at step 72, and this would train to step 84"):
        trainer_for(tmp_path).fit(7)
    with pytest.raises(tl.TrainlabError, match=r"the model gave shape \(32, 2\), not a loss"):
        trainer_for(tmp_path, valid=[{"ids": torch.ones(3, dtype=torch.int64)}] * 32, collate_fn=tl.pad_collate).fit(1)
    with pytest.raises(TypeError, match="target_key"):
        trainer_for(tmp_path, valid=[{"ids": torch.ones(3), "label": 1}], collate_fn=tl.pad_collate).fit(1)
