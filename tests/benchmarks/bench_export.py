"""The real-time factor of the exported denoisers on one core: the time taken over the length of the audio.

python tests/benchmarks/bench_export.py [--seconds S] [--repeats N]

The weights are a new run's, since their values do not change the work.
"""

import argparse
import statistics
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import torch

import trainlab as tl
from trainlab.audio import find_audio, read_audio

RATE = 16000


def median_seconds(work, repeats):
    work()
    return statistics.median(timeit.repeat(work, number=1, repeat=repeats))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    speech = tl.data_samples() / "speech"
    clip = np.resize(read_audio(speech / find_audio(speech)[0], RATE)[0], (1, round(arguments.seconds * RATE)))

    print(f"Real-time factor on one core, for {arguments.seconds:g} s of speech")
    print(f"{'model':10}{'onnxruntime':>12}{'PyTorch':>10}{'to export':>11}{'difference':>12}")
    for name in ("spectral", "demucs"):
        with tempfile.TemporaryDirectory() as folder:
            options = {"model.name": name, "steps": 1, "valid_subset": 1, "metrics": [], "progress": False}
            run = tl.recipe("denoise", options, run_dir=Path(folder, "run")).fit()
            started = time.perf_counter()
            out = run.export()
            exporting = time.perf_counter() - started
            calls = [
                partial(tl.Exported(out, threads=1), clip),
                partial(run.model().requires_grad_(False), torch.from_numpy(clip)),
            ]
        in_onnx, in_torch = (median_seconds(call, arguments.repeats) / arguments.seconds for call in calls)
        difference = np.abs(calls[0]() - calls[1]().numpy()).max()
        print(f"{name:10}{in_onnx:12.4f}{in_torch:10.4f}{exporting:9.1f} s{difference:12.1e}")


if __name__ == "__main__":
    main()
