import torch
from doc_settings.common import SPEECH, parts, points, small_trainer

import trainlab as tl

model, loss_fn, optimizer, train_set, _ = parts()
trainer, new_data = small_trainer(broken=[5]), points(20)


def afterwards():
    assert "5" in tl.read_exclusions("exclude.txt")
    calls = Calls(SPEECH[:1], SPEECH[:1], [""])
    assert len(calls[0]) == 2 and calls.sample_faults(0)
