from doc_settings.common import write_pairs

import trainlab as tl

write_pairs("denoised", "clean", count=2)
clean = target = tl.audio.read_audio("clean/0.wav")[0]
estimate = output = tl.audio.read_audio("denoised/0.wav")[0]
