"""How well the suspects find planted faults, and how often they flag sound data.

Run with `python tests/benchmarks/bench_hunting.py`. It takes about five minutes of one core.
"""

import tempfile
from pathlib import Path

import pandas as pd
import torch
from planted import DEVELOPED, HELD_OUT, LISTED, planted, write_pairs
from sklearn.metrics import average_precision_score

import trainlab as tl
from trainlab.data.pairs import PairedAudio
from trainlab.hunt.suspects.ranking import rank_suspects
from trainlab.recipes.denoise.losses import compressed_loss, l1_loss, si_sdr_loss
from trainlab.recipes.denoise.spectral import SpectralDenoiser

LOSSES = (l1_loss, si_sdr_loss, compressed_loss)  # one for each seed
CASES = (  # title, faults, the share of reverberant inputs, seeds
    ("listed faults", LISTED, 0, (0, 1, 2)),
    ("listed faults, reverberant", LISTED, 1, (3,)),
    ("kinds developed on", DEVELOPED, 0, (4,)),
    ("kinds held out", HELD_OUT, 0, (5, 6, 7)),
    ("kinds held out, reverberant", HELD_OUT, 1, (8,)),
    ("no faults", {}, 0, (9,)),
    ("no faults, reverberant", {}, 1, (10,)),
)


def measured(folder, model, loss, dataset, faulty, epochs, batch_size):
    """Train, and give the figures of the rankings and the names of the `faulty` samples that were not flagged."""
    optimizer = torch.optim.Adam(model.parameters(), 4e-3)
    options = {"train": dataset, "batch_size": batch_size, "clip_norm": 5.0, "progress": False, "threads": 1}
    run = tl.Trainer(model, loss, optimizer, run_dir=Path(folder, "run"), **options).fit(epochs=epochs)
    table = rank_suspects(run.folder, {"train": dataset})
    bad, flagged = table["sample"].isin(faulty), table["flagged"]
    figures = {"sound flagged %": 100 * flagged[~bad].mean()}
    if faulty:
        alone = rank_suspects(run.folder, {"train": dataset}, checks=False)
        figures |= {
            "precision": bad[flagged].mean(),
            "recall": flagged[bad].mean(),
            "AP": average_precision_score(bad, table["score"]),
            "model-only AP": average_precision_score(alone["sample"].isin(faulty), alone["score"]),
            "plain loss AP": average_precision_score(bad, table["mean_loss"].fillna(table["mean_loss"].max() + 1)),
        }
    return figures, table["sample"][bad & ~flagged].tolist()


def speech(faults, reverberant, seed):
    pairs, kinds = planted(seed, faults, reverberant=reverberant)
    kinds = {f"{row:04}.wav": kind for row, kind in kinds.items()}
    torch.manual_seed(seed)
    model = SpectralDenoiser(hidden=48, channels=24)
    with tempfile.TemporaryDirectory() as folder:
        dataset = PairedAudio(*write_pairs(folder, pairs), seconds=1)
        figures, missed = measured(folder, model, LOSSES[seed % 3], dataset, set(kinds), epochs=4, batch_size=16)
    return figures, [kinds[name] for name in missed]


def main():
    rows = []
    for title, faults, reverberant, seeds in CASES:
        for seed in seeds:
            figures, missed = speech(faults, reverberant, seed)
            rows.append({"case": title, **figures})
            shown = ", ".join(f"{name} {value:.2f}" for name, value in figures.items())
            print(f"{title}, seed {seed}: {shown}; not flagged: {', '.join(sorted(missed)) or 'none'}", flush=True)
    print(pd.DataFrame(rows).groupby("case", sort=False).mean().round(2).to_string(na_rep=""))


if __name__ == "__main__":
    main()
