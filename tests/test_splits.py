"""Every recipe keeps held-out data out of training, and scores all of it."""

import hashlib
import json
import math
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image
from test_asr import tiny_ctc, tiny_whisper

import trainlab as tl
from trainlab.recipes.asr.models import load_recogniser
from trainlab.recipes.asr.transcribing import transcribe_file
from trainlab.recipes.mesh.files import read_npz, write_obj

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def sound(number, seconds=0.5):
    return np.random.default_rng(number).uniform(-0.2, 0.2, int(8000 * seconds)).astype("float32")


def write_sound(path, number, seconds=0.5):
    tl.audio.write_audio(path, sound(number, seconds), 8000)


def write_table(path, header, rows):
    with open(path, "w") as table:
        table.write("\n".join([header, *(",".join(map(str, row)) for row in rows)]))


def save_recogniser(folder, make=tiny_ctc):
    for part in make(folder):
        part.save_pretrained(folder / "base")
    return {"model.name": str(folder / "base"), "model.lora": False, "previews": 0}


# Each of these writes its samples under the given paths, where equal numbers mean equal content, and gives the options.
def for_classify(folder, samples):
    for name, number in samples.items():
        write_sound(folder / "data" / f"{name}.wav".replace("/", f"/{'ab'[number % 2]}/"), number)
    return {"data.path": "data", "export": False}


def for_asr(folder, samples):
    for name, number in samples.items():
        write_sound(folder / f"{name}.wav", number)
    write_table(folder / "rows.csv", "path,text", [(f"{name}.wav", "hello") for name in samples])
    return save_recogniser(folder) | {"data.path": "rows.csv"}


def for_pairs(folder, samples):
    for at, (name, number) in enumerate(samples.items()):
        write_sound(folder / f"data/noisy/{name}.wav", 1000 + at)
        write_sound(folder / f"data/clean/{name}.wav", number)
    return {"data.path": "data", "metrics": ["si_sdr"], "data.seconds": 0.25}


def for_mixing(folder, samples):
    for_pairs(folder, samples)
    write_sound(folder / "noise/hum.wav", 999, 3)
    return {"data.clean": "data/clean", "data.noise": "noise", "metrics": ["si_sdr"], "data.seconds": 0.25}


def for_shards(folder, samples, suffix="tar"):
    shards = {}
    for at, (name, number) in enumerate(samples.items()):
        sides = {"noisy.wav": (sound(1000 + at), 8000), "clean.wav": (sound(number), 8000)}
        shards.setdefault(name.split("/")[0], []).append({"__key__": name.split("/")[1], **sides})
    for shard, pairs in shards.items():
        tl.write_shards(pairs, folder / f"data/corpus-{shard}-000.{suffix}")
    return {"data.path": f"data/*.{suffix}", "metrics": ["si_sdr"], "data.seconds": 0.25}


def for_compressed_shards(folder, samples):
    return for_shards(folder, samples, "tgz")


