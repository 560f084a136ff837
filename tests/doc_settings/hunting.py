from doc_settings.common import MyModel, parts, small_trainer
from torch import nn
from torch.utils.data import DataLoader

import lightning
import trainlab as tl

model, loss_fn, optimizer, train_set, _ = parts()
loader = DataLoader([(*item, f"{at}.wav") for at, item in enumerate(train_set)], 16)
run = small_trainer(broken=(3, 20, 41), batch_size=4, validate_every="250 steps").fit(steps=250)


def afterwards():
    assert Denoiser().training_step(next(iter(loader))).isfinite()
