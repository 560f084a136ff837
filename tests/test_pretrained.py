"""Models of `transformers` and `peft` with the one-liner, on tiny random configurations."""

import shutil
import warnings

import datasets
import peft
import pytest
import safetensors.torch
import torch
import transformers
from jobs import assert_same_run
from tokenizers import Tokenizer, models

import trainlab as tl

SIZES = (2, 19, 3, 12, 5, 7, 16, 4)


def tokens(size):
    return torch.randint(3, 30, (size,), generator=torch.Generator().manual_seed(size)).tolist()


def gpt(vocab_size=30, **more):
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0) | {"bos_token_id": 1, "eos_token_id": 1}
    config = transformers.GPT2Config(
        vocab_size=vocab_size, n_layer=1, n_embd=16, n_head=1, n_positions=32, **drops | more
    )
    items = [{"input_ids": tokens(size), "attention_mask": [1] * size, "labels": tokens(size)} for size in SIZES]
    return transformers.GPT2LMHeadModel(config), items


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(vocab_size=30, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    items = [{"input_ids": tokens(n + 1), "attention_mask": [1] * (n + 1), "labels": tokens(n)} for n in SIZES]
    return transformers.T5ForConditionalGeneration(config), items


def wav2vec2(reduction="mean"):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    convolutions = {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [10], "feat_extract_norm": "layer"}
    drops = [
        "hidden_dropout",
        "activation_dropout",
        "attention_dropout",
        "final_dropout",
        "layerdrop",
        "mask_time_prob",
    ]
    config = transformers.Wav2Vec2Config(
        vocab_size=30, ctc_loss_reduction=reduction, **sizes, **convolutions, **dict.fromkeys(drops, 0.0)
    )
    items = [{"input_values": torch.randn(300).tolist(), "labels": tokens(size)} for size in SIZES]
    return transformers.Wav2Vec2ForCTC(config), items


def bert():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    drops = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=30, num_labels=3, **sizes, **drops)
    items = [{"input_ids": tokens(size), "attention_mask": [1] * size, "label": size % 3} for size in SIZES]
    return transformers.BertForSequenceClassification(config), items


def summed_ctc():
    return wav2vec2("sum")


def trainer(model, items, run_dir, **options):
    data = datasets.Dataset.from_list([item | {"id": f"s{at}", "note": "text"} for at, item in enumerate(items)])
    options = {"train": data, "batch_size": 8, "shuffle": False, "run_dir": run_dir, "progress": False} | options
    return tl.Trainer(model, None, torch.optim.SGD(model.parameters(), 0.1), **options)


def own_loss(model, items):
    batch = tl.pad_collate(items)
    return model(**{"labels" if key == "label" else key: value for key, value in batch.items()}).loss


@pytest.mark.parametrize("make", [gpt, t5, wav2vec2, summed_ctc, bert])
@pytest.mark.parametrize(("batch_size", "accumulate"), [(8, 1), (2, 4), (1, 8)])
def test_a_step_is_one_large_batch_and_each_sample_has_its_own_loss(tmp_path, make, batch_size, accumulate):
    torch.manual_seed(0)
    plain, items = make()
    alone = [own_loss(plain, [item]).item() for item in items]
    (loss := own_loss(plain, items)).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()

    torch.manual_seed(0)
    model, _ = make()
    with warnings.catch_warnings(action="error", category=tl.TrainlabWarning):
        run = trainer(model, items, tmp_path, batch_size=batch_size, accumulate=accumulate).fit(steps=1)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4)
    assert run.summary()["latest"]["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    recorded = run.sample_losses()
    assert recorded["sample"].tolist() == [f"s{at}" for at in range(8)]
    assert recorded["value"].tolist() == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"compile": {"backend": "aot_eager"}}], ids=str)
def test_tokens_count_in_half_precision_and_when_compiled(tmp_path, options):
    model, items = gpt()
    wanted = own_loss(model, items).item()
    run = trainer(model, items, tmp_path, batch_size=4, accumulate=2, **options).fit(steps=1)
    assert run.summary()["latest"]["train/loss"] == pytest.approx(wanted, rel=2e-3)
    assert len(run.sample_losses()) == 8


