"""Small networks that between them use cuDNN's convolutions and recurrent layers, fused attention and cuFFT."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import trainlab as tl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FRAMES, WIDTH, CLASSES = 24, 16, 3
PRECISIONS = ["fp32", "bf16", pytest.param("fp16", marks=pytest.mark.gpus(1))]  # Few CPUs have kernels for fp16.


class Convolutional(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        stem = [nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(dropout)]
        self.body, self.head = nn.Sequential(*stem, nn.Conv2d(8, 8, 3)), nn.Linear(8, CLASSES)

    def forward(self, inputs):
        return self.head(self.body(inputs[:, None]).mean((2, 3)))


class Recurrent(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.lstm, self.head = nn.LSTM(WIDTH, 16, 2, batch_first=True, dropout=dropout), nn.Linear(16, CLASSES)

    def forward(self, inputs):
        return self.head(self.lstm(inputs)[0].mean(1))


class Attending(nn.Module):
    """Its layer is computed a second time in the backward pass."""

    def __init__(self, dropout):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout, batch_first=True)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, inputs):
        return self.head(checkpoint(self.layer, inputs, use_reentrant=False).mean(1))


class Spectral(nn.Module):
    """Silence gives it a finite loss and a NaN gradient."""

    def __init__(self, dropout):
        super().__init__()
        self.gain, self.head = (
            nn.Parameter(torch.ones(WIDTH)),
            nn.Sequential(nn.Dropout(dropout), nn.Linear(9, CLASSES)),
        )

    def forward(self, inputs):
        spectrum = torch.fft.rfft(inputs * self.gain)
        return self.head((spectrum.real**2 + spectrum.imag**2).sqrt().mean(1))


NETWORKS = [Convolutional, Recurrent, Attending, Spectral]


def clips(size=48):
    """Each clip's class shows in the level of one of its columns."""
    labels = torch.arange(size) % CLASSES
    inputs = torch.randn(size, FRAMES, WIDTH, generator=torch.Generator().manual_seed(size))
    inputs[torch.arange(size), :, labels] += 2
    return TensorDataset(inputs, labels)


def built(network, dropout=0.0):
    torch.manual_seed(0)
    return network(dropout)


def trainer_of(model, run_dir, loss_fn=None, lr=0.05, **options):
    """Plain SGD, since Adam would turn rounding errors into whole steps."""
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr, momentum=0.9)
    defaults = {"train": clips(), "batch_size": 8, "device": DEVICE, "run_dir": run_dir, "progress": False}
    loss_fn = loss_fn or (None if "train_step" in options else nn.CrossEntropyLoss())
    return tl.Trainer(model, loss_fn, optimizer, **defaults | options)


def assert_same_weights(*run_dirs):
    torch.testing.assert_close(*(tl.Run(run_dir).weights("latest") for run_dir in run_dirs), atol=0, rtol=0)
