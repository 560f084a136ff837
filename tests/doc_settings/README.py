import torch
from doc_settings.common import SMALL_DENOISER, cap_runs, parts, shrink_recipe
from torch import nn

import trainlab as tl

model, loss_fn, optimizer, train_set, valid_set = parts()
cap_runs(4)
shrink_recipe("denoise", SMALL_DENOISER)


def afterwards():
    assert trainer.wait().status == "finished"
