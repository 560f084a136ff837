import huggingface_hub.constants
from doc_settings.common import refuse_warnings

huggingface_hub.constants.HF_HUB_OFFLINE = True
refuse_warnings()


def curve(name, score):
    return tl.Run.open(f"runs/{name}").history(score)["value"].tolist()


def afterwards():
    """Each example learns, and does what the page says of it."""
    before = tl.Run.open("runs/lora").summary()["baseline"]["valid/accuracy"]
    assert curve("lora", "valid/accuracy")[-1] > before + 0.1
    assert curve("unfreeze", "valid/accuracy")[-1] > before + 0.1
    body = tl.Run.open("runs/unfreeze").layers().query("layer == 'body.1'")
    assert all((body["state"] == "frozen") == (body["step"] <= 10))
    assert list(folds.trials()["status"]) == ["finished"] * 3 and len(folds.summary()) == 1
    assert curve("mixup", "valid/accuracy")[-1] > 0.7
    assert curve("diffusion", "valid/loss")[-1] < 0.4 and 0.5 < generated.std() < 1.5
    assert curve("separation", "valid/si_sdr")[-1] > 0.5
    roles = set(tl.Run.open("runs/separation").previews()["role"])
    assert roles == {"input", "output 1", "target 1", "output 2", "target 2"}
    first, last = curve("vocoder", "valid/mel_error")
    assert last < first
    assert set(tl.Run.open("runs/vocoder").previews()["role"]) == {"output", "target"}
    assert len(curve("notes", "head_norm")) == 4 and "halfway" in set(run.events()["kind"])
