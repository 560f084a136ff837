"""Noisy and clean pairs of the sample speech, and faults to plant among them."""

import functools
from pathlib import Path

import numpy as np
from scipy.signal import butter, fftconvolve, istft, sosfiltfilt, stft

from trainlab.audio import find_audio, read_audio, resample, write_audio
from trainlab.samples import data_samples

RATE = 16000


@functools.cache
def recordings(kind):
    folder = data_samples() / kind
    return [read_audio(folder / name)[0] for name in find_audio(folder)]


def stretch(rng, kind, length):
    clips = recordings(kind)
    clip = clips[rng.integers(len(clips))]
    return np.resize(np.roll(clip, -rng.integers(max(len(clip) - length, 1))), length)


def beside(signal, added, decibels):
    """`added`, scaled to lie `decibels` below `signal`."""
    return added * signal.std() / (added.std() + 1e-9) * 10 ** (-decibels / 20)


def in_room(rng, clean):
    """Speech in a room with a reverberation time of 0.2 to 0.9 s and a direct-to-reverberant ratio of -6 to 12 dB."""
    time = np.arange(RATE // 2) / RATE
    tail = rng.normal(size=len(time)) * 10 ** (-3 * time / rng.uniform(0.2, 0.9)) * (time > rng.uniform(0.0005, 0.01))
    response = tail / np.linalg.norm(tail) * 10 ** (-rng.uniform(-6, 12) / 20) + (time == 0)
    return fftconvolve(clean, response / np.linalg.norm(response))[: len(clean)]


def sound_pair(rng, reverberant=0.0, snr=(0, 20), level=(-38, -22)):
    """Two to three seconds of speech at `level` dB below full scale, and the same with noise."""
    clean = stretch(rng, "speech", int(rng.integers(2 * RATE, 3 * RATE)))
    clean = clean / clean.std() * 10 ** (rng.uniform(*level) / 20)
    heard = in_room(rng, clean) if rng.random() < reverberant else clean
    noisy = heard + beside(clean, stretch(rng, "noise", len(clean)), rng.uniform(*snr))
    scale = max(1, np.abs(noisy).max(), np.abs(clean).max())
    return noisy / scale, clean / scale


def either(rng, *choices):
    return choices[rng.integers(len(choices))]


def within(rng, clean, shortest, longest):
    """A mask of a random stretch, whose length is a share of the clip's."""
    length = int(len(clean) * rng.uniform(shortest, longest))
    offsets = np.arange(len(clean)) - rng.integers(len(clean) - length)
    return (offsets >= 0) & (offsets < length)


def filtered(clean, kind, hertz, order=4):
    return sosfiltfilt(butter(order, hertz, kind, fs=RATE, output="sos"), clean)


def shifted(clean, samples):
    return np.pad(clean, abs(samples))[abs(samples) - samples :][: len(clean)]


def limited(clean, share):
    return clean.clip(-share * np.abs(clean).max(), share * np.abs(clean).max())


# Each fault takes a generator, the input x and the target y, and gives both back.
LISTED = {
    "another file's target": lambda rng, x, y: (x, beside(y, stretch(rng, "speech", len(y)), 0)),
    "20-100 ms offset": lambda rng, x, y: (x, shifted(y, either(rng, -1, 1) * int(rng.integers(320, 1601)))),
    "sides exchanged": lambda rng, x, y: (y, x),
    "clipped target": lambda rng, x, y: (x, limited(y, rng.uniform(0.1, 0.4))),
    "silent target": lambda rng, x, y: (x, 0 * y),
    "inverted polarity": lambda rng, x, y: (x, -y),
    "30x gain": lambda rng, x, y: either(rng, (30 * x, y), (x, 30 * y), (30 * x, 30 * y)),
    "target equal to input": lambda rng, x, y: (x, x),
    "wrong rate": lambda rng, x, y: (x, np.resize(resample(y, RATE, either(rng, 8000, 22050, 44100)), len(y))),
    "a NaN": lambda rng, x, y: (np.where(np.arange(len(x)) == rng.integers(len(x)), np.nan, x), y),
}
# The general measurements were developed on these.
DEVELOPED = {
    "noisy target": lambda rng, x, y: (x, y + beside(y, stretch(rng, "noise", len(y)), rng.uniform(5, 20))),
    "half-denoised target": lambda rng, x, y: (x, y + rng.uniform(0.3, 0.6) * (x - y)),
    "gap in target": lambda rng, x, y: (x, y * ~within(rng, y, 0.1, 0.4)),
    "target ends early": lambda rng, x, y: (x, y * (np.arange(len(y)) < len(y) * rng.uniform(0.4, 0.7))),
    "part of another target": lambda rng, x, y: (
        x,
        np.where(within(rng, y, 0.2, 0.5), beside(y, stretch(rng, "speech", len(y)), 0), y),
    ),
    "low-passed target": lambda rng, x, y: (x, filtered(y, "low", rng.uniform(800, 3500))),
    "target at another level": lambda rng, x, y: (x, y * either(rng, 0.1, 0.4, 2.5)),
    "reversed target": lambda rng, x, y: (x, y[::-1]),
    "input without speech": lambda rng, x, y: (x - y, y),
    "reverberant target": lambda rng, x, y: (x, in_room(rng, y)),
}


def stuttering(rng, clean):
    size = int(rng.integers(800, 2400))
    return np.where(
        within(rng, clean, 0.2, 0.4), np.resize(clean[np.abs(clean[:-size]).argmax() :][:size], len(clean)), clean
    )


def shuffled(rng, clean):
    pieces, first = np.array_split(clean, 6), rng.integers(5)
    pieces[first], pieces[first + 1] = pieces[first + 1], pieces[first]
    return np.concatenate(pieces)


def gated(rng, clean):
    spectrum = stft(clean, nperseg=512)[2]
    kept = np.abs(spectrum) > np.quantile(np.abs(spectrum), rng.uniform(0.85, 0.97))
    return istft(spectrum * kept, nperseg=512)[1][: len(clean)]


def crushed(clean, steps):
    return np.rint(clean / np.abs(clean).max() * steps) / steps * np.abs(clean).max()


def wave(clean, hertz):
    return np.sin(2 * np.pi * hertz * np.arange(len(clean)) / RATE)


# These are held out: no measurement, rule or tolerance was chosen by looking at them. Keep it so.
HELD_OUT = {
    "echo in target": lambda rng, x, y: (x, y + rng.uniform(0.3, 0.7) * shifted(y, int(rng.integers(800, 4000)))),
    "second voice in target": lambda rng, x, y: (x, y + beside(y, stretch(rng, "speech", len(y)), rng.uniform(3, 15))),
    "music in target": lambda rng, x, y: (x, y + beside(y, stretch(rng, "music", len(y)), rng.uniform(5, 15))),
    "hum in target": lambda rng, x, y: (x, y + beside(y, wave(y, either(rng, 50, 60, 120)), rng.uniform(0, 10))),
    "clicks in target": lambda rng, x, y: (x, y + np.abs(y).max() * (rng.random(len(y)) < 2e-4)),
    "target in few bits": lambda rng, x, y: (x, crushed(y, either(rng, 4, 8, 16))),
    "overdriven target": lambda rng, x, y: (x, beside(y, np.tanh(y / y.std() * rng.uniform(0.5, 2)), 0)),
    "tremolo in target": lambda rng, x, y: (x, y * (1 + rng.uniform(0.4, 0.9) * wave(y, rng.uniform(1, 8)))),
    "fading target": lambda rng, x, y: (x, y * np.linspace(1, 0, len(y))),
    "notch in target": lambda rng, x, y: (x, filtered(y, "bandstop", np.array([1, 2]) * rng.uniform(300, 1500))),
    "over-gated target": lambda rng, x, y: (x, gated(rng, y)),
    "stuttering target": lambda rng, x, y: (x, stuttering(rng, y)),
    "target out of order": lambda rng, x, y: (x, shuffled(rng, y)),
    "clock drift": lambda rng, x, y: (x, np.resize(resample(y, RATE, RATE * rng.uniform(1.0005, 1.005)), len(y))),
    "target is the noise": lambda rng, x, y: (x, x - y),
    "packets lost from input": lambda rng, x, y: (x * np.resize(np.repeat(rng.random(200) > 0.15, 320), len(x)), y),
    "both sides backwards": lambda rng, x, y: (x[::-1], y[::-1]),
    "music for speech": lambda rng, x, y: (x - y + (music := beside(y, stretch(rng, "music", len(y)), 0)), music),
}


def planted(seed, faults, count=500, share=0.05, **conditions):
    """`count` pairs, and the kind of fault in each of those that have one."""
    rng = np.random.default_rng(seed)
    pairs = [sound_pair(rng, **conditions) for _ in range(count)]
    rows = rng.permutation(count)[: round(share * count) if faults else 0].tolist()
    kinds = dict(zip(rows, np.resize(rng.permutation(list(faults)), len(rows)).tolist(), strict=True))
    for row, kind in kinds.items():
        pairs[row] = faults[kind](rng, *pairs[row])
    return pairs, kinds


def write_pairs(folder, pairs, rate=RATE):
    """Write the pairs as noisy/0000.wav, clean/0000.wav and so on, and give the two folders."""
    folders = Path(folder, "noisy"), Path(folder, "clean")
    for row, pair in enumerate(pairs):
        for home, side in zip(folders, pair, strict=True):
            write_audio(home / f"{row:04}.wav", resample(side, RATE, rate), rate)
    return folders
