"""The time of `Trainer(...).fit()` with its defaults, and of other libraries' loops, as ratios to a bare loop."""

import itertools
import logging
import statistics
import tempfile
import time
import warnings

import accelerate
import ignite.engine
import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainlab as tl
from trainlab.loop.losses import as_loss


def small_network():
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 8))
    data = TensorDataset(torch.randn(32_000, 64), torch.randn(32_000, 8))
    return model, nn.MSELoss(), torch.optim.Adam(model.parameters()), data, 32


def denoiser():
    setup = tl.recipe("denoise", metrics=[]).config
    return setup.model, setup.loss_fn, setup.optimizer, setup.train, setup.batch_size


def batches(loader, steps):
    return itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps)


def bare(model, loss_fn, optimizer, data, batch_size, steps):
    for inputs, target in batches(DataLoader(data, batch_size, shuffle=True), steps):
        loss = loss_fn(model(inputs), target)
        optimizer.zero_grad()
        (as_loss(loss).objective() if isinstance(loss, dict) else loss).backward()
        optimizer.step()


def with_trainlab(model, loss_fn, optimizer, data, batch_size, steps):
    with tempfile.TemporaryDirectory() as folder:
        options = {"train": data, "batch_size": batch_size, "run_dir": folder, "progress": False}
        tl.Trainer(model, loss_fn, optimizer, **options).fit(steps=steps)


def with_lightning(model, loss_fn, optimizer, data, batch_size, steps):
    class Module(lightning.LightningModule):
        def training_step(self, batch, number):
            self.log("loss", loss := loss_fn(self.model(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return optimizer

    (module := Module()).model = model
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_steps=steps, accelerator="cpu", default_root_dir=folder, **quiet)
        trainer.fit(module, DataLoader(data, batch_size, shuffle=True))


def with_accelerate(model, loss_fn, optimizer, data, batch_size, steps):
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, batch_size, shuffle=True))
    for inputs, target in batches(loader, steps):
        loss = loss_fn(model(inputs), target)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()


def with_ignite(model, loss_fn, optimizer, data, batch_size, steps):
    engine = ignite.engine.create_supervised_trainer(model, optimizer, loss_fn)
    engine.run(DataLoader(data, batch_size, shuffle=True), max_epochs=1, epoch_length=steps)


def seconds(loop, make, steps):
    torch.manual_seed(0)
    parts = make()
    started = time.perf_counter()
    loop(*parts, steps)
    return time.perf_counter() - started


def compare(make, loops, steps, rounds):
    """Each loop is timed between two bare ones, and compared with their mean."""
    ratios, bares = {loop: [] for loop in loops}, []
    for loop in [*loops, bare]:
        seconds(loop, make, 5)
    bares.append(seconds(bare, make, steps))
    for loop in loops * rounds:
        own = seconds(loop, make, steps)
        bares.append(seconds(bare, make, steps))
        ratios[loop].append(own / statistics.mean(bares[-2:]))
    for loop, found in ratios.items():
        print(
            f"{make.__name__} {loop.__name__}: {statistics.median(found):.2f}x ({min(found):.2f} to {max(found):.2f}) "
            f"of a bare step of {1000 * statistics.median(bares) / steps:.3g} ms"
        )


def main():
    compare(small_network, [with_trainlab], 3000, 7)
    compare(small_network, [with_lightning, with_accelerate, with_ignite], 3000, 3)
    compare(denoiser, [with_trainlab], 100, 3)


if __name__ == "__main__":
    main()
