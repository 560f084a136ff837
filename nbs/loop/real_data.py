"""Spoken digits and transcripts from `data_samples`, a small model for each, and ways to show what happens to them."""

from contextlib import contextmanager

import plotly.graph_objects as go
import torch
from torch import nn

from trainlab.audio.io import read_audio
from trainlab.data.batches import Batch
from trainlab.errors import TrainlabError
from trainlab.samples import data_samples

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SPEAKERS = ["george", "jackson", "lucas", "nicolas", "theo", "yweweler"]


def power_of(name):
    """The power spectrogram of a recording such as "one/theo_00.flac": 129 frequencies, up to 4 kHz, by its frames."""
    samples = torch.from_numpy(read_audio(data_samples() / "digits" / name)[0])
    return torch.stft(samples, 256, 128, window=torch.hann_window(256), return_complex=True).abs().square()


def features_of(name):
    """A recording as 128 numbers: its standardised log power in 16 bands at 8 times."""
    coarse = nn.functional.adaptive_avg_pool2d(power_of(name)[None], (16, 8)).add(1e-8).log().flatten()
    return (coarse - coarse.mean()) / coarse.std()


class Digits(torch.utils.data.Dataset):
    """Six speakers saying ten digits, so 60 recordings to a take. An item is a recording's features and its digit."""

    def __init__(self, takes=(0,)):
        self.names = [f"{word}/{who}_{take:02}.flac" for take in takes for who in SPEAKERS for word in WORDS]
        self.inputs, self.labels = torch.stack([*map(features_of, self.names)]), torch.arange(len(self.names)) % 10

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]

    def sample_id(self, index):
        return self.names[index]

    def batch(self, indexes, part=0):
        """Some recordings as the loop holds them."""
        rows = list(indexes)
        return Batch([self.inputs[rows], self.labels[rows]], rows, part, [self.names[row] for row in rows])

    def batches(self, size, count):
        """`count` batches drawn at random, the same ones at every call."""
        generator = torch.Generator().manual_seed(0)
        return [self.batch(torch.randperm(len(self), generator=generator)[:size].tolist()) for _ in range(count)]


def classifier(*between):
    """Two linear layers for the digits, with any layers `between` them. It always starts from the same weights."""
    with torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(0)
        return nn.Sequential(nn.Linear(128, 32), *between, nn.ReLU(), nn.Linear(32, 10))


def plain_step(model, optimizer, batch):
    """One step of a plain PyTorch loop on a batch of digits."""
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(batch.data[0]), batch.data[1]).backward()
    optimizer.step()


def transcripts():
    """The words of the telephone prompts that have from 2 to 100 characters."""
    rows = (data_samples() / "prompts" / "transcripts.tsv").read_text("utf-8").splitlines()[1:]
    return [text for row in rows if 2 <= len(text := row.partition("\t")[2]) <= 100 and text.isascii()]


def tokens_of(texts):
    """Each text's character codes in a row, padded with zeros."""
    return nn.utils.rnn.pad_sequence([torch.tensor([*text.encode()]) for text in texts], batch_first=True)


def language_model(texts):
    """A table from a character to the log probabilities of the next one, made by counting the pairs in `texts`."""
    codes = torch.tensor([*" ".join(texts).encode()])
    counts = torch.bincount(128 * codes[:-1] + codes[1:], minlength=128**2).view(128, 128)
    return nn.Embedding.from_pretrained((counts + 0.01).log().log_softmax(1), freeze=False)


def plot(title, x_title, y_title, curves, mode="lines", **layout):
    """A figure with a trace for each of `curves`: a dict from x to y, or a list of values for x = 1, 2, ..."""
    curves = {name: one if isinstance(one, dict) else dict(enumerate(one, 1)) for name, one in curves.items()}
    traces = [go.Scatter(x=[*one], y=[*one.values()], name=name, mode=mode) for name, one in curves.items()]
    return go.Figure(traces).update_layout(title=title, xaxis_title=x_title, yaxis_title=y_title, **layout)


@contextmanager
def printing_the_error():
    """Run a block that trainlab must refuse, and print what the user is told."""
    try:
        yield
    except TrainlabError as error:
        print(error)
    else:
        raise AssertionError("The block raised nothing.")
