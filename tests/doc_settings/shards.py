import contextlib
from pathlib import Path

import torch
from doc_settings.common import cap_runs
from test_remote_shards import bucket, without_ranges
from torch import nn

import trainlab as tl

cats = [{"__key__": f"cat_{at:04}", "png": torch.rand(3, 8, 8), "cls": at % 2} for at in range(50)]
urls = [f"shards/train-{at:03}.tar" for at in range(10)]
for at, url in enumerate(urls):
    tl.write_shards(cats[at::10], url)
tl.write_shards(cats, "shards/all.tar.gz")
model = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
optimizer = torch.optim.Adam(model.parameters())
cap_runs(2)

servers = contextlib.ExitStack()
server = servers.enter_context(without_ranges(Path("shards").resolve())).rstrip("/")
servers.enter_context(bucket(Path("shards")))


def afterwards():
    with servers:
        assert len(list(stream)) == len(list(data)) == 50
