import torch
from doc_settings.common import MyModel, cap_runs, parts

import trainlab as tl

_, loss_fn, _, train_set, valid_set = parts()
cap_runs(2)


def afterwards():
    assert {*sweep.trials()["status"], *search.trials()["status"]} <= {"finished", "pruned"}
