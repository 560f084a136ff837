"""The speed of an audit and of ranking a million samples, and an audit's false alarms on sound pairs.

Run with `python tests/benchmarks/bench_audit.py` on a quiet machine.
"""

import statistics
import tempfile
import time

import numpy as np
import torch
from planted import LISTED, planted, write_pairs
from torch.utils.data import TensorDataset

from trainlab.hunt.audit import audit
from trainlab.hunt.suspects.ranking import rank_suspects
from trainlab.store.folder import RunFolder
from trainlab.store.history import Position
from trainlab.store.samples import RECORD


def audit_speed():
    with tempfile.TemporaryDirectory() as folder:
        folders, speeds = write_pairs(folder, planted(0, LISTED)[0]), []
        for _ in range(3):
            start = time.perf_counter()
            seconds = audit(*folders, progress=False)["seconds"].sum()
            speeds.append(seconds / (time.perf_counter() - start))
    print(f"Audit of 500 pairs of 16 kHz WAV, {seconds:.0f} s a side: {statistics.median(speeds):.0f}x real time")


class Images(TensorDataset):
    def sample_id(self, index):
        return f"images/{index:07}.png"


def suspects_speed(count=10**6, epochs=10):
    """Rank a history that is written directly, in which one sample in a hundred keeps a high loss."""
    rng = np.random.default_rng(0)
    records = np.zeros(count * epochs, RECORD)
    records["step"], records["epoch"] = np.arange(len(records)) // 32 + 1, np.arange(len(records)) // count
    records["index"] = np.concatenate([rng.permutation(count) for _ in range(epochs)])
    records["value"] = rng.exponential(0.2, len(records)) + 4 * (records["index"] % 100 == 0)
    chunks = [(0, int(at["step"][-1]), "train", int(at["step"][0]), at.tobytes()) for at in np.split(records, 625)]
    names = [("train", index, f"images/{index:07}.png") for index in range(count)]
    dataset = Images(torch.randn(count, 8), torch.arange(count) % 10)
    with tempfile.TemporaryDirectory() as path:
        folder = RunFolder(path)
        folder.history.create()
        folder.history.commit({"samples": chunks, "names": names}, Position(0, chunks[-1][1], epochs))
        for title, datasets in (("from the run folder", None), ("with the dataset", {"train": dataset})):
            start = time.perf_counter()
            flagged = rank_suspects(folder, datasets)["flagged"].sum()
            print(f"Suspects of {count:,} samples, {title}: {time.perf_counter() - start:.1f} s, {flagged:,} flagged")


def false_alarms():
    usual = planted(20, {}, 180)[0]
    folders = {
        "a tenth quiet (-70 to -50 dB)": (usual + planted(21, {}, 20, level=(-70, -50))[0], 16000),
        "a tenth loud (peaks at full scale)": (usual + planted(22, {}, 20, level=(-12, -5))[0], 16000),
        "a tenth very noisy (-15 to -3 dB)": (usual + planted(23, {}, 20, snr=(-15, -3))[0], 16000),
        "a tenth nearly clean (25 to 45 dB)": (usual + planted(24, {}, 20, snr=(25, 45))[0], 16000),
        "a tenth reverberant": (usual + planted(25, {}, 20, reverberant=1)[0], 16000),
        "half reverberant": (planted(26, {}, 200, reverberant=0.5)[0], 16000),
        "8 kHz": (planted(27, {}, 200)[0], 8000),
        "48 kHz": (planted(28, {}, 200)[0], 48000),
    }
    for title, (pairs, rate) in folders.items():
        print(f"Sound pairs, {title}: {flagged_among(pairs, rate)} of {len(pairs)} flagged")
    small = sum(flagged_among(usual[at : at + 5], 16000) for at in range(0, len(usual), 5))
    print(f"Sound pairs, in folders of five: {small} of {len(usual)} flagged")


def flagged_among(pairs, rate):
    with tempfile.TemporaryDirectory() as folder:
        return audit(*write_pairs(folder, pairs, rate), progress=False)["flagged"].sum()


def main():
    audit_speed()
    suspects_speed()
    false_alarms()


if __name__ == "__main__":
    main()
