import contextlib
import os
from pathlib import Path

from doc_settings.common import SMALL_DENOISER, cap_runs, parts, shrink_recipe
from standins import KEY, WandBServer
from test_trackers import WAIT, serving

import trainlab as tl

servers = contextlib.ExitStack()
server = servers.enter_context(serving(WandBServer(), Path.cwd()))
os.environ.update(WANDB_API_KEY=KEY, WANDB_BASE_URL=server.url)
sweep_id = "us/tuning/s1"
server.trials.append(("trial", {"optimizer.lr": 0.001}))

model, loss_fn, optimizer, train_set, _ = parts()
cap_runs(2)
shrink_recipe("denoise", SMALL_DENOISER | {"wandb.suspects": 0, "wandb.wait": WAIT})


def afterwards():
    with servers:
        assert len(server.runs) == 2 and server.rows("trial")  # the agent hides what a trial raises
