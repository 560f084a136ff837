from doc_settings.common import parts

import trainlab as tl

model, loss_fn, optimizer, train_set, valid_set = parts()


def afterwards():
    assert len(worst_clips(run)) == 10
    assert (run.path / "plots" / "losses.svg").exists()
