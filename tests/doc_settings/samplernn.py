import trainlab as tl

music = tl.audio.find_audio(tl.data_samples() / "music")[0]
samples, rate = tl.audio.read_audio(tl.data_samples() / "music" / music, start=160_000, frames=96_000)
tl.audio.write_audio("take.flac", samples, rate)
small = {"data.path": "take.flac", "data.sample_rate": 8000, "model.hidden": 8, "generate.count": 0, "batch_size": 2}
tl.recipe("samplernn", small, steps=2, run_dir="runs/rag").fit()
