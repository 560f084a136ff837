"""Models, optimizers and training tricks of `timm`. They must run in a process of their own: see `import_timm`."""

import functools
import sys
from pathlib import Path

import torch
from differential import labelled, sgd, supervised
from torch import nn
from torch.utils.data import default_collate


@functools.cache
def import_timm():
    """`make setup` installs it apart. It needs torchvision, whose operators a CPU build of torch may refuse."""
    sys.path.append(str(Path(sys.prefix, "timm")))
    try:
        import torchvision  # noqa: F401
    except RuntimeError:  # it has described two operators that it could not load
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float overlap) -> Tensor")
    import timm.data
    import timm.loss
    import timm.optim
    import timm.scheduler
    import timm.utils

    return timm


def vit():
    options = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 2, "drop_path_rate": 0.2}
    return import_timm().create_model("test_vit", num_classes=3, **options)


def classifier(model, optimizer, spoiled, loss_fn=None, size=16, **more):
    return supervised(model, optimizer, labelled(spoiled, 3, size, size), loss_fn or nn.CrossEntropyLoss(), **more)


def timm_resnet_with_lookahead(spoiled):
    timm = import_timm()
    model = timm.create_model("test_resnet", num_classes=3, drop_path_rate=0.2, channels=(8, 8, 8, 8))
    optimizer = timm.optim.Lookahead(sgd(model, 0.01), k=4)
    return classifier(model, optimizer, spoiled, timm.loss.LabelSmoothingCrossEntropy(), size=64)


def timm_vit_with_mixup(spoiled):
    timm, model = import_timm(), vit()
    mixup = timm.data.Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, mode="pair", num_classes=3)

    def collate(items):
        inputs, labels = default_collate(items * 2)  # it needs an even number
        return [part[: len(items)] for part in mixup(inputs, labels)]

    loss_fn = timm.loss.SoftTargetCrossEntropy()
    return classifier(model, sgd(model), spoiled, loss_fn, collate=collate, warning="mixes its samples")


def timm_layer_decay_and_cosine_schedule(spoiled):
    timm, model = import_timm(), vit()
    optimizer = timm.optim.create_optimizer_v2(model, "sgd", lr=0.05, weight_decay=0.01, layer_decay=0.5)
    schedule = timm.scheduler.CosineLRScheduler(optimizer, t_initial=3, warmup_t=1, warmup_lr_init=0.01)
    return classifier(model, optimizer, spoiled, after_epoch=schedule.step)


def timm_model_ema(spoiled):
    timm, model = import_timm(), vit()
    average = timm.utils.ModelEmaV3(model, decay=0.9, use_warmup=True)
    return classifier(model, sgd(model), spoiled, others=average, after_step=lambda step: average.update(model, step))


SETUPS = [timm_resnet_with_lookahead, timm_vit_with_mixup, timm_layer_decay_and_cosine_schedule, timm_model_ema]
