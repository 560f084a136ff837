from doc_settings.common import SMALL_DENOISER, cap_runs, copy_speech, shrink_recipe

import trainlab as tl

cap_runs(2)
shrink_recipe("denoise", SMALL_DENOISER)
tl.recipe("denoise", run_dir="runs/denoise").fit()
copy_speech("memo.m4a")
