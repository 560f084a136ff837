"""A step trains what a plain loop trains, and records each loss under its own sample's name."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import trainlab as tl

SPLITS = [{"batch_size": 8}, {"batch_size": 4, "accumulate": 2}, {"batch_size": 3, "accumulate": 3}]


def trainer_for(run_dir, model, step, columns, optimizers=None, **options):
    optimizers = optimizers or torch.optim.SGD(model.parameters(), 0.1)
    options = {
        "train": columns and TensorDataset(*columns),
        "shuffle": False,
        "progress": False,
        "run_dir": run_dir,
    } | options
    return tl.Trainer(model, None, optimizers, train_step=step, **options)


# A step function's own backward passes


def adversarial(gan, fake):
    return (gan.critic(fake) - 1).square().mean()


def after_the_critic(gan, batch):
    fake = gan.generator(batch[0])
    yield "critic", gan.critic(fake).square().mean()  # This reaches the generator too, which must not learn from it.
    fake = gan.generator(batch[0])
    adversarial(gan, fake).backward(retain_graph=True)
    yield "generator", 0.1 * fake.square().mean()


def before_the_critic(gan, batch):
    fake = gan.generator(batch[0])
    fake.abs().mean().backward(retain_graph=True)
    yield "critic", gan.critic(fake.detach()).square().mean()
    yield "generator", 0.1 * fake.square().mean()


def only_logged(gan, batch):
    yield "critic", gan.critic(batch[0]).square().mean()
    (loss := adversarial(gan, gan.generator(batch[0]))).backward()
    yield "generator", loss.detach()


def critic_twice(gan, batch):
    yield "critic", gan.critic(batch[0]).square().mean()
    gan.critic.zero_grad()
    adversarial(gan, batch[0]).backward()
    yield "critic", gan.critic(batch[0]).abs().mean()


def gan_with_optimizers():
    torch.manual_seed(0)
    gan = nn.ModuleDict({"generator": nn.Linear(4, 4), "critic": nn.Linear(4, 1)})
    return gan, {name: torch.optim.SGD(part.parameters(), 0.1) for name, part in gan.items()}


@pytest.mark.parametrize("options", [*SPLITS, {"batch_size": 4, "accumulate": 2, "precision": "fp16"}])
@pytest.mark.parametrize("step", [after_the_critic, before_the_critic, only_logged, critic_twice])
def test_a_backward_inside_the_step_trains_as_in_a_plain_loop(tmp_path, step, options):
    (plain, optimizers), inputs = gan_with_optimizers(), torch.randn(8, 4)
    for name, loss in step(plain, [inputs]):
        if loss.requires_grad:
            loss.backward(inputs=[*plain[name].parameters()])
        optimizers[name].step()
    gan, optimizers = gan_with_optimizers()
    trainer_for(tmp_path, gan, step, [inputs], optimizers, **options).fit(steps=1)
    tolerance = 1e-3 if "precision" in options else 1e-6 if "accumulate" in options else 0
    torch.testing.assert_close(gan.state_dict(), plain.state_dict(), atol=tolerance, rtol=0)


def test_a_backward_that_reaches_a_later_optimizer_too_is_refused(tmp_path):
    def step(gan, batch):
        adversarial(gan, gan.generator(batch[0])).backward()
        yield "generator", gan.generator(batch[0]).square().mean()
        yield "critic", gan.critic(batch[0]).square().mean()

    gan, optimizers = gan_with_optimizers()
    with pytest.raises(tl.TrainlabError, match=r"backward\(inputs="):
        trainer_for(tmp_path, gan, step, [torch.randn(8, 4)], optimizers).fit(steps=1)


# Terms


def by_token(logits, labels):
    return tl.per_sample(nn.CrossEntropyLoss())(logits.transpose(1, 2), labels)


def with_own_backward(logits, labels):
    logits.square().mean().backward(retain_graph=True)
    return by_token(logits, labels)


TERMS = {
    "tokens and samples": lambda logits, labels: {"size": logits.square().mean(), "words": by_token(logits, labels)},
    "two sets of weights": lambda logits, labels: {
        "a": by_token(logits, labels),
        "b": by_token(logits, labels.flip(1).clamp(max=1).where(labels < 1, -100)),
    },
    "a sum and a mean": lambda logits, labels: {
        "sum": tl.Loss(logits.square().mean((1, 2)), summed=True),
        "mean": logits.abs().mean((1, 2)),
    },
    "nested": lambda logits, labels: {
        "loss": {"inner": {"words": by_token(logits, labels), "size": logits.square().mean()}, "constant": 1.0},
        "logged": logits.mean(),
    },
    "a value for each token": lambda logits, labels: {
        "tokens": logits[labels >= 0].square().mean(1),
        "size": logits.abs().mean((1, 2)),
    },
    "in some batches only": lambda logits, labels: (
        {"words": by_token(logits, labels)}
        | ({"last": by_token(logits[:, -1:], labels[:, -1:])} if (labels[:, -1] >= 0).any() else {})
    ),
    "a backward of its own": with_own_backward,
}


def tokens():
    torch.manual_seed(0)
    inputs, labels = torch.randn(8, 6, 4), torch.randint(3, (8, 6))
    labels[:4, 2:] = -100
    return nn.Linear(4, 3), inputs, labels


@pytest.mark.parametrize("terms", TERMS)
def test_each_term_is_normalised_over_the_whole_step(tmp_path, terms):
    def step(model, batch):
        return TERMS[terms](model(batch[0]), batch[1])

    first, *columns = tokens()
    outcomes = []
    for number, split in enumerate(SPLITS):
        run = trainer_for(tmp_path / str(number), model := copy.deepcopy(first), step, columns, **split).fit(steps=1)
        latest = run.summary()["latest"]
        outcomes.append([model.state_dict(), torch.tensor([latest["train/loss"], latest["train/grad_norm"]])])
    for outcome in outcomes[1:]:
        torch.testing.assert_close(outcome, outcomes[0], atol=1e-6, rtol=1e-6)


# Models that compute their own loss


class Checkpointed(nn.Linear):
    reduction = "mean"

    def loss(self, inputs, labels):
        return functional.cross_entropy(
            super().forward(inputs).flatten(0, 1), labels.flatten(), reduction=self.reduction
        )

    def forward(self, inputs, labels=None):
        return checkpoint(self.loss, inputs, labels, use_reentrant=False)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("options", SPLITS)
def test_a_loss_in_a_checkpointed_block_trains_as_in_a_plain_loop(tmp_path, options, reduction):
    (_, inputs, labels), model = tokens(), Checkpointed(4, 3)
    model.reduction = reduction
    plain = copy.deepcopy(model)
    alone = [plain(*pair).item() for pair in zip(inputs[:, None], labels[:, None], strict=True)]
    plain(inputs, labels).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    train = [{"inputs": row, "labels": row_labels} for row, row_labels in zip(inputs, labels, strict=True)]
    run = trainer_for(tmp_path, model, None, [], train=train, **options).fit(steps=1)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-6, rtol=0)
    assert run.sample_losses()["value"].tolist() == pytest.approx(alone, rel=1e-5)


# Whose loss it is


def by_length(model, batch):
    order = batch[1].argsort(descending=True, stable=True)
    return (model(batch[0][order]) - batch[2][order]).square()[:, 0]


def sorted_back(model, batch):
    return by_length(model, batch)[batch[1].argsort(descending=True, stable=True).argsort()]


@pytest.mark.filterwarnings("ignore:No loss is recorded")
@pytest.mark.parametrize("alike_at_first", [False, True])
@pytest.mark.parametrize("step", [by_length, sorted_back])
def test_a_step_that_sorts_its_batch_blames_no_other_sample(tmp_path, step, alike_at_first):
    torch.manual_seed(0)
    inputs, lengths = torch.randn(128, 4), torch.randperm(128)
    lengths[: 16 * alike_at_first] = 7
    targets = inputs[:, :1].clone()
    targets[100] += 30
    columns, model = [inputs, lengths, targets], nn.Linear(4, 1)
    options = {"batch_size": 16, "valid": TensorDataset(*(column[96:].clone() for column in columns))}
    trainer = trainer_for(tmp_path, model, step, columns, torch.optim.SGD(model.parameters(), 0.005), **options)
    losses = trainer.fit(epochs=2).sample_losses()
    blamed = {*losses[losses["value"] > 100][["set", "sample"]].itertuples(index=False, name=None)}
    assert blamed == ({("train", "100"), ("valid", "4")} if step is sorted_back else set())
    assert trainer.scan()["sample"][:2].tolist() in (["100", "valid/4"], ["valid/4", "100"])