def test_a_loss_of_several_terms_is_trained_as_it_is_and_said(tmp_path):
    config = bert()[0].config
    config.num_labels = 2
    model = transformers.BertForQuestionAnswering(config)
    items = [{"input_ids": tokens(5), "start_positions": 1, "end_positions": at % 4} for at in range(8)]
    wanted = own_loss(model, items).item()
    with pytest.warns(tl.TrainlabWarning, match="not simply one of torch's stock losses"):
        run = trainer(model, items, tmp_path).fit(steps=1)
    assert run.summary()["latest"]["train/loss"] == pytest.approx(wanted)


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(0)
    gpt(vocab_size=20_000, resid_pdrop=0.1)[0].save_pretrained(tmp_path / "base")
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a").save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def lora(base, run_dir, **options):
    torch.manual_seed(1)
    model = transformers.GPT2LMHeadModel.from_pretrained(base)
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
    return trainer(model, gpt()[1], run_dir, batch_size=2, checkpoint_every="2 steps", **options)


@pytest.mark.parametrize("ema", [None, 0.9])
def test_frozen_weights_are_stored_once_and_the_run_stands_alone(tmp_path, base, ema):
    whole = lora(base, tmp_path / "whole", ema=ema).fit(steps=6)
    (shared,) = whole.path.glob("checkpoints/frozen/*")
    assert max(file.stat().st_size for file in whole.checkpoints()["file"]) < shared.stat().st_size / 10

    first = lora(base, tmp_path / "first", ema=ema)
    first.fit(steps=3)
    fork = first.fork(run_dir=tmp_path / "fork").run.path
    shutil.rmtree(tmp_path / "first")
    assert len(tl.Run(fork).weights()) == len(first.model.state_dict())
    lora(base, tmp_path / "parts", ema=ema).fit(steps=3)
    shutil.move(tmp_path / "parts", tmp_path / "moved")
    assert_same_run(lora(base, tmp_path / "moved", ema=ema).fit(steps=6).path, whole.path)

    shared.unlink()
    with pytest.raises(tl.TrainlabError, match=f"{shared.name}, which is missing"):
        whole.weights()


def test_a_changed_base_is_refused(tmp_path, base):
    lora(base, tmp_path / "run").fit(steps=2)
    gpt(vocab_size=20_000, resid_pdrop=0.1)[0].save_pretrained(base)
    with pytest.raises(tl.TrainlabError, match="a different frozen base, in base_model.*wte"):
        lora(base, tmp_path / "run").fit(steps=4)


def test_frozen_weights_that_a_plugin_changes_are_saved_and_pruned(tmp_path, base):
    class Decay(tl.Plugin):
        def on_step(self, training, step):
            training.model.get_input_embeddings().weight.data.mul_(0.5)

    own = lora(base, tmp_path / "run", plugins=[Decay()], keep_last=1)
    run = own.fit(steps=12)
    torch.testing.assert_close(run.weights("latest"), own.model.state_dict(), rtol=0, atol=0)
    assert len(list(run.path.glob("checkpoints/frozen/*"))) <= len(run.checkpoints())


def test_what_is_saved_loads_elsewhere(tmp_path, base):
    own = lora(base, tmp_path / "run")
    run, given = own.fit(steps=8), torch.tensor([tokens(6)])
    wanted = own.model.eval()(input_ids=given).logits
    untouched = transformers.GPT2LMHeadModel.from_pretrained(base)
    assert not torch.allclose(untouched(given).logits, wanted, atol=1e-5)

    adapter = peft.PeftModel.from_pretrained(untouched, run.save_pretrained(tmp_path / "adapter"))
    merged = transformers.AutoModelForCausalLM.from_pretrained(run.save_pretrained(tmp_path / "merged", merged=True))
    for loaded in (adapter, merged):
        torch.testing.assert_close(loaded(input_ids=given).logits, wanted)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").get_vocab()["c"] == 2
    with pytest.raises(tl.TrainlabError, match="already holds"):
        run.save_pretrained(base, merged=True)

    file = run.save_safetensors(tmp_path / "all.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file(file), own.model.state_dict())
    (again := lora(base, tmp_path / "again", init_from=file)).fit(steps=0)
    torch.testing.assert_close(again.model.state_dict(), own.model.state_dict())


def test_a_collator_of_transformers_gets_only_what_the_model_takes(tmp_path, base):
    collator = transformers.DataCollatorWithPadding(transformers.AutoTokenizer.from_pretrained(base))
    run = trainer(*bert(), tmp_path / "run", collate_fn=collator).fit(steps=1)
    assert {*run.suspects()["sample"]} == {f"s{at}" for at in range(8)}


def test_a_sample_rate_that_gives_no_previews_is_said(tmp_path):
    with pytest.warns(tl.TrainlabWarning, match="sample_rate gives no audio previews"):
        assert trainer(*gpt(), tmp_path, sample_rate=16000).fit(epochs=1).previews().empty
