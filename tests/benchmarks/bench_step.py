"""The time of `Trainer(...).fit()` with its defaults, and of other libraries' loops, as ratios to a bare loop.

It uses a GPU if there is one. `--steps 3` only shows that everything runs.
"""

import argparse
import itertools
import logging
import statistics
import tempfile
import time
import warnings

import torch
import workloads
from workloads import DEVICE

import trainlab as tl


def on_device(batch):
    if DEVICE.type == "cpu":
        return batch
    if isinstance(batch, dict):
        return {name: part.to(DEVICE, non_blocking=True) for name, part in batch.items()}
    return [part.to(DEVICE, non_blocking=True) for part in batch]


def plain_step(work, batch):
    """It reads no number back, so on a GPU it never waits."""
    for name, loss in work.losses(on_device(batch)):
        work.optimizers[name].zero_grad()
        loss.backward()
        work.optimizers[name].step()
    return loss


def bare(work, steps):
    loader = work.loader()
    while steps > 0:
        for batch in itertools.islice(loader, steps):
            plain_step(work, batch)
        steps -= len(loader)
        if work.valid:
            work.model.eval()
            with torch.no_grad():
                sum(work.loss(on_device(batch)) for batch in work.loader(work.valid)).item()
            work.model.train()


def with_trainlab(work, steps, **options):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        options |= {"train": work.data, "valid": work.valid, "batch_size": work.batch_size, "precision": work.precision}
        options |= {"collate_fn": work.collate_fn, "train_step": work.step}
        options |= {"num_workers": work.workers, "run_dir": folder, "progress": False}
        tl.Trainer(work.model, work.loss_fn, work.optimizer, **options).fit(steps=steps)


def with_lightning(work, steps):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch, number):
            if self.automatic_optimization:
                self.log("loss", loss := work.loss(batch))
                return loss
            optimizers = dict(zip(work.optimizers, self.optimizers(), strict=True))
            for name, loss in work.losses(batch):
                optimizers[name].zero_grad()
                self.manual_backward(loss)
                optimizers[name].step()
                self.log(name, loss)

        def validation_step(self, batch, number):
            self.log("valid", work.loss(batch))

        def configure_optimizers(self):
            return [*work.optimizers.values()]

    module = Module()
    module.model, module.automatic_optimization = work.model, work.step is None
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        options = {"enable_progress_bar": False, "enable_model_summary": False, "default_root_dir": folder}
        options |= {"max_steps": steps * len(work.optimizers), "limit_val_batches": None if work.valid else 0}
        lightning.Trainer(accelerator=DEVICE.type, **options).fit(module, work.loader(), work.loader(work.valid))


def with_ignite(work, steps):
    from ignite.engine import Engine, Events, create_supervised_evaluator
    from ignite.metrics import Loss

    def update(engine, batch):
        work.model.train()  # Ignite's `create_supervised_trainer` does the same two things around a plain step.
        return plain_step(work, batch).item()

    engine, loader = Engine(update), work.loader()
    if work.valid:
        evaluator = create_supervised_evaluator(work.model, {"loss": Loss(work.loss_fn)}, DEVICE)
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(work.loader(work.valid)))
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=steps), engine.terminate)
    engine.run(loader, max_epochs=steps)


def now():
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter()


def seconds(loop, make, steps):
    """The seconds of the whole call, and those of one step once the first tenth are over."""
    torch.manual_seed(0)
    work, numbers, marks, first = make(), itertools.count(1), [], max(steps // 10, 1)
    optimizer = [*work.optimizers.values()][-1]
    optimizer.register_step_post_hook(lambda *_: marks.append(now()) if next(numbers) in (first, steps) else None)
    started = now()
    loop(work, steps)
    return now() - started, (marks[1] - marks[0]) / (steps - first)


def compare(name, make, steps, loops, rounds):
    """Each loop is timed between two bare ones, and compared with their mean."""
    for loop in [*loops, bare]:
        seconds(loop, make, min(steps, 5))
    bares, timings = [seconds(bare, make, steps)], {loop: [] for loop in loops}
    for loop in loops * rounds:
        whole, step = seconds(loop, make, steps)
        bares.append(seconds(bare, make, steps))
        bare_whole, bare_step = map(statistics.mean, zip(*bares[-2:], strict=True))
        timings[loop].append((step / bare_step, whole / bare_whole))
    bare_ms = 1000 * statistics.median(step for _, step in bares)
    for loop, ratios in timings.items():
        step, whole = zip(*ratios, strict=True)
        print(
            f"| {name} | {loop.__name__.removeprefix('with_')} | {bare_ms:.3g} ms | {statistics.median(step):.2f}× "
            f"({min(step):.2f} to {max(step):.2f}) | {statistics.median(whole):.2f}× of {steps:,} steps |",
            flush=True,
        )


ON_CPU = [
    ("A tiny MLP on a TensorDataset", workloads.tiny_mlp, 3000),
    ("The same, with items that add noise", workloads.noisy_items, 600),
    ("The same, on a datasets.Dataset", workloads.hugging_face, 600),
    ("The same, with a collate function that pads", workloads.own_collate, 1200),
    ("The same, with a validation after each epoch", workloads.validated, 2500),
    ("A narrow GAN", workloads.gan, 150),
    ("50 narrow convolutions with BatchNorm", workloads.convolutions, 100),
    ("A narrow GPT-2 with its own loss", workloads.gpt2, 100),
    ("The denoiser", workloads.denoiser, 60),
]
ON_GPU = [
    ("A tiny MLP", workloads.tiny_mlp, 1000),
    ("50 narrow convolutions with BatchNorm", workloads.convolutions, 120),
    ("A narrow transformer of 12 layers", workloads.transformer, 120),
    ("The denoiser", workloads.denoiser, 120),
    ("An LSTM of 3 layers of 512, with dropout", workloads.lstm, 120),
    ("50 convolutions of 512 channels, in bf16", lambda: workloads.convolutions(512, 500, "bf16"), 60),
    ("A transformer of 85M parameters, in bf16", lambda: workloads.transformer(768, 750, "bf16"), 60),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="take this many steps of the first four GPU workloads, once")
    parser.add_argument("--only", default="", help="time only the workloads whose names hold this")
    parser.add_argument("--alone", action="store_true", help="leave out the other libraries")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'CPU'}, torch {torch.__version__}\n")
    print("| Workload | Loop | A bare step | A step ÷ a bare one | The whole call |\n|---|---|---|---|---|")
    for name, make, steps in ON_GPU[:4] if arguments.steps else ON_GPU if DEVICE.type == "cuda" else ON_CPU:
        if arguments.only in name:
            compare(name, make, arguments.steps or steps, [with_trainlab], 1 if arguments.steps else 5)
            if DEVICE.type == "cpu" and not (arguments.steps or arguments.alone):
                compare(name, make, steps, [with_lightning, with_ignite], 1)


if __name__ == "__main__":
    main()
