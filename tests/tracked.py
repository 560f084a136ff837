"""A small audio run for the trackers' tests, and readers of what the real clients write."""

import json
import os
import struct
import zipfile
from pathlib import Path

import torch
from torch import nn

import trainlab as tl

RATE = 8000


class Tones:
    """Noisy tones. With `fault`, one input is NaN."""

    def __init__(self, size, fault=False):
        self.size, self.fault = size, fault

    def __len__(self):
        return self.size

    def sample_id(self, index):
        return f"take {index}.wav"

    def clean(self, index):
        return 0.5 * torch.sin(torch.arange(400) * (index + 1) / 20)[None]

    def __getitem__(self, index):
        noise = torch.nan if self.fault and index == 5 else 0.1
        return self.clean(index) + noise * torch.randn(1, 400), self.clean(index)


class Picture(tl.Plugin):
    def on_preview(self, training):
        if training.writer:
            training.writer.preview("filter", {"weights": tl.image_media(torch.eye(4))})


def tones(run_dir=None, fault=False, lr=0.05, plugins=(), **options):
    """Four steps an epoch."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(1, 4, 5, padding=2), nn.Dropout(0.1), nn.Conv1d(4, 1, 1))
    defaults = {"batch_size": 4, "sample_rate": RATE, "previews": 1, "checkpoint_every": "4 steps", "progress": False}
    data = {"train": Tones(16, fault), "valid": Tones(3), "plugins": [Picture(), *plugins], "keep_last": "all"}
    optimizer = torch.optim.Adam(model.parameters(), lr)
    return tl.Trainer(model, nn.MSELoss(), optimizer, run_dir=run_dir, **defaults | data | options)


def points(run, branch=None):
    """A run's history as sorted (branch, step, name, value)."""
    return sorted(map(tuple, run.history(branch=branch)[["branch", "step", "name", "value"]].values.tolist()))


def wandb_points(rows):
    """The same for W&B's rows."""
    numbers = ((row, name) for row in rows for name in row if "/" in name and not isinstance(row[name], dict))
    return sorted((row["branch"], row["step"], name, row[name]) for row, name in numbers)


def wandb_records(file):
    """The records of an offline log: pieces with a 7-byte head, in blocks of 32 KiB, after the file's own head."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = Path(file).read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) < 7:
            at += left
        _, size, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(whole)
            whole = b""


def wandb_row(record):
    row = {}
    for item in record.history.item:
        *outer, last = item.nested_key or [item.key]
        place = row
        for name in outer:
            place = place.setdefault(name, {})
        place[last] = json.loads(item.value_json)
    return row


def comet_archives(run):
    """Each archive, oldest first, with its description and its messages."""
    for file in sorted((run.path / "trackers/comet").glob("*.zip"), key=os.path.getmtime):
        with zipfile.ZipFile(file) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        messages = [json.loads(line)["payload"] for line in files["messages.json"].splitlines()]
        yield files, json.loads(files["experiment.json"]), messages
