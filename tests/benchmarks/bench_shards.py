"""A shuffled epoch of `Shards` against webdataset's sequential read, and the time to resume at 90% of an epoch.

python tests/benchmarks/bench_shards.py [--samples N] [--repeats N] [--array npy|pth]

Each sample is a little JSON and a 16 x 3 array, in ten shards that lie in the page cache. Both readers decode both
fields, in one process. trainlab's side is the Trainer's own loader, so it also seeds, names and collates the samples.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
import webdataset

import trainlab as tl
from trainlab.data.order import Cursor
from trainlab.data.sources import make_source

BATCH = 100


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def resume_seconds(make_data, run_dir, steps):
    """From opening the shards to the end of the first new step, with its closing checkpoint."""

    def fit(until):
        model = torch.nn.Linear(3, 3)
        parts = model, torch.nn.MSELoss(), torch.optim.SGD(model.parameters(), 0.01)
        return tl.Trainer(*parts, train=make_data(), batch_size=BATCH, run_dir=run_dir, progress=False).fit(steps=until)

    fit(steps)
    run, seconds = timed(lambda: fit(steps + 1))
    assert run.step == steps + 1
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--array", choices=["npy", "pth"], default="npy")
    arguments = parser.parse_args()
    count, fields = arguments.samples, ("infos.json", f"coeffs.{arguments.array}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", tl.TrainlabWarning)

    with tempfile.TemporaryDirectory() as scratch:
        cache, values = Path(scratch, "cache"), torch.randn(count, 16, 3)
        samples = ({fields[0]: {"frame": number}, fields[1]: values[number]} for number in range(count))
        paths, writing = timed(lambda: tl.write_shards(samples, Path(scratch, "shards"), max_samples=count // 10))
        (_, indexing), (shards, opening) = (timed(lambda: tl.Shards(paths, fields, cache=cache)) for _ in range(2))

        def shuffled():
            source = make_source(shards, "train", batch_size=BATCH, shuffle=True)
            return sum(len(loaded.batches[0].indexes) for loaded in source.stream(Cursor(), epochs=1))

        def sequential():
            pipeline = webdataset.WebDataset([*map(str, paths)], shardshuffle=False).decode().to_tuple(*fields)
            return sum(1 for _ in pipeline)

        pairs = [(timed(shuffled), timed(sequential)) for _ in range(arguments.repeats)]
        assert {read for pair in pairs for read, _ in pair} == {count}
        ours, theirs = (statistics.median(pair[side][1] for pair in pairs) for side in (0, 1))

        chosen, steps = (fields[1], fields[1]), count * 9 // 10 // BATCH
        indexed = resume_seconds(lambda: tl.Shards(paths, chosen, cache=cache), Path(scratch, "indexed"), steps)
        streamed = resume_seconds(lambda: tl.ShardStream(paths, chosen, shuffle=1000), Path(scratch, "stream"), steps)

    print(
        f"{count:,} samples: written in {writing:.1f} s, indexed in {indexing:.1f} s, opened again in {opening:.3f} s"
    )
    print(f"Shuffled epoch, Shards:      {ours:6.2f} s")
    print(f"Sequential read, webdataset: {theirs:6.2f} s, {theirs / ours:.2f} times as long (goal: at least 1)")
    print(f"Resuming at 90%, Shards:     {indexed:6.2f} s (goal: under 1)")
    print(f"Resuming at 90%, ShardStream:{streamed:6.2f} s")


if __name__ == "__main__":
    main()
