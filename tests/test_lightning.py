"""LightningModules as they are written for Lightning, trained by Lightning and by trainlab."""

import pickle

import lightning
import pytest
import torch
import torchmetrics
from jobs import assert_same_run
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import trainlab as tl

pytestmark = pytest.mark.filterwarnings("ignore")
INPUTS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
LABELS = INPUTS[:, :3].argmax(1)


class Data(lightning.LightningDataModule):
    def __init__(self, inputs=INPUTS):
        super().__init__()
        self.inputs = inputs

    def setup(self, stage):
        self.parts = TensorDataset(self.inputs[:48], LABELS[:48]), TensorDataset(self.inputs[48:], LABELS[48:])

    def train_dataloader(self):
        return DataLoader(self.parts[0], 8)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 6)


def by_epoch(module, optimizer):
    return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]


def by_step(module, optimizer):
    cycle = lr_scheduler.OneCycleLR(optimizer, 0.1, module.trainer.estimated_stepping_batches)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


def every_other_epoch(module, optimizer):
    cosine = lr_scheduler.CosineAnnealingLR(optimizer, module.trainer.max_epochs)
    return [optimizer], [{"scheduler": cosine, "frequency": 2}]


def on_plateau(module, optimizer):
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0, threshold=0.5)
    return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_acc"}


class Classifier(lightning.LightningModule):
    def __init__(self, schedule=by_epoch, dropout=0.0, lr=0.05):
        super().__init__()
        self.save_hyperparameters(ignore="schedule")
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.ReLU(), nn.Linear(8, 3))
        self.train_acc, self.val_acc = (torchmetrics.Accuracy("multiclass", num_classes=3) for _ in range(2))
        self.schedule, self.margins = schedule, []

    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch > 0)

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0]) * (1 + 0.01 * self.global_step + 0.1 * batch_idx)
        self.train_acc(logits, batch[1])
        self.log_dict({"train_acc": self.train_acc, "size": logits.abs().mean()}, on_epoch=True, on_step=False)
        return {"loss": functional.cross_entropy(logits, batch[1])}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.net[4].bias.data.mul_(0.9)

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.val_acc(logits, batch[1])
        self.margins.append(logits.max().item() + batch_idx)
        self.log("val_loss", functional.cross_entropy(logits, batch[1]), prog_bar=True)
        self.log("val_acc", self.val_acc)

    def on_validation_epoch_end(self):
        self.log("val_top", max(self.margins))
        self.margins.clear()

    def configure_optimizers(self):
        return self.schedule(self, torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9))


@pytest.mark.parametrize("schedule", [by_epoch, by_step, every_other_epoch, on_plateau, lambda module, own: own])
def test_the_weights_and_the_logs_are_lightning_s(tmp_path, schedule):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    theirs = lightning.Trainer(max_epochs=4, gradient_clip_val=0.5, accelerator="cpu", **quiet)
    theirs.fit(wanted := Classifier(schedule), Data())
    module = Classifier(schedule)
    run = tl.Trainer(module, datamodule=Data(), clip_norm=0.5, run_dir=tmp_path, progress=False).fit(epochs=4)
    torch.testing.assert_close(module.state_dict(), wanted.state_dict())
    latest, logged = run.summary()["latest"], theirs.callback_metrics
    for name in ("valid/val_loss", "valid/val_acc", "valid/val_top", "train/train_acc"):
        assert latest[name] == pytest.approx(logged[name.partition("/")[2]].item(), rel=1e-5), name
    assert latest["valid/loss"] == pytest.approx(latest["valid/val_loss"])
    assert len(run.suspects()["mean_loss"].dropna()) == 64
    assert run.options["config"]["lr"] == 0.05


def test_it_resumes_and_forks_exactly_and_the_guard_names_a_sample(tmp_path):
    (inputs := INPUTS.clone())[13] = torch.nan

    def trainer(name):
        return tl.Trainer(Classifier(dropout=0.2), train=Data(inputs), run_dir=tmp_path / name, progress=False)

    whole = trainer("whole").fit(steps=20)
    assert whole.incident(1).samples == ["13"]
    (first := trainer("parts")).fit(steps=9)
    fork = first.fork(run_dir=tmp_path / "fork").fit(steps=20)
    torch.testing.assert_close(fork.weights("latest"), whole.weights("latest"), rtol=0, atol=0)
    trainer("first").fit(steps=6)
    trainer("first").advance(3)
    assert_same_run(trainer("first").fit(steps=20).path, whole.path)
    assert pickle.loads(pickle.dumps(first.model)).global_step == 0


def test_several_validation_loaders_are_told_apart(tmp_path):
    class Two(Classifier):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.margins.append(dataloader_idx)

    (data := Data()).setup("fit")
    loaders = {"train": data.train_dataloader(), "valid": [data.val_dataloader()] * 2}
    latest = tl.Trainer(Two(), **loaders, run_dir=tmp_path, progress=False).fit(epochs=1).summary()["latest"]
    assert (latest["valid/0/val_top"], latest["valid/1/val_top"]) == (0, 1)


def test_what_would_be_skipped_is_named_before_training():
    class Watching(Classifier):
        def on_after_backward(self):
            pass

    with pytest.warns(tl.TrainlabWarning, match="does not call Watching.on_after_backward"):
        tl.Trainer(manual := Watching(), train=Data())
    manual.automatic_optimization = False
    with pytest.raises(tl.TrainlabError, match="automatic_optimization"):
        tl.Trainer(manual, train=Data())
