"""Copies of a recording as they come about in real datasets."""

import io

import av
import numpy as np
import soundfile

from trainlab.audio import resample


def mp3(clip, rate, rng):
    file = io.BytesIO()
    with av.open(file, "w", format="mp3") as container:
        stream = container.add_stream(
            "libmp3lame", rate=rate, layout="mono", bit_rate=int(rng.choice([24, 32, 64])) * 1000
        )
        frame = av.AudioFrame.from_ndarray(clip[None].astype(np.float32), format="fltp", layout="mono")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    with av.open(io.BytesIO(file.getvalue()), format="mp3") as container:
        return np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)]), rate


def opus(clip, rate, rng):
    file, level = io.BytesIO(), rng.choice([0.96, 0.93, 0.85])  # about 16, 24 and 44 kbit/s
    soundfile.write(file, resample(clip, rate, 16000), 16000, "OPUS", format="OGG", compression_level=level)
    return soundfile.read(io.BytesIO(file.getvalue()), dtype="float32")


def resampled(clip, rate, rng):
    return resample(clip, rate, other := int(rng.choice([8000, 11025, 22050, 44100]))), other


def gain(clip, rate, rng):
    return clip * rng.uniform(0.1, 0.95) / np.abs(clip).max(), rate


def trimmed(clip, rate, rng):
    start, end = (rng.uniform(0, 0.15, 2) * len(clip)).astype(int)
    return clip[start : len(clip) - end], rate


def padded(clip, rate, rng):
    return np.pad(clip, rng.integers(0, rate, 2)), rate


def noisy(clip, rate, rng):
    return clip + clip.std() * 10 ** (-rng.uniform(20, 35) / 20) * rng.normal(size=len(clip)).astype(np.float32), rate


def several(clip, rate, rng):
    for change in (trimmed, gain, noisy, (mp3, opus)[rng.integers(2)]):
        clip, rate = change(clip, rate, rng)
    return clip, rate


CHANGES = (mp3, opus, resampled, gain, trimmed, padded, noisy, several)
