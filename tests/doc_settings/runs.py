from doc_settings.common import MyModel, small_trainer

import trainlab as tl

small_trainer(run_dir="runs/first").fit(epochs=1)
