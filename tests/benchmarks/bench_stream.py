"""The cost of denoising live on one thread, in frames of 16 ms: the real-time factor, and the slow frames.

python tests/benchmarks/bench_stream.py [--seconds S] [--minutes M]

The weights are a new run's, since their values do not change the work. With --minutes, a stream at 48 kHz hears that
much sound, and the process's memory is given at its start and its end.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch

import trainlab as tl
from trainlab.audio import read_audio

FRAME_SECONDS = 0.016
SPEECH = tl.data_samples() / "speech/en_f_allison/vm-intro.flac"


def report(name, take_frame, rate, seconds):
    frames = np.resize(read_audio(SPEECH, rate)[0], (round(seconds / FRAME_SECONDS), round(FRAME_SECONDS * rate)))
    times = []
    for frame in frames:
        started = time.perf_counter()
        take_frame(frame)
        times.append(time.perf_counter() - started)
    print(f"{name:52}{np.mean(times) / FRAME_SECONDS:18.4f}{1000 * np.percentile(times, 99):17.2f} ms")


def bare_graph(folder):
    exported, state = tl.Exported(folder), {}
    return lambda frame: state.update(exported.step(frame[None], state)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--minutes", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{'':52}{'real-time factor':>18}{'99th percentile':>20}")
    for preset in ("demucs", "long", None):
        with tempfile.TemporaryDirectory() as folder:
            quick = {"steps": 1, "valid_subset": 1, "metrics": [], "progress": False, "num_workers": 0}
            run = tl.recipe("denoise", quick, config=preset, run_dir=Path(folder, "run")).fit()
            export, name = run.export(), preset or "default"
            report(f"{name}: stream.onnx", bare_graph(export), 16000, arguments.seconds)
            for source, kind, rate in (
                (export, "the export", 16000),
                (export, "the export", 48000),
                (run, "PyTorch", 16000),
            ):
                stream = tl.Denoiser.load(source).stream(rate)
                title = f"{name}: {kind}, {rate // 1000} kHz, latency {1000 * stream.latency:.0f} ms"
                report(title, stream.push, rate, arguments.seconds)
            stream = tl.Denoiser.load(run).stream(48000)
    second, memory = read_audio(SPEECH, 48000)[0][:48000], []
    for _ in range(arguments.minutes):
        for _ in range(60):
            stream.push(second)
        memory.append(psutil.Process().memory_info().rss / 1e6)
    if memory:
        print(f"Memory after the first minute: {memory[0]:.0f} MB; after {len(memory)} minutes: {memory[-1]:.0f} MB")


if __name__ == "__main__":
    main()
