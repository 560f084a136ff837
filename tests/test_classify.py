"""The classify recipe on folders and manifests, and the way from its suspects through a review to a fork."""

import json
import shutil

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
DIGITS, WORDS = tl.data_samples() / "digits", ("one", "six", "zero")
BRIEF = {
    "steps": 120,
    "scheduler.steps": 120,
    "batch_size": 16,
    "model.channels": 8,
    "export": False,
    "progress": False,
}


def copied(folder, pattern):
    for word in WORDS:
        (folder / word).mkdir(parents=True)
        for file in (DIGITS / word).glob(pattern):
            shutil.copy(file, folder / word)
    return folder


def disguised(source, path):
    tl.audio.write_audio(path, np.r_[np.zeros(999), tl.audio.read_audio(source, 22050)[0] / 3], 22050)


@pytest.fixture(scope="module")
def messy(tmp_path_factory):
    root = tmp_path_factory.mktemp("messy")
    train, valid = copied(root / "train", "*_0[0-3].flac"), copied(root / "valid", "*_14.flac")
    (train / "six" / "theo_02.flac").rename(train / "one" / "wrong.flac")
    disguised(train / "zero" / "lucas_01.flac", valid / "zero" / "leaked.wav")
    disguised(train / "zero" / "george_03.flac", train / "one" / "twin.wav")
    return root, tl.recipe(
        "classify", BRIEF | {"data.path": train, "data.valid_path": valid}, run_dir=root / "run"
    ).fit()


def test_the_suspects_are_the_planted_faults(messy):
    with pytest.warns(tl.TrainlabWarning, match="1 of the valid set's .* Without them, valid/loss would be .*accuracy"):
        table = messy[1].suspects().set_index("sample")
    assert {*table.index[table["flagged"]]} == {
        "one/wrong.flac",
        "one/twin.wav",
        "zero/george_03.flac",
        "zero/leaked.wav",
    }
    assert table.loc["one/wrong.flac", ["label", "likely_label", "verdict"]].tolist() == [
        "one",
        "six",
        "probably wrong",
    ]
    assert table.loc["zero/leaked.wav", ["partner", "partner_set"]].tolist() == ["zero/lucas_01.flac", "train"]
    assert table.index[0] == "one/twin.wav" and "which is labelled zero" in table["reasons"].iloc[0][0]


def test_an_audit_against_another_folder_names_the_partner(messy):
    rows = json.loads(captured("audit", messy[0] / "valid", "--against", messy[0] / "train", "--json").out)
    assert {row["sample"]: row["partner"] for row in rows if row["partner"]} == {
        "zero/leaked.wav": "zero/lucas_01.flac"
    }


def test_a_reviewed_fork_trains_what_mended_files_would(messy):
    root, run = messy
    files = sorted(root.glob("[tv]*/*/*"))
    run.review.relabel("one/wrong.flac", "six"), run.review.exclude("one/twin.wav")
    run.review.exclude("zero/leaked.wav", "valid")
    fork = tl.Run(run.path).fork_reviewed(root / "fork").configure(num_workers=1).fit()
    table = fork.suspects().set_index("sample")
    assert table.loc["one/wrong.flac", ["label", "verdict"]].tolist() == ["six", ""]
    assert {"one/twin.wav", "zero/leaked.wav"}.isdisjoint(fork.sample_losses()["sample"])
    assert sorted(root.glob("[tv]*/*/*")) == files

    options = BRIEF | {"data.path": root / "train", "data.valid_path": root / "valid", "review": run.review.export()}
    afresh = tl.recipe("classify", options, run_dir=root / "afresh").fit()
    torch.testing.assert_close(fork.weights("latest"), afresh.weights("latest"), rtol=0, atol=0)


def test_the_run_and_its_export_predict_alike_on_any_length(messy, tmp_path):
    tl.audio.write_audio(
        long := tmp_path / "long.wav", np.tile(tl.audio.read_audio(DIGITS / "six/theo_12.flac")[0], 90), 8000
    )
    files = [DIGITS / "one/theo_12.flac", DIGITS / "zero/lucas_12.flac", long]
    assert list(json.loads(captured("predict", messy[1].path, *files[:2], "--json").out).values()) == ["one", "zero"]
    sources = messy[1].path, messy[1].export(tmp_path / "export")
    own, exported = (json.loads(captured("predict", one, *files, "--json", "--probabilities").out) for one in sources)
    for file, found in own.items():
        assert exported[file]["probabilities"] == pytest.approx(found["probabilities"], abs=1e-3)


def test_a_manifest_gives_several_labels_and_keeps_speakers_apart(tmp_path):
    files = [file for word in WORDS for file in (DIGITS / word).glob("*_0[01].flac")]
    rows = [f'{file},"{file.parent.name},speech",{file.stem[:-3]}' for file in files]
    (tmp_path / "list.csv").write_text("\n".join(["filename,labels,speaker", *rows]))
    trainer = tl.recipe("classify", BRIEF | {"data.path": tmp_path / "list.csv", "steps": 40}, run_dir=tmp_path / "run")
    train, valid = ({clip.group for clip in data.clips} for data in trainer.datasets().values())
    assert len(train) == 5 and len(valid - train) == 1
    assert trainer.fit().summary()["latest"]["valid/recall/speech"] == 1
    assert "speech" in json.loads(captured("predict", tmp_path / "run", files[0], "--json").out)[str(files[0])]


SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
ENCODERS = [
    transformers.Wav2Vec2Config(conv_dim=[8] * 7, intermediate_size=8, **SIZES),
    transformers.WhisperConfig(d_model=12, encoder_layers=2, decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8),
]


@pytest.mark.parametrize("config", ENCODERS, ids=["wav2vec2", "whisper"])
def test_a_pretrained_encoder_is_kept_in_the_run(tmp_path, config):
    (base := transformers.AutoModel.from_config(config).eval()).save_pretrained(tmp_path / "base")
    options = {"model.encoder": str(tmp_path / "base"), "data.path": copied(tmp_path / "data", "*_00.flac"), "steps": 3}
    run = tl.recipe("classify", BRIEF | options, run_dir=tmp_path / "run").fit()
    shutil.rmtree(tmp_path / "base")
    assert (
        json.loads(captured("predict", run.path, file := DIGITS / "one/theo_12.flac", "--json").out)[str(file)] in WORDS
    )
    if config.model_type == "whisper":  # whose features and layers the recipe calls by itself
        audio = 0.1 * torch.randn(1, 480_000)
        features = transformers.WhisperFeatureExtractor()(audio[0].numpy(), sampling_rate=16000, return_tensors="pt")
        wanted = base.get_encoder()(features.input_features, output_hidden_states=True).hidden_states[1]
        torch.testing.assert_close(run.model()._states(audio)[1][:, 5:-5], wanted[:, 5:-5], atol=1e-3, rtol=0)
