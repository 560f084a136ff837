"""Planted faults are named in the layers, healthy models raise no alarm, and measuring changes no bit."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import trainlab as tl

INPUTS = torch.randn(256, 16, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(INPUTS, INPUTS[:, :1] * INPUTS[:, 1:2])


def stack(depth, activation):
    torch.manual_seed(0)
    return nn.Sequential(*(one for _ in range(depth) for one in (nn.Linear(16, 16), activation())), nn.Linear(16, 1))


def trained(run_dir, model, steps=70, optimizer=None, loss_fn=None, **options):
    options = {"train": DATA, "batch_size": 32, "run_dir": run_dir, "progress": False} | options
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-3)
    return tl.Trainer(model, loss_fn or nn.MSELoss(), optimizer, **options).fit(steps=steps)


def found(run, **when):
    return {finding.kind: finding.layers for finding in run.layer_findings(**when)}


def test_a_vanishing_gradient(tmp_path):
    assert found(trained(tmp_path, stack(10, nn.Sigmoid), 16))["vanishing gradient"][0] == "0"


def test_a_dead_relu(tmp_path):
    nn.init.constant_((model := stack(3, nn.ReLU))[2].bias, -10)
    assert found(trained(tmp_path, model)) == {"dead units": ["3"]}


def test_a_layer_left_out_of_the_optimizer(tmp_path):
    model = stack(2, nn.ReLU)
    optimizer = torch.optim.Adam([*model[0].parameters(), *model[4].parameters()])
    assert found(trained(tmp_path, model, optimizer=optimizer)) == {"left out": ["2"]}


def test_divergence_shows_before_the_nan(tmp_path):
    model = stack(0, nn.ReLU)
    with pytest.warns(tl.TrainlabWarning, match="Training stopped"):
        run = trained(tmp_path, model, 5000, torch.optim.SGD(model.parameters(), 0.75))
    assert "non-finite" in run.incidents()["kind"].iloc[-1]
    assert "diverging" in found(run, step=run.step // 2)


class Tokens(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.body, self.last = nn.Linear(4, 32), body, nn.Linear(32, 1)

    def forward(self, inputs):
        hidden = self.body(self.first(inputs.view(-1, 4, 4)))
        return self.last((hidden[0] if isinstance(hidden, tuple) else hidden).mean(1))


class Checkpointed(nn.Sequential):
    def forward(self, inputs):
        return checkpoint(super().forward, inputs, use_reentrant=False)


class Bert(transformers.BertModel):
    def forward(self, hidden):
        return super().forward(inputs_embeds=hidden).last_hidden_state


class ResNet(transformers.ResNetForImageClassification):
    def forward(self, inputs):
        return super().forward(inputs.view(-1, 1, 4, 4).repeat(1, 3, 8, 8)).logits


SMALL = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 2}
HEALTHY = {
    "mlp": lambda: stack(3, lambda: nn.ReLU(inplace=True)),
    "gru": lambda: Tokens(nn.GRU(32, 32, 2, batch_first=True)),
    "encoder": lambda: Tokens(nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 3)),
    "checkpointed": lambda: Tokens(Checkpointed(nn.Linear(32, 32), nn.Dropout(), nn.GELU())),
    "bert": lambda: Tokens(Bert(transformers.BertConfig(**SMALL))),
    "resnet": lambda: ResNet(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2], num_labels=1)
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_keeps_its_bits_and_raises_no_alarm(tmp_path, name):
    runs = []
    for every in ("5 steps", None):
        torch.manual_seed(0)
        runs.append(trained(tmp_path / str(every), HEALTHY[name](), 40, layers_every=every, valid=DATA))
    torch.testing.assert_close(runs[0].weights("latest"), runs[1].weights("latest"), atol=0, rtol=0)
    assert runs[0].history().equals(runs[1].history())
    assert runs[0].layers()["activation"].notna().any() and found(runs[0]) == {}


def test_a_resumed_run_has_the_same_measurements(tmp_path):
    trained(tmp_path / "parts", stack(2, nn.Tanh), 13, layers_every="4 steps")
    parts, whole = (
        trained(tmp_path / name, stack(2, nn.Tanh), 30, layers_every="4 steps") for name in ("parts", "whole")
    )
    assert parts.layers().equals(whole.layers()) and whole.layers()["step"].max() == 28
