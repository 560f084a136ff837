from doc_settings.common import small_trainer

run = small_trainer().fit(steps=4)
