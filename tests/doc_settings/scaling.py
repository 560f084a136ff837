from doc_settings.common import small_trainer

import trainlab as tl

job = small_trainer(run_dir="runs/big")
job.start()


def afterwards():
    assert job.wait(300).status == "stopped"