def for_ocr(folder, samples):
    for name, number in samples.items():
        (file := folder / f"data/{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(256, size=(32, 64), dtype="uint8")).save(file)
    words = ["cat", "dog", "owl", "hen", "fox"]
    write_table(
        folder / "data/labels.csv", "path,label", [(f"{name}.png", words[at % 5]) for name, at in samples.items()]
    )
    return {"data.path": "data", "export": False}


def for_samplernn(folder, samples):
    for name, number in samples.items():
        write_sound(folder / f"data/{name}.wav", number, 0.1)
    return {"data.path": "data", "data.seconds": 0.1, "generate.count": 0, "model.hidden": 8, "batch_size": 2}


def for_mesh(folder, samples):
    poses = read_npz(tl.data_samples() / "mesh/body_poses.npz")
    for name, number in samples.items():
        (file := folder / f"data/{name}.obj").parent.mkdir(parents=True, exist_ok=True)
        write_obj(file, poses[number], poses.faces)
    return {"data.path": "data", "data.frequencies": 16, "model.latent": 2, "previews": 0}


FORMS = {
    for_classify: "classify",
    for_asr: "asr",
    for_pairs: "denoise",
    for_mixing: "denoise",
    for_shards: "denoise",
    for_compressed_shards: "denoise",
    for_ocr: "ocr",
    for_samplernn: "samplernn",
    for_mesh: "mesh",
}
every_form = pytest.mark.parametrize("write", FORMS, ids=lambda write: write.__name__)


def numbers_in(trainer):
    """The content numbers in each set, for samples whose names hold them after an "n"."""
    sets = trainer.datasets()
    return {role: {int(name.rsplit("_n", 1)[1][:2]) for name in names_in(sets[role])} for role in sets}


def names_in(dataset):
    if isinstance(dataset, tl.ShardStream):
        return [name for name, *_ in dataset.named_files()]
    return [dataset.sample_id(index) for index in range(len(dataset))]


def named_samples():
    """Three named sets, where training has a copy of one validation sample and of one test sample."""
    numbers = {"training": [*range(12), 12, 16], "dev": range(12, 16), "eval": range(16, 20)}
    return {f"{folder}/{folder[0]}_n{number:02}": number for folder in numbers for number in numbers[folder]}


@every_form
def test_named_splits_are_kept_and_their_copies_are_not_trained_on(write, tmp_path):
    trainer = tl.recipe(FORMS[write], write(tmp_path, named_samples()), steps=1, run_dir="run")
    assert numbers_in(trainer) == {"train": {*range(12)}, "valid": {*range(12, 16)}, "test": {*range(16, 20)}}
    run = trainer.fit()
    said = json.loads((run.path / "run.json").read_text())["split"]
    assert "12 to train on, 4 to validate on, 4 to test on" in said and said in (run.path / "train.log").read_text()
    assert run.recipe().finish(trainer, run)


@every_form
def test_copies_stay_on_one_side_whatever_the_seed(write, tmp_path):
    samples = {f"{folder}/{folder}_n{number:02}": number for folder in "xy" for number in range(20)}
    options = write(tmp_path, samples)
    first, second = (numbers_in(tl.recipe(FORMS[write], options, seed=seed)) for seed in (0, 1))
    assert first == second and first["valid"] and not first["train"] & (first["valid"] | first.get("test", set()))


@pytest.mark.parametrize("write", [for_classify, for_asr, for_pairs, for_ocr], ids=lambda write: write.__name__)
def test_a_validation_set_inside_the_data_is_not_trained_on(write, tmp_path):
    samples = {f"{'kept' if number < 4 else 'rest'}/a_n{number:02}": number for number in range(12)}
    options, kept = write(tmp_path, samples), [*samples][:4]
    if write is for_classify:
        for label in "ab":
            shutil.move(f"data/rest/{label}", "data")
    write_table("kept.csv", "path,text", [(f"{name}.wav", "hello") for name in kept])
    write_table(
        "kept.txt",
        "path,label",
        [(f"data/{name}.png", word) for name, word in zip(kept, ["cat", "dog", "owl", "hen"], strict=True)],
    )
    inside = {
        for_classify: {"data.valid_path": "data/kept"},
        for_asr: {"data.valid_path": "kept.csv"},
        for_pairs: {"data.valid_noisy": "data/noisy/kept", "data.valid_clean": "data/clean/kept"},
        for_ocr: {"data.valid_path": "kept.txt"},
    }
    assert numbers_in(tl.recipe(FORMS[write], options | inside[write])) == {
        "train": {*range(4, 12)},
        "valid": {0, 1, 2, 3},
    }


@pytest.mark.parametrize("column", ["speaker_id", "fold"])
@pytest.mark.parametrize("form", ["classify", "asr", "ocr", "pairs", "tar", "tgz"])
def test_a_column_keeps_its_samples_together(form, column, tmp_path):
    samples = {f"a/a_n{number:02}": number for number in range(30)}
    if form in ("tar", "tgz"):
        sides = [{"noisy.wav": (sound(99 + at), 8000), "clean.wav": (sound(at), 8000)} for at in range(30)]
        tl.write_shards(
            [{"__key__": name, "json": {column: at % 5}, **sides[at]} for name, at in samples.items()], f"a.{form}"
        )
        options = {"data.path": f"a.{form}"}
    elif form == "pairs":
        options = for_pairs(tmp_path, samples) | {"data.pair_by": "pairs.csv"}
        write_table(
            "pairs.csv",
            f"noisy,clean,{column}",
            [(f"{name}.wav", f"{name}.wav", at % 5) for name, at in samples.items()],
        )
    else:
        options, suffix = (for_ocr(tmp_path, samples), "png") if form == "ocr" else (for_asr(tmp_path, samples), "wav")
        options = {"data.path": "rows.csv", "export": False} if form == "classify" else options
        rows = [(f"{name}.{suffix}", ["cat", "dog", "owl"][at % 3], at % 5) for name, at in samples.items()]
        write_table("data/labels.csv" if form == "ocr" else "rows.csv", f"path,text,{column}", rows)
    numbers = numbers_in(tl.recipe(form if form in FORMS.values() else "denoise", options))
    train, valid = ({number % 5 for number in numbers[role]} for role in ("train", "valid"))
    assert (len(train), len(valid), len(numbers["train"] | numbers["valid"])) == (4, 1, 30)


def test_sets_in_sibling_folders_and_named_noise(tmp_path):
    for name, number in named_samples().items():
        folder, stem = name.split("/")
        write_sound(f"data/{folder}/noisy/{stem}.wav", 100 + number)
        write_sound(f"data/{folder}/clean/{stem}.wav", number)
    assert numbers_in(tl.recipe("denoise", {"data.path": "data"}))["test"] == {*range(16, 20)}
    for number, name in enumerate(["hum", "testing/rain"]):
        write_sound(f"noise/{name}.wav", 200 + number)
    sets = tl.recipe("denoise", {"data.clean": "data/training/clean", "data.noise": "noise"}).datasets()
    assert sets["train"].noise_names == sets["valid"].noise_names == ["hum.wav"]


def test_folds_are_not_classes_and_a_class_called_train_is_refused(tmp_path):
    options = for_classify(tmp_path, {f"fold{number // 4}/a_n{number:02}": number for number in range(20)})
    trainer = tl.recipe("classify", options)
    assert trainer.datasets()["train"].classes == ["a", "b"]
    assert len({number // 4 for number in numbers_in(trainer)["valid"]}) == 1
    write_sound("data/train/whistle.wav", 99)
    with pytest.raises(tl.TrainlabError, match="If it is a class, rename it"):
        tl.recipe("classify", options)


@pytest.mark.parametrize("make", [tiny_ctc, tiny_whisper])
def test_asr_scores_rows_that_it_cannot_train_on(make, tmp_path):
    for number, seconds in enumerate([1, 1, 1, 1, 31]):
        write_sound(f"{number}.wav", number, seconds)
    rows = [("0.wav", "hello"), ("1.wav", "hello there"), ("2.wav", "good day"), ("3.wav", "gate 7"), ("4.wav", "long")]
    write_table("train.csv", "path,text", rows[:1])
    write_table("all.csv", "path,text", rows[1:])
    write_table("easy.csv", "path,text", rows[1 : 3 if make is tiny_ctc else 4])
    options = save_recogniser(tmp_path, make) | {"data.path": "train.csv", "batch_size": 1}
    easy = tl.recipe("asr", options | {"data.valid_path": "easy.csv"}).validate()
    trainer = tl.recipe("asr", options | {"data.valid_path": "all.csv", "batch_size": 4})
    scores = trainer.validate()
    assert scores["valid/loss"] == pytest.approx(easy["valid/loss"], rel=1e-4) and not scores.problems
    assert len(trainer.datasets()["valid"]) == 4
    if make is tiny_ctc:  # A random Whisper is too slow to ask again.
        speech = load_recogniser(options["model.name"], "en")[1]
        heard = [transcribe_file(trainer.model.eval(), speech, name) for name, _ in rows[1:]]
        assert scores["valid/wer"] == pytest.approx(tl.metrics.wer(heard, [text for _, text in rows[1:]]))


def test_ocr_scores_a_label_that_is_too_long_as_misread(tmp_path):
    options = for_ocr(tmp_path, named_samples())
    table = tmp_path / "data/labels.csv"
    table.write_text(table.read_text().replace("d_n13.png,hen", "d_n13.png," + "hen" * 20))
    trainer = tl.recipe("ocr", options)
    scores = trainer.validate()
    assert len(trainer.datasets()["valid"]) == 4 and math.isfinite(scores["valid/loss"]) and not scores.problems
    assert scores["valid/cer"] > 0.8


@pytest.mark.parametrize("write", [for_pairs, for_mixing], ids=lambda write: write.__name__)
def test_denoise_hears_the_end_of_a_long_recording(write, tmp_path):
    options = write(tmp_path, {"train/a": 0, "dev/b": 1}) | {"data.sample_rate": 8000, "model.hidden": 8}
    write_sound("data/noisy/dev/b.wav", 2, 130)
    losses = []
    for gain in (1, 4):
        (tmp_path / "data/clean/dev/b.wav").unlink()
        tl.audio.write_audio("data/clean/dev/b.wav", np.r_[sound(3, 125), gain * sound(4, 5)], 8000)
        losses.append((trainer := tl.recipe("denoise", options)).validate()["valid/loss"])
    assert losses[0] != losses[1] and names_in(trainer.datasets()["valid"]) == ["dev/b.wav@0.000", "dev/b.wav@65.000"]


def checksum_of(trainer):
    names = {role: names_in(dataset) for role, dataset in sorted(trainer.datasets().items())}
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:8]


# The checksums of the sets that trainlab 0.1.0 made of `named_samples`.
RELEASED = {
    "for_classify": "f6db8b7f",
    "for_asr": "8704b0d4",
    "for_pairs": "b0a52ad2",
    "for_mixing": "b0a52ad2",
    "for_shards": "fda454d3",
    "for_compressed_shards": "fda454d3",
    "for_ocr": "b20c4760",
    "for_samplernn": "620977c3",
    "for_mesh": "bd31b621",
}


@every_form
def test_a_run_that_lacks_a_split_version_resumes_with_the_first(write, tmp_path):
    options = write(tmp_path, named_samples())
    run = tl.recipe(FORMS[write], options | {"data.split_version": 1}, steps=1, run_dir="run").fit()
    recorded = yaml.safe_load((run.path / "options.yaml").read_text())
    del recorded["config"]["data"]["split_version"]
    (run.path / "options.yaml").write_text(yaml.safe_dump(recorded))
    for steps in (2, 3):
        trainer = tl.recipe(FORMS[write], options, steps=steps, run_dir="run")
        assert checksum_of(trainer) == RELEASED[write.__name__] and trainer.fit().summary()["step"] == steps


def test_a_user_splits_a_manifest_shards_or_paths(tmp_path):
    for number in range(12):
        write_sound(f"{number}.wav", number)
    rows = [(f"{number}.wav", number % 4, "test" if number == 11 else "train") for number in range(12)]
    write_table("rows.csv", "path,client_id,split", rows)
    parts = tl.split(tl.Manifest("rows.csv"), 0.25)
    assert parts.test.names == ["11.wav"] and len({entry.columns["speaker"] for entry in parts.valid.entries}) == 1

    for shard, numbers in {"train": range(10), "test": [9, 10]}.items():
        samples = ({"__key__": f"{shard}{at}", "wav": tmp_path / f"{at}.wav", "cls": 1} for at in numbers)
        tl.write_shards(samples, f"shards/{shard}.tar")
    train, valid = tl.Shards("shards").split(0.3)
    assert sorted(train.names + valid.names) == [f"train{number}" for number in range(9)]

    paths = [tmp_path / f"{number}.wav" for number in range(12)]
    parts = tl.split(paths, valid=paths[:2])
    assert parts.train == paths[2:11] and "The valid set was given" in str(parts)
    assert parts.test == paths[11:] and "read from rows.csv" in str(parts)  # That table lies beside the files.
