"""Datasets and samplers of `datasets` and `lhotse`."""

import io

import datasets
import lhotse
import lhotse.dataset
import soundfile
import torch
from differential import BATCH, SAMPLES, SPOILED, Setup, noise, sgd, with_step
from torch import nn
from torch.utils.data import DataLoader, default_collate


def table(spoiled):
    return datasets.Dataset.from_dict({"input": noise(spoiled, 6).tolist(), "target": [0, 1, 2, 1] * (SAMPLES // 4)})


def on_table(data, **more):
    model, loss_fn = nn.Linear(6, 3), nn.CrossEntropyLoss()

    def loss(model, batch):
        return loss_fn(model(batch["input"]), batch["target"])

    return Setup(model, sgd(model), data, loss, {"loss_fn": loss_fn}, **more)


def datasets_in_torch_format(spoiled):
    return on_table(table(spoiled).with_format("torch"))


def datasets_with_a_transform(spoiled):
    return on_table(table(spoiled).with_transform(lambda rows: rows | {"input": torch.tensor(rows["input"]).tanh()}))


def datasets_streamed_and_shuffled(spoiled):
    named = table(spoiled).add_column("path", [f"{index}.wav" for index in range(SAMPLES)])

    def loader(shuffle, keep):
        def collate(items):
            return default_collate([item for item in items if keep(item["input"])])

        stream = named.to_iterable_dataset(num_shards=2).with_format("torch")
        return DataLoader(stream.shuffle(seed=3, buffer_size=4) if shuffle else stream, BATCH, collate_fn=collate)

    return on_table(None, make_loader=loader, name=f"{SPOILED}.wav")


def cuts(spoiled):
    def cut(index, samples):
        soundfile.write(file := io.BytesIO(), samples[: 400 + 40 * index] / 8, 8000, "FLOAT", format="WAV")
        return lhotse.Recording.from_bytes(file.getvalue(), f"cut-{index}").to_cut()

    return lhotse.CutSet.from_cuts(cut(*pair) for pair in enumerate(noise(spoiled, 1000).numpy()))


class Waveforms(lhotse.dataset.UnsupervisedWaveformDataset):
    def __init__(self, keep):
        super().__init__()
        self.keep = keep

    def __getitem__(self, cuts):
        kept = cuts.filter(lambda cut: self.keep(cut.load_audio())).to_eager()
        audio, lengths = lhotse.dataset.collation.collate_audio(kept)
        return {"cuts": kept, "audio": audio, "audio_lens": lengths}


def on_cuts(sampler, **more):
    model = nn.Conv1d(1, 1, 5, padding=2)

    def step(model, batch):
        audio = batch["audio"][:, None]
        errors = (model(audio) + audio).square() * (audio != 0)
        return (errors.sum((1, 2)) / batch["audio_lens"]).mean()

    def loader(shuffle, keep):
        return DataLoader(Waveforms(keep), sampler=sampler(shuffle), batch_size=None)

    return with_step(model, sgd(model, 0.3), None, step, make_loader=loader, name=f"cut-{SPOILED}", **more)


def lhotse_simple_sampler(spoiled):
    return on_cuts(lambda shuffle: lhotse.dataset.SimpleCutSampler(cuts(spoiled), max_cuts=BATCH, shuffle=shuffle))


def lhotse_dynamic_bucketing(spoiled):
    def sampler(shuffle):
        return lhotse.dataset.DynamicBucketingSampler(cuts(spoiled), max_cuts=BATCH, num_buckets=2, shuffle=shuffle)

    return on_cuts(
        lambda shuffle: sampler(True) if shuffle else lhotse.dataset.SimpleCutSampler(cuts(spoiled), max_cuts=4)
    )


SETUPS = [
    datasets_in_torch_format,
    datasets_with_a_transform,
    datasets_streamed_and_shuffled,
    lhotse_simple_sampler,
    lhotse_dynamic_bucketing,
]
