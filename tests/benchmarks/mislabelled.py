"""Small labelled datasets, a small classifier, and wrong labels as people make them."""

import functools

import librosa
import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_predict
from torch import nn

import trainlab as tl


@functools.cache
def images():
    """scikit-learn's 1,797 handwritten digits."""
    pixels, labels = load_digits(return_X_y=True)
    return (pixels / 16).astype(np.float32), labels


@functools.cache
def audio():
    """The 900 spoken digits, as log-mel spectrograms of 24 bands that are stretched to 12 frames."""
    files, rows = sorted((tl.data_samples() / "digits").glob("*/*.flac")), []
    for file in files:
        clip = librosa.effects.trim(tl.audio.read_audio(file)[0], top_db=30, frame_length=256, hop_length=64)[0]
        power = librosa.feature.melspectrogram(y=clip, sr=8000, n_fft=256, hop_length=32, n_mels=24)
        levels = librosa.power_to_db(power, ref=np.max, top_db=60)
        rows.append(np.concatenate([part.mean(1) for part in np.array_split(levels, 12, axis=1)]))
    features = np.array(rows, np.float32)
    return (features - features.mean(0)) / features.std(), np.unique(
        [one.parent.name for one in files], return_inverse=True
    )[1]


def network(inputs, labels):
    return nn.Sequential(nn.Linear(inputs.shape[1], 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, labels.max() + 1))


@functools.cache
def _opinions(dataset):
    """What a simpler model, which stands for the person who labels, believes of each sample that it has not seen."""
    inputs, labels = dataset()
    splits = KFold(3, shuffle=True, random_state=0)
    return cross_val_predict(
        LogisticRegression(C=0.05, max_iter=300), inputs, labels, cv=splits, method="predict_proba"
    )


def mislabelled(dataset, kind, share, seed):
    """Labels of which a `share` is wrong, and which those are.

    "alike" turns samples at random into the class that is most like their own. "hardest" draws the samples from the
    three tenths that are hardest, and gives each the class that it looks most like.
    """
    labels, opinions, rng = dataset()[1].copy(), _opinions(dataset).copy(), np.random.default_rng(seed)
    rows, count = np.arange(len(labels)), round(share * len(labels))
    own = opinions[rows, labels]
    opinions[rows, labels] = 0
    if kind == "alike":
        nearest = np.array([opinions[labels == label].mean(0).argmax() for label in range(labels.max() + 1)])
        wrong = rng.choice(rows, count, replace=False)
        labels[wrong] = nearest[labels[wrong]]
    else:
        wrong = rng.choice(np.argsort(own - opinions.max(1))[: round(0.3 * len(rows))], count, replace=False)
        labels[wrong] = opinions[wrong].argmax(1)
    return labels, np.isin(rows, wrong)


def out_of_fold(inputs, labels, epochs, seed):
    """The class probabilities from five folds of the same network, as cleanlab wants them."""
    torch.manual_seed(seed)
    x, y, folds = torch.tensor(inputs), torch.tensor(labels), torch.randperm(len(labels)) % 5
    found = torch.zeros(len(labels), labels.max() + 1)
    for fold in range(5):
        model, rows = network(inputs, labels), torch.nonzero(folds != fold)[:, 0]
        optimizer = torch.optim.Adam(model.parameters(), 2e-3)
        for _ in range(epochs):
            for batch in rows[torch.randperm(len(rows))].split(64):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
        found[folds == fold] = model.eval()(x[folds == fold]).softmax(1).detach()
    return found.numpy()
