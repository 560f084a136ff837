"""A LoRA step of Whisper in a bare loop, in the Hugging Face Trainer and in trainlab: its time, and the peak memory.

Each takes 15 steps on the same batch of two clips, in a process of its own, three times in turn. The last six are
timed, since trainlab measures the layers at steps 2, 4 and 8. The LoRA is in the encoder's attention and in the
decoder's.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

import peft
import torch
import transformers

STEPS, BATCH, ROUNDS = 15, 2, 3


def parts():
    torch.manual_seed(0)
    processor = transformers.AutoProcessor.from_pretrained(name := "openai/whisper-tiny")
    base = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
    features = processor.feature_extractor(0.1 * torch.randn(16000).numpy(), sampling_rate=16000).input_features[0]
    item = {"input_features": torch.tensor(features), "labels": torch.arange(100, 116)}
    return model, torch.optim.AdamW([one for one in model.parameters() if one.requires_grad]), [item] * BATCH * STEPS


def bare(model, optimizer, data, folder):
    for batch in torch.utils.data.DataLoader(data, BATCH):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def hugging_face(model, optimizer, data, folder):
    options = {"per_device_train_batch_size": BATCH, "max_steps": STEPS, "report_to": [], "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, **options)
    transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train()


def trainlab(model, optimizer, data, folder):
    import trainlab as tl

    tl.Trainer(model, None, optimizer, train=data, batch_size=BATCH, clip_norm=1.0, run_dir=folder).fit(steps=STEPS)


LOOPS = {loop.__name__: loop for loop in (bare, hugging_face, trainlab)}


def measure(name):
    (model, optimizer, data), times = parts(), []
    optimizer.register_step_post_hook(lambda *_: times.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        LOOPS[name](model, optimizer, data, folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([(times[-1] - times[-7]) / 6, peak]))


def main():
    found = {name: [] for name in LOOPS}
    for _ in range(ROUNDS):
        for name, own in found.items():
            done = subprocess.run([sys.executable, __file__, name], capture_output=True, text=True, check=True)
            own.append(json.loads(done.stdout.splitlines()[-1]))
    for name, own in found.items():
        for at, unit in enumerate(["s a step", "MB"]):
            ratios = [mine[at] / theirs[at] for mine, theirs in zip(own, found["bare"], strict=True)]
            size, ratio = statistics.median(one[at] for one in own), statistics.median(ratios)
            print(f"{name}: {size:.4g} {unit}, {ratio:.2f}× the bare loop ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
