from doc_settings.common import SMALL_DENOISER, cap_runs, shrink_recipe

import trainlab as tl

cap_runs(2)
shrink_recipe("denoise", SMALL_DENOISER)


def afterwards():
    trainer.wait()
