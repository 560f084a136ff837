from doc_settings.common import write_pairs

write_pairs("data/noisy", "data/clean")
