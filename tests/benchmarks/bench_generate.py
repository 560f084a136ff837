"""The speed of SampleRNN's compiled generation on one core, beside the per-sample PyTorch loop and real time.

Run with `python tests/benchmarks/bench_generate.py [RUN]` on a quiet machine. Speed depends a little on the weights,
because units that a ReLU has switched off cost nothing, so without a run the default model is first trained briefly.
"""

import statistics
import sys
import tempfile
import time

import numpy as np
import torch

import trainlab as tl
from trainlab.recipes.samplernn.batched import BatchedSampler
from trainlab.recipes.samplernn.compiled import CompiledSampler

RATE = 16000


def briefly_trained():
    options = {"steps": 100, "valid_subset": 1, "generate.count": 0, "progress": False}
    with tempfile.TemporaryDirectory() as folder:
        return tl.recipe("samplernn", options, run_dir=f"{folder}/run").fit().model()


def samples_per_second(sampler, draws):
    start = time.perf_counter()
    sampler.sample(np.zeros(0, int), draws)
    return draws.size / (time.perf_counter() - start)


def spread(values, digits=1):
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def main(run=None):
    model = tl.Run.open(run).model() if run else briefly_trained()
    torch.set_num_threads(1)
    compiled, loop = CompiledSampler(model), BatchedSampler(model)
    draws = np.random.default_rng(0).random((1, 10 * RATE), np.float32)

    levels = compiled.sample(np.zeros(0, int), draws[:, :RATE])  # this also compiles
    with torch.no_grad():
        expected = model(torch.tensor(levels).long())[0][0].softmax(-1).numpy()
    difference = np.abs(compiled.probabilities(levels[0]) - expected).max()

    samples_per_second(loop, draws[:, :200])
    pairs = [(samples_per_second(compiled, draws), samples_per_second(loop, draws[:, : RATE // 4])) for _ in range(5)]
    fast, slow = np.transpose(pairs)
    print(f"PyTorch loop, samples a second: {spread(slow, 0)}")
    print(f"Compiled, samples a second: {spread(fast, 0)}")
    print(f"Compiled, times the PyTorch loop: {spread(fast / slow)}; the goal is 20")
    print(f"Compiled, times real time at 16 kHz: {spread(fast / RATE)}; the goal is 2")
    print(f"Largest difference between their probabilities over a second: {difference:.0e}; the goal is 1e-04")


if __name__ == "__main__":
    main(*sys.argv[1:])
