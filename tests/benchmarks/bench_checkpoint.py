"""How long training waits for a checkpoint of 200 MB, as a ratio to `torch.save` with an fsync."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import trainlab as tl


def by_hand(trainer, path):
    started = time.perf_counter()
    with path.open("wb") as file:
        torch.save({"model": trainer.model.state_dict(), "optimizer": trainer.config.optimizer.state_dict()}, file)
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - started
    path.unlink()
    return seconds


class Pauses(tl.Plugin):
    """Asks for a checkpoint at every other step, and times the gap up to the next forward pass."""

    def __init__(self, beside):
        self.beside, self._since, self._pairs, self._theirs = beside, None, [], None

    def on_step(self, training, step):
        if step.number % 2:
            training.writer.wait()  # real checkpoints are minutes apart
            self._theirs = self.beside()
            training.save()
            self._since = time.perf_counter()

    def before_forward(self, *_):
        if self._since:
            self._pairs.append((time.perf_counter() - self._since, self._theirs))
            self._since = None


def main():
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16)))  # 67 MB, and twice that in Adam's state
    data = TensorDataset(torch.randn(64, 1024), torch.randn(64, 1024))
    with tempfile.TemporaryDirectory() as folder:
        pauses = Pauses(lambda: by_hand(trainer, Path(folder, "by-hand.pt")))
        model.register_forward_pre_hook(pauses.before_forward)
        options = {"train": data, "batch_size": 2, "plugins": [pauses], "progress": False, "device": "cpu"}
        trainer = tl.Trainer(model, nn.MSELoss(), torch.optim.Adam(model.parameters()), run_dir=folder, **options)
        size = trainer.fit(steps=14).checkpoints()["file"].iloc[-1].stat().st_size
    ours, theirs = map(statistics.median, zip(*pauses._pairs, strict=True))
    ratio = statistics.median(own / other for own, other in pauses._pairs)
    print(
        f"A checkpoint of {size / 1e6:.0f} MB: a pause of {1000 * ours:.0f} ms, {ratio:.2f}x of {1000 * theirs:.0f} ms"
    )


if __name__ == "__main__":
    main()
