"""The speed of trainlab's scores, as paired ratios against pystoi and torchmetrics on the same clips.

Run with `python tests/benchmarks/bench_metrics.py` on a quiet machine.
"""

import statistics
import time
from functools import partial

import numpy as np
import pystoi
import torch
from threadpoolctl import threadpool_limits
from torchmetrics.functional.audio import perceptual_evaluation_speech_quality, short_time_objective_intelligibility

from trainlab.audio import find_audio, read_audio
from trainlab.metrics import PESQ, STOI, pesq_available, pool, stoi
from trainlab.samples import data_samples


def make_pairs(count, rate):
    """(clean, noisy) pairs of the sample speech and noise, at 0 to 20 dB."""
    generator = np.random.default_rng(0)
    speech, noise = data_samples() / "speech", data_samples() / "noise"
    noises = [read_audio(noise / name, rate)[0] for name in find_audio(noise)]
    pairs = []
    for index, name in enumerate(np.resize(generator.permutation(find_audio(speech)), count)):
        clean = read_audio(speech / name, rate)[0]
        added = np.resize(noises[index % len(noises)], len(clean))
        gain = float(clean.std() / added.std()) * 10 ** (-generator.uniform(0, 20) / 20)
        pairs.append((clean, clean + gain * added))
    return pairs


def compare(label, ours, theirs, rounds):
    """Time the two in turn, and print the median ratio and the largest difference between their scores."""
    ratios = []
    for _ in range(rounds):
        start = time.perf_counter()
        expected = theirs()
        middle = time.perf_counter()
        found = ours()
        ratios.append((middle - start) / (time.perf_counter() - middle))
    difference = np.abs(np.subtract(found, expected)).max()
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{label}: {statistics.median(ratios):.2f}x as fast ({spread}); scores within {difference:.0e}")


def score_each(function, pairs, *options):
    return [function(clean, noisy, *options) for clean, noisy in pairs]


def score_in_pool(pairs):
    pool.shutdown()  # the time includes starting the workers
    futures = [metric.submit(noisy, clean) for metric in (PESQ(), STOI()) for clean, noisy in pairs]
    return [future.result().value for future in futures]


def score_with_torchmetrics(pairs):
    tensors = [(torch.from_numpy(noisy), torch.from_numpy(clean)) for clean, noisy in pairs]
    quality = [float(perceptual_evaluation_speech_quality(*pair, 16000, "wb")) for pair in tensors]
    return quality + [float(short_time_objective_intelligibility(*pair, 16000)) for pair in tensors]


def main():
    with threadpool_limits(1):
        for rate in (16000, 48000):
            pairs = make_pairs(40, rate)
            for name, extended in (("STOI", False), ("ESTOI", True)):
                ours, theirs = (partial(score_each, each, pairs, rate, extended) for each in (stoi, pystoi.stoi))
                compare(f"{name} at {rate} Hz, one thread, beside pystoi", ours, theirs, rounds=5)
    if not pesq_available():
        print("PESQ and STOI on 200 clips: not measured, because the pesq package is not installed")
        return
    pairs = make_pairs(200, 16000)
    label = f"PESQ and STOI on 200 clips, {pool.pool_size()} cores, beside torchmetrics"
    compare(label, partial(score_in_pool, pairs), partial(score_with_torchmetrics, pairs), rounds=3)


if __name__ == "__main__":
    main()
