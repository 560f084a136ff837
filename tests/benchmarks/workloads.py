"""The models and data that `bench_step.py` times."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainlab as tl
from trainlab.loop.objective.losses import as_loss

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass
class Workload:
    model: nn.Module
    loss_fn: Any
    data: Any
    batch_size: int
    precision: str = "fp32"
    optimizer: Any = None
    workers: int = 0
    collate_fn: Any = None
    valid: Any = None  # It is validated after each epoch.
    step: Any = None  # It yields (an optimizer's name, loss), and `optimizer` is then a dict.

    def __post_init__(self):
        self.model.to(DEVICE)
        self.optimizer = self.optimizer or torch.optim.Adam(self.model.parameters())
        self.optimizers = self.optimizer if self.step else {"": self.optimizer}

    def loader(self, data=None):
        options = {"num_workers": self.workers, "pin_memory": DEVICE.type == "cuda", "collate_fn": self.collate_fn}
        return DataLoader(data or self.data, self.batch_size, shuffle=data is None, **options)

    def loss(self, batch):
        """The loss of a batch that is on the device, as a plain loop computes it."""
        if self.loss_fn is None:
            return self.model(**batch).loss
        inputs, target = batch.values() if isinstance(batch, dict) else batch
        if self.precision == "bf16":
            with torch.autocast(DEVICE.type, torch.bfloat16):
                output = self.model(inputs).float()
        else:
            output = self.model(inputs)
        loss = self.loss_fn(output, target)
        return as_loss(loss).objective() if isinstance(loss, dict) else loss

    def losses(self, batch):
        return self.step(self.model, batch) if self.step else [("", self.loss(batch))]


def mlp(inputs=64, outputs=8):
    return nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, outputs))


def tensors(count=32_000):
    return TensorDataset(torch.randn(count, 64), torch.randn(count, 8))


def tiny_mlp():
    return Workload(mlp(), nn.MSELoss(), tensors(), 32)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + 0.1 * torch.randn_like(inputs), target


def noisy_items():
    return Workload(mlp(), nn.MSELoss(), Noisy(*tensors().tensors), 128)


def hugging_face():
    import datasets

    columns = dict(zip(("input", "target"), (column.numpy() for column in tensors().tensors), strict=True))
    return Workload(mlp(), nn.MSELoss(), datasets.Dataset.from_dict(columns).with_format("torch"), 32)


def padded(items):
    inputs, targets = zip(*items, strict=True)
    return nn.utils.rnn.pad_sequence(inputs, batch_first=True), torch.stack(targets)


def own_collate():
    items = [(torch.randn(length, 64), torch.randn(8)) for length in torch.randint(5, 20, (8000,)).tolist()]
    return Workload(
        nn.Sequential(mlp(), nn.AdaptiveAvgPool2d((1, 8)), nn.Flatten()), nn.MSELoss(), items, 32, collate_fn=padded
    )


def validated():
    return Workload(mlp(), nn.MSELoss(), tensors(16_000), 32, valid=tensors(3200))


def gan():
    def layers(*widths):
        pairs = itertools.pairwise(widths)
        blocks = [(nn.Conv1d(*pair, 5, padding=2), nn.LeakyReLU(0.1)) for pair in pairs]
        return nn.Sequential(*[*itertools.chain(*blocks)][:-1])

    def step(model, batch):
        fake = model["generator"](batch[0])
        yield "critic", (model["critic"](batch[1]) - 1).square().mean() + model["critic"](fake.detach()).square().mean()
        yield "generator", (model["critic"](fake) - 1).square().mean() + (fake - batch[1]).abs().mean()

    model = nn.ModuleDict({"generator": layers(8, *[16] * 8, 1), "critic": layers(1, *[16] * 4, 1)}).to(DEVICE)
    optimizers = {name: torch.optim.Adam(part.parameters(), 2e-4) for name, part in model.items()}
    data = Generated(torch.randn(64, 8, 256), torch.randn(64, 1, 256))
    return Workload(model, None, data, 16, optimizer=optimizers, step=step)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=256, n_positions=32, n_embd=32, n_layer=12, n_head=2, bos_token_id=0, eos_token_id=0)
    items = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(256, (4000, 32))]
    return Workload(GPT2LMHeadModel(config), None, items, 8)


def denoiser(workers=0):
    config = tl.recipe("denoise", metrics=[]).config
    return Workload(config.model, config.loss_fn, config.train, config.batch_size, "fp32", config.optimizer, workers)


class Generated(torch.utils.data.Dataset):
    """An ordinary dataset, whose samples are fetched one at a time."""

    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return self.inputs[index % len(self.inputs)], self.targets[index % len(self.inputs)]


def convolutions(width=16, frames=200, precision="fp32"):
    blocks = [(nn.Conv1d(width, width, 3, padding=1), nn.BatchNorm1d(width), nn.ReLU()) for _ in range(50)]
    model = nn.Sequential(*itertools.chain(*blocks), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, 10))
    data = Generated(torch.randn(64, width, frames), torch.randint(10, (64,)))
    return Workload(model, nn.CrossEntropyLoss(), data, 32, precision)


def transformer(width=64, frames=64, precision="fp32"):
    layer = nn.TransformerEncoderLayer(width, max(width // 64, 2), 4 * width, batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
    model = nn.Sequential(nn.Linear(80, width), encoder, nn.Linear(width, 80))
    return Workload(model, nn.L1Loss(), Generated(*torch.randn(2, 64, frames, 80)), 16, precision)


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lstm, self.head = nn.LSTM(80, width, 3, batch_first=True, dropout=0.1), nn.Linear(width, 80)

    def forward(self, inputs):
        return self.head(self.lstm(inputs)[0])


def lstm(width=512, frames=200):
    return Workload(Recurrent(width), nn.L1Loss(), Generated(*torch.randn(2, 64, frames, 80)), 32)
