"""Layers and optimizers that keep state of their own: `loralib`, `vector-quantize-pytorch`, `schedulefree` and more."""

import functools

import loralib
import schedulefree
import torch
import torchmetrics
import vector_quantize_pytorch as vq
from differential import labelled, noise, sgd, supervised, with_step
from torch import nn


def with_adapters(spoiled, shape, *layers):
    loralib.mark_only_lora_as_trainable(model := nn.Sequential(*layers))
    return supervised(model, sgd(model, 0.2), labelled(spoiled, *shape), nn.CrossEntropyLoss())


def loralib_linear(spoiled):
    return with_adapters(
        spoiled, [6], loralib.Linear(6, 8, r=2, lora_dropout=0.1), nn.Tanh(), loralib.Linear(8, 3, r=2)
    )


def loralib_merged_linear(spoiled):
    return with_adapters(
        spoiled, [6], loralib.MergedLinear(6, 9, r=2, enable_lora=[True, False, True]), nn.Linear(9, 3)
    )


def loralib_convolution(spoiled):
    return with_adapters(spoiled, [2, 3, 3], loralib.Conv2d(2, 3, 3, r=1), nn.Flatten())


class Autoencoder(nn.Module):
    def __init__(self, quantizer):
        super().__init__()
        self.encoder, self.quantizer, self.decoder = nn.Linear(6, 4), quantizer, nn.Linear(4, 6)

    def forward(self, inputs):
        quantized, _, *losses = self.quantizer(self.encoder(inputs))
        return (self.decoder(quantized) - inputs).square().mean() + sum(loss.sum() for loss in losses)


def quantized(quantizer, spoiled):
    model = Autoencoder(quantizer)
    return with_step(model, sgd(model), noise(spoiled, 5, 6), lambda model, batch: model(batch))


def vq_with_moving_averages(spoiled):
    return quantized(vq.VectorQuantize(4, codebook_size=8), spoiled)


def vq_with_k_means_and_dead_codes(spoiled):
    return quantized(vq.VectorQuantize(4, codebook_size=8, kmeans_init=True, threshold_ema_dead_code=2), spoiled)


def vq_residual_with_dropout(spoiled):
    return quantized(vq.ResidualVQ(dim=4, num_quantizers=3, codebook_size=8, quantize_dropout=True), spoiled)


def vq_with_an_optimizer_inside(spoiled):
    inner = functools.partial(torch.optim.Adam, lr=0.01)
    options = {"learnable_codebook": True, "ema_update": False, "in_place_codebook_optimizer": inner}
    return quantized(vq.VectorQuantize(4, codebook_size=8, **options), spoiled)


def vq_finite_scalar(spoiled):
    return quantized(vq.FSQ([5, 5], dim=4), spoiled)


def vq_lookup_free(spoiled):
    return quantized(vq.LFQ(dim=4, codebook_size=16), spoiled)


def schedule_free(optimizer, spoiled):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 3))
    return supervised(model, optimizer(model.parameters()), labelled(spoiled, 6), nn.CrossEntropyLoss())


def schedulefree_adamw(spoiled):
    return schedule_free(functools.partial(schedulefree.AdamWScheduleFree, lr=0.02, warmup_steps=3), spoiled)


def schedulefree_sgd(spoiled):
    return schedule_free(functools.partial(schedulefree.SGDScheduleFree, lr=0.2), spoiled)


def schedulefree_radam(spoiled):
    return schedule_free(functools.partial(schedulefree.RAdamScheduleFree, lr=0.1), spoiled)


def schedulefree_wrapper(spoiled):
    return schedule_free(lambda weights: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(weights, 0.2)), spoiled)


class KeepsItsScore(nn.Linear):
    """As a LightningModule does, with a metric as one of its modules. This one also steers by it."""

    def __init__(self):
        super().__init__(6, 3)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def forward(self, inputs, labels):
        logits = super().forward(inputs)
        if self.training:
            self.accuracy(logits, labels)
        return nn.functional.cross_entropy(logits, labels) * (1 + self.accuracy.compute())


def torchmetrics_inside_the_model(spoiled):
    model = KeepsItsScore()
    return with_step(model, sgd(model), labelled(spoiled, 6), lambda model, batch: model(*batch))


def torchmetrics_permutation_invariant_loss(spoiled):
    audio, model, sources = torchmetrics.functional.audio, nn.Conv1d(1, 2, 5, padding=2), noise(spoiled, 2, 50)

    def loss_fn(output, target):
        return -audio.permutation_invariant_training(output, target, audio.scale_invariant_signal_noise_ratio)[0].mean()

    options = {"metrics": {"snr": torchmetrics.audio.SignalNoiseRatio()}}
    data = [(pair.sum(0, keepdim=True), pair) for pair in sources]
    return supervised(model, sgd(model, 0.001), data, loss_fn, options=options)


SETUPS = [
    loralib_linear,
    loralib_merged_linear,
    loralib_convolution,
    vq_with_moving_averages,
    vq_with_k_means_and_dead_codes,
    vq_residual_with_dropout,
    vq_with_an_optimizer_inside,
    vq_finite_scalar,
    vq_lookup_free,
    schedulefree_adamw,
    schedulefree_sgd,
    schedulefree_radam,
    schedulefree_wrapper,
    torchmetrics_inside_the_model,
    torchmetrics_permutation_invariant_loss,
]
