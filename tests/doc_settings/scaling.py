from doc_settings.common import small_trainer

import trainlab as tl

job = small_trainer(run_dir="runs/big")
job.start(minutes=1)


def afterwards():
    assert job.wait(60).status == "stopped"
