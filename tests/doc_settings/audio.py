from doc_settings.common import copy_speech, write_pairs

copy_speech("memo.m4a")
write_pairs("data/noisy", "data/clean")
