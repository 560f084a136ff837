"""The asr recipe on tiny random models, and once on the real smallest Whisper."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import trainlab as tl
import trainlab.cli.audit
import trainlab.cli.predict
import trainlab.cli.train  # adds the command
from trainlab.cli.app import captured

pytestmark = pytest.mark.filterwarnings("ignore")
PROMPTS = tl.data_samples() / "prompts"
SAID = {
    "auth-thankyou": "Thank you.",
    "agent-loginok": "Agent logged in.",
    "activated": "Activated.",
    "all-circuits-busy-now": "All circuits are busy now.",
    "agent-pass": "Please enter your password followed by the pound key.",
    "agent-loggedoff": "Agent logged off.",
}


def manifest(folder, said=SAID):
    rows = [{"audio_filepath": str(PROMPTS / f"{name}.ogg"), "text": text} for name, text in said.items()]
    (file := folder / "manifest.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return file


def tiny_whisper(folder):
    config = tl.utils.from_pretrained(transformers.AutoConfig, name := "openai/whisper-tiny")
    config.update({"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8})
    config.update({"encoder_attention_heads": 1, "decoder_attention_heads": 1})
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = tl.utils.from_pretrained(transformers.GenerationConfig, name)
    return model, tl.utils.from_pretrained(transformers.AutoProcessor, name)


def tiny_ctc(folder):
    symbols = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ'"]
    (folder / "vocab.json").write_text(json.dumps({symbol: at for at, symbol in enumerate(symbols)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(conv_dim=[8] * 7, layerdrop=0.0, **sizes))
    return model, transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)


@pytest.mark.parametrize(("make", "lora"), [(tiny_whisper, True), (tiny_ctc, True), (tiny_ctc, False)])
def test_it_resumes_exactly_and_then_needs_neither_the_base_nor_the_data(tmp_path, make, lora):
    torch.manual_seed(0)
    for part in make(tmp_path):
        part.save_pretrained(tmp_path / "base")
    words = [f"model.name={tmp_path / 'base'}", f"data.path={manifest(tmp_path)}", f"model.lora={lora}"]
    words += ["batch_size=2", "previews=1", "model.gradient_checkpointing=true", "scheduler.name=none"]
    for name, steps in [("whole", 4), ("parts", 2), ("parts", 4)]:
        outcome = captured("train", "asr", "--run-dir", tmp_path / name, f"steps={steps}", *words)
        assert outcome.status == 0, outcome
    runs = [tl.Run(tmp_path / name) for name in ("whole", "parts")]
    torch.testing.assert_close(*(run.weights("latest") for run in runs), rtol=0, atol=0)
    assert {*runs[0].sample_losses().query("set == 'train'")["step"]} == {1, 2, 3, 4}
    assert "valid/wer" in runs[0].summary()["baseline"]

    shutil.rmtree(tmp_path / "base"), (tmp_path / "manifest.jsonl").unlink()
    tl.audio.write_audio(silent := tmp_path / "silent.wav", np.zeros(8000), 8000)
    outcome = captured("predict", tmp_path / "whole", PROMPTS / "activated.ogg", silent, "--json")
    assert list(texts := json.loads(outcome.out)) == [str(PROMPTS / "activated.ogg"), str(silent)]
    assert texts[str(silent)] == ""
    assert captured("save", tmp_path / "whole", tmp_path / "merged", "--merged").status == 0
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "merged").feature_extractor.sampling_rate == 16000


def test_the_real_whisper_hears_a_wrong_transcript_and_a_long_recording(tmp_path):
    data = manifest(tmp_path, SAID | {"all-circuits-busy-now": "The weather tomorrow will be sunny."})
    options = {"data.path": data, "steps": 3, "batch_size": 2, "previews": 1, "progress": False}
    run = tl.recipe("asr", options, run_dir=tmp_path / "run").fit()
    worst = run.suspects().iloc[0]
    assert worst["flagged"] and worst["sample"].endswith("all-circuits-busy-now.ogg")
    assert "heard “all circuits are busy now" in worst["reasons"][0].lower()
    assert {*run.previews()["kind"]} == {"audio", "text"}
    assert 'class=\\"tl-texts' in tl.write_report(run, tmp_path / "report.html").read_text()

    clips = [np.r_[tl.audio.read_audio(PROMPTS / f"{name}.ogg", 8000)[0], np.zeros(8000)] for name in SAID]
    tl.audio.write_audio(long := tmp_path / "long.wav", np.concatenate(2 * clips), 8000)
    heard = json.loads(captured("predict", run.path, long, "--json").out)[str(long)]
    assert tl.audio.audio_info(long).seconds > 30 and tl.metrics.wer(heard, " ".join(2 * [*SAID.values()])) < 0.2


def test_without_the_model_or_a_network_there_is_one_line(tmp_path):
    environment = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "trainlab", "train", "asr"]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1 and "could not be downloaded" in done.stderr


def test_an_audit_takes_a_manifest(tmp_path):
    faults = {"added": "", "agent-user": "Yes.", "beep": "Please enter your agent number. " * 3, "nowhere": "Hello."}
    rows = json.loads(captured("audit", manifest(tmp_path, SAID | faults), "--json").out)
    reasons = {os.path.basename(row["sample"]): " ".join(row["reasons"]) for row in rows if row["flagged"]}
    wanted = {"added": "is empty", "agent-user": "far too short", "beep": "far too long", "nowhere": "is missing"}
    assert all(words in reasons[f"{name}.ogg"] for name, words in wanted.items()) and len(reasons) == 4
