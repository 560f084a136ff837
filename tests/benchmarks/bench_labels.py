"""Wrong labels as people make them: the suspects of one run, beside cleanlab on five folds of the same model."""

import tempfile

import pandas as pd
import torch
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from mislabelled import audio, images, mislabelled, network, out_of_fold
from sklearn.metrics import average_precision_score
from torch import nn
from torch.utils.data import TensorDataset

import trainlab as tl

EPOCHS, SEEDS = 20, (0, 1, 2)
CASES = [("none", 0), *((kind, share) for kind in ("alike", "hardest") for share in (0.005, 0.02, 0.1))]


def suspects(inputs, labels, seed):
    torch.manual_seed(seed)
    model, data = network(inputs, labels), TensorDataset(torch.tensor(inputs), torch.tensor(labels))
    with tempfile.TemporaryDirectory() as folder:
        options = {"train": data, "batch_size": 64, "run_dir": folder, "progress": False}
        trainer = tl.Trainer(model, nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters(), 2e-3), **options)
        table = trainer.fit(epochs=EPOCHS).suspects()
    return table.set_index(table["sample"].astype(int)).sort_index()


def measure(dataset, kind, share, seed):
    (inputs, truth), (labels, wrong) = dataset(), mislabelled(dataset, kind, share, seed)
    table, probabilities = suspects(inputs, labels, seed), out_of_fold(inputs, labels, EPOCHS, seed)
    flagged, theirs = table["flagged"].to_numpy(), find_label_issues(labels, probabilities, n_jobs=1)
    found = {"flagged %": 100 * flagged.mean(), "cleanlab flagged %": 100 * theirs.mean()}
    if wrong.any():
        found["AP"] = average_precision_score(wrong, table["score"])
        found["cleanlab AP"] = average_precision_score(wrong, -get_label_quality_scores(labels, probabilities))
        found |= {"flags": flagged.sum(), "right": (flagged & wrong).sum(), "wrong": wrong.sum()}
        found["mended"] = (table["likely_label"].to_numpy() == truth)[flagged & wrong].sum()
    return found


def main():
    torch.set_num_threads(1)
    rows = [
        {"data": dataset.__name__, "kind": kind, "share": share, **measure(dataset, kind, share, seed)}
        for dataset in (audio, images)
        for kind, share in CASES
        for seed in SEEDS
    ]
    means = pd.DataFrame(rows).groupby(["data", "kind", "share"], sort=False).mean()
    shares = {"precision": ("right", "flags"), "recall": ("right", "wrong"), "likely label right": ("mended", "right")}
    means = means.assign(**{name: means[part] / means[whole] for name, (part, whole) in shares.items()})
    print(means.drop(columns=["flags", "right", "wrong", "mended"]).round(2).to_string(na_rep=""))


if __name__ == "__main__":
    main()
