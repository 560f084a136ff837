"""LoRA in a bare loop, in other trainers and in trainlab: the time of a step, and the peak memory.

Each loop runs in a process of its own, three times in turn. There are two workloads:

- `whisper` takes 15 steps on a batch of two clips, with adapters in all attention layers. The last six steps are timed,
  since trainlab measures the layers at steps 2, 4 and 8.
- `frozen` has 268 MB of frozen layers and little else, so that any copy of them shows. It trains for two epochs, with a
  validation and a checkpoint after each. Only its memory is reported, which includes each trainer's imports.

Name a workload to run only that one.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

STEPS, BATCH, EPOCHS, ROUNDS, WIDTH = 15, 2, 2, 3, 2048


def adamw(model):
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])


def whisper():
    import peft
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(name := "openai/whisper-tiny")
    base = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
    features = processor.feature_extractor(0.1 * torch.randn(16000).numpy(), sampling_rate=16000).input_features[0]
    return model, [{"input_features": torch.tensor(features), "labels": torch.arange(100, 116)}] * BATCH * STEPS


def whisper_bare(model, optimizer, data, folder):
    for batch in DataLoader(data, BATCH):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def whisper_hugging_face(model, optimizer, data, folder):
    import transformers

    options = {"per_device_train_batch_size": BATCH, "max_steps": STEPS, "report_to": [], "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, **options)
    transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train()


def whisper_trainlab(model, optimizer, data, folder):
    import trainlab as tl

    tl.Trainer(model, None, optimizer, train=data, batch_size=BATCH, clip_norm=1.0, run_dir=folder).fit(steps=STEPS)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 8, bias=False), nn.Linear(8, WIDTH, bias=False)

    def forward(self, inputs):
        return torch.tanh(self.base(inputs) + self.up(self.down(inputs)))


def frozen():
    return nn.Sequential(*(Adapted() for _ in range(16))), [tuple(torch.randn(2, WIDTH)) for _ in range(5 * BATCH)]


def frozen_bare(model, optimizer, data, folder):
    for _ in range(EPOCHS):
        for inputs, targets in DataLoader(data[BATCH:], BATCH):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
        with torch.no_grad():
            for inputs, targets in DataLoader(data[:BATCH], BATCH):
                nn.functional.mse_loss(model(inputs), targets)
        torch.save([model.state_dict(), optimizer.state_dict()], Path(folder, "last.pt"))


def frozen_lightning(model, optimizer, data, folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return nn.functional.mse_loss(self.model(batch[0]), batch[1])

        validation_step = training_step

        def configure_optimizers(self):
            return optimizer

    trainer = lightning.Trainer(max_epochs=EPOCHS, default_root_dir=folder, accelerator="cpu")
    trainer.fit(Module(), DataLoader(data[BATCH:], BATCH), DataLoader(data[:BATCH], BATCH))


def frozen_trainlab(model, optimizer, data, folder, calls=(EPOCHS,), **options):
    import trainlab as tl

    options |= {"train": data[BATCH:], "valid": data[:BATCH], "batch_size": BATCH, "device": "cpu"}
    for epochs in calls:
        tl.Trainer(model, nn.MSELoss(), optimizer, run_dir=folder, checkpoint_every="1 epoch", **options).fit(epochs)


WORKLOADS = {
    "whisper": (whisper, {"bare": whisper_bare, "hugging_face": whisper_hugging_face, "trainlab": whisper_trainlab}),
    "frozen": (
        frozen,
        {
            "bare": frozen_bare,
            "lightning": frozen_lightning,
            "trainlab": frozen_trainlab,
            "trainlab with ema": partial(frozen_trainlab, ema=0.99),
            "trainlab with a resume": partial(frozen_trainlab, calls=(1, EPOCHS)),
        },
    ),
}


def measure(workload, loop):
    torch.manual_seed(0)
    build, loops = WORKLOADS[workload]
    (model, data), times = build(), []
    optimizer = adamw(model)
    optimizer.register_step_post_hook(lambda *_: times.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        loops[loop](model, optimizer, data, folder)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print("\n" + json.dumps({"seconds": (times[-1] - times[-7]) / 6, "megabytes": megabytes}))


def compare(workload):
    rounds = {loop: [] for loop in WORKLOADS[workload][1]}
    for _ in range(ROUNDS):
        for loop, results in rounds.items():
            command = [sys.executable, __file__, workload, loop]
            printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            results.append(json.loads(printed.splitlines()[-1]))
    peaks = {loop: statistics.median(result["megabytes"] for result in results) for loop, results in rounds.items()}
    for loop, results in rounds.items():
        line = f"{workload}, {loop}: {peaks[loop]:.0f} MB, {peaks[loop] - peaks['bare']:.0f} above the bare loop"
        if workload == "whisper":
            ratios = [ours["seconds"] / bare["seconds"] for ours, bare in zip(results, rounds["bare"], strict=True)]
            seconds, ratio = statistics.median(result["seconds"] for result in results), statistics.median(ratios)
            line += f"; {seconds:.3g} s a step, {ratio:.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        measure(*sys.argv[1:])
    else:
        for name in sys.argv[1:] or WORKLOADS:
            compare(name)
