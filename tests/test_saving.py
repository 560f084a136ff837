"""What `save_pretrained` writes gives the run's outputs when it is loaded in the usual way, or is refused."""

import os
import resource
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import prune

import trainlab as tl

TOKENS = torch.arange(3, 27).reshape(4, 6)
SIZES = {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
TEXT = [{"input_ids": row, "labels": row} for row in TOKENS]
CLASSES = [{"input_ids": row, "labels": at % 2} for at, row in enumerate(TOKENS)]


def trained(model, items, run_dir, lr=0.3, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    trainer = tl.Trainer(model, None, optimizer, train=items, batch_size=2, run_dir=run_dir, progress=False, **options)
    return trainer.fit(steps=4)


def assert_same_outputs(loaded, run, items):
    batch = torch.utils.data.default_collate(items)
    torch.testing.assert_close(loaded.eval()(**batch).logits, run.model()(**batch).logits, rtol=1e-4, atol=1e-5)


def assert_both_ways(run, fresh, items, folder):
    live = {name: weight.clone() for name, weight in run.trainer.model.state_dict().items()}
    assert_same_outputs(peft.PeftModel.from_pretrained(fresh, run.save_pretrained(folder / "adapter")), run, items)
    assert_same_outputs(type(fresh).from_pretrained(run.save_pretrained(folder / "whole", merged=True)), run, items)
    torch.testing.assert_close(run.trainer.model.state_dict(), live, rtol=0, atol=0)
    return load_file(folder / "adapter" / "adapter_model.safetensors")


def llama(folder, tied=True):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=tied)).save_pretrained(folder)
    return lambda: transformers.LlamaForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("ema", [None, 0.5])
def test_statistics_and_an_unfrozen_head(tmp_path, ema):
    def base():
        torch.manual_seed(0)
        sizes = {"num_channels": 1, "embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
        return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, layer_type="basic"))

    model = peft.get_peft_model(base(), peft.LoraConfig(r=2, target_modules=["convolution"]))
    model.base_model.model.classifier.requires_grad_()
    items = [{"pixel_values": torch.randn(1, 16, 16) - 5, "labels": at % 2} for at in range(4)]
    saved = assert_both_ways(trained(model, items, tmp_path / "run", ema=ema), base(), items, tmp_path)
    assert not any("base_layer" in name for name in saved)


@pytest.mark.parametrize("task", [None, "SEQ_CLS"])
def test_a_head_and_a_pooler_that_the_base_draws_at_random(tmp_path, task):
    transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)).save_pretrained(tmp_path / "base")
    first, second = (transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base") for _ in range(2))
    model = peft.get_peft_model(first, peft.LoraConfig(task_type=task))
    first.bert.embeddings.LayerNorm.requires_grad_()
    saved = assert_both_ways(trained(model, CLASSES, tmp_path / "run"), second, CLASSES, tmp_path)
    assert not any("word_embeddings" in name for name in saved)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [4, 31]},
        {"use_dora": True},
        {"init_lora_weights": "pissa_niter_1", "r": 2},
    ],
    ids=str,
)
def test_resized_embeddings_under_each_kind_of_lora(tmp_path, tied, options):
    load = llama(tmp_path / "base", tied)
    first, second = load(), load()
    for one in (first, second):
        one.resize_token_embeddings(33, mean_resizing=False)
    run = trained(peft.get_peft_model(first, peft.LoraConfig(**options)), TEXT, tmp_path / "run")
    assert_both_ways(run, second, TEXT, tmp_path)


def test_a_plain_lora_holds_nothing_of_its_base_even_when_that_is_gone(tmp_path):
    load = llama(tmp_path / "base")
    run, fresh = trained(peft.get_peft_model(load(), peft.LoraConfig()), TEXT, tmp_path / "run"), load()
    assert all("lora_" in name for name in assert_both_ways(run, load(), TEXT, tmp_path / "there"))
    shutil.move(tmp_path / "base", tmp_path / "elsewhere")
    run.trainer.model.peft_config["default"].base_model_name_or_path = None  # or peft would ask the hub for it
    assert all("lora_" in name for name in assert_both_ways(run, fresh, TEXT, tmp_path / "gone"))


@pytest.mark.parametrize("is_on_disk", [True, False])
def test_a_base_that_init_from_has_replaced(tmp_path, is_on_disk):
    def built():
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))

    base, donor = llama(tmp_path / "base", tied=False) if is_on_disk else built, llama(tmp_path / "donor")()
    with pytest.warns(tl.TrainlabWarning, match="nothing that fits .*lora_A"):
        run = trained(
            peft.get_peft_model(base(), peft.LoraConfig()), TEXT, tmp_path / "run", init_from=donor.state_dict()
        )
    name = "base_model.model.model.layers.0.self_attn.q_proj.base_layer.weight"
    assert torch.equal(run.weights()[name], donor.model.layers[0].self_attn.q_proj.weight)
    assert_both_ways(run, base(), TEXT, tmp_path)


def test_a_prompt_is_saved_with_an_unfrozen_norm_and_cannot_be_merged(tmp_path):
    load = llama(tmp_path / "base")
    model = peft.get_peft_model(load(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    model.base_model.model.norm.requires_grad_()
    run = trained(model, TEXT, tmp_path / "run")
    assert_same_outputs(peft.PeftModel.from_pretrained(load(), run.save_pretrained(tmp_path / "prompt")), run, TEXT)
    with pytest.raises(tl.TrainlabError, match="Leave it out to save the adapter"):
        run.save_pretrained(tmp_path / "whole", merged=True)


@pytest.mark.parametrize("is_peft", [True, False])
def test_an_adapter_with_a_name_of_its_own(tmp_path, is_peft):
    model = (load := llama(tmp_path / "base"))()
    norm, config = model.model.norm, peft.LoraConfig(target_modules=["v_proj"])
    if is_peft:
        model = peft.get_peft_model(model, config, "mine")
    else:
        model.add_adapter(config, "mine")
    norm.requires_grad_()
    run = trained(model, TEXT, tmp_path / "run")
    folder = run.save_pretrained(tmp_path / "saved") / ("mine" if is_peft else "")
    assert_same_outputs(peft.PeftModel.from_pretrained(load(), folder), run, TEXT)
    assert_same_outputs(transformers.AutoModelForCausalLM.from_pretrained(folder), run, TEXT)


def test_weights_that_were_untied_need_the_whole_model(tmp_path):
    base = llama(tmp_path / "base")()
    base.lm_head.weight = nn.Parameter(base.lm_head.weight.detach().clone())
    model = peft.get_peft_model(base, peft.LoraConfig())
    base.lm_head.requires_grad_()
    run = trained(model, TEXT, tmp_path / "run")
    with pytest.raises(tl.TrainlabError, match="one tied weight in the base. Pass merged=True"):
        run.save_pretrained(tmp_path / "saved")
    assert_same_outputs(type(base).from_pretrained(run.save_pretrained(tmp_path / "saved", merged=True)), run, TEXT)


def test_merging_into_the_tied_head_of_t5(tmp_path):
    sizes = {"vocab_size": 30, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    kind = transformers.T5ForConditionalGeneration
    kind(transformers.T5Config(**sizes, decoder_start_token_id=0)).save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(kind.from_pretrained(tmp_path / "base"), peft.LoraConfig(target_modules=["lm_head"]))
    assert_both_ways(trained(model, TEXT, tmp_path / "run"), kind.from_pretrained(tmp_path / "base"), TEXT, tmp_path)


CHANGES = {
    "classifier.0.weight": lambda model: setattr(model, "classifier", nn.Sequential(nn.Linear(8, 2))),
    "classifier.weight_orig": lambda model: prune.l1_unstructured(model.classifier, "weight", 0.5),
    "bert.encoder.layer.0": lambda model: model.bert.encoder.layer.pop(0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_model_that_its_config_does_not_describe_is_refused(tmp_path, name):
    CHANGES[name](model := transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES)))
    with pytest.raises(tl.TrainlabError, match=f"does not describe .*{name}.*save_safetensors"):
        trained(model, CLASSES, tmp_path / "run").save_pretrained(tmp_path / "saved")
    assert os.listdir(tmp_path) == ["run"]


def test_a_full_disk_leaves_nothing_and_blocks_nothing(tmp_path):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | {"vocab_size": 200_000}))
    run, limits = trained(model, TEXT, tmp_path / "run"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))
    try:
        with pytest.raises(tl.TrainlabError, match="Could not write .*saved: .*too large"):
            run.save_pretrained(tmp_path / "saved")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["run"]
    assert_same_outputs(type(model).from_pretrained(run.save_pretrained(tmp_path / "saved")), run, TEXT)


def bert(folder=None, **options):
    torch.manual_seed(0)
    sizes = SIZES | {"num_hidden_layers": 2, "initializer_range": 0.5}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    if folder:
        model.save_pretrained(folder)
    return type(model).from_pretrained(folder, **options) if folder else model


def with_lora(base, **options):
    return peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "target_modules": ["query"]} | options))


UNSAVED = {
    "classifier.0.weight": CHANGES["classifier.0.weight"],
    "classifier.weight_orig": CHANGES["classifier.weight_orig"],
    "bert.encoder.layer.1": lambda model: model.bert.encoder.layer.pop(1),
    "bert.pooler.activation": lambda model: setattr(model.bert.pooler, "activation", nn.ReLU()),
    "query.scaling": lambda model: model.bert.encoder.layer[0].attention.self.query.scale_layer(4),
}


@pytest.mark.parametrize("has_batch", [True, False])
@pytest.mark.parametrize("name", UNSAVED)
def test_an_adapter_for_a_changed_base_is_refused(tmp_path, name, has_batch):
    model = with_lora(base := bert(tmp_path / "base"))
    UNSAVED[name](base)
    run = trained(model, CLASSES if has_batch else Streamed(), tmp_path / "run")
    with pytest.raises(tl.TrainlabError, match=f"does not describe .*{name}.*save_safetensors"):
        run.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(CLASSES)


@pytest.mark.parametrize("options", [{"num_hidden_layers": 1}, {"layer_norm_eps": 0.1}], ids=str)
def test_a_changed_config_needs_the_whole_model(tmp_path, options):
    base = bert(tmp_path / "base", num_labels=3, ignore_mismatched_sizes=True, **options)
    run = trained(with_lora(base), CLASSES, tmp_path / "run")
    with pytest.raises(tl.TrainlabError, match="pass merged=True"):
        run.save_pretrained(tmp_path / "saved")
    assert_same_outputs(type(base).from_pretrained(run.save_pretrained(tmp_path / "saved", merged=True)), run, CLASSES)


def test_a_whole_model_with_another_activation_or_a_hook_is_refused(tmp_path):
    UNSAVED["bert.pooler.activation"](swapped := bert())
    (hooked := bert()).classifier.register_forward_hook(lambda module, inputs, output: output * 2)
    for at, (model, cause) in enumerate([(swapped, "bert.pooler.activation"), (hooked, "off by 50.00%")]):
        with pytest.raises(tl.TrainlabError, match=cause):
            trained(model, CLASSES, tmp_path / f"run{at}").save_pretrained(tmp_path / "saved")


def test_a_layer_that_an_earlier_run_trained(tmp_path):
    model = with_lora(base := bert())
    base.bert.pooler.requires_grad_()
    trained(model, CLASSES, tmp_path / "first")
    base.bert.pooler.requires_grad_(False)
    assert_both_ways(trained(model, CLASSES, tmp_path / "second"), bert(), CLASSES, tmp_path)


class Centred(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        torch.manual_seed(0)
        self.query = nn.Linear(1, 1)
        self.register_buffer("mean", torch.zeros(1), persistent=persistent)

    def forward(self, inputs):
        if self.training:
            self.mean.lerp_(inputs.mean(0), 0.5)
        return self.query(inputs - self.mean)


@pytest.mark.parametrize("persistent", [True, False])
def test_a_buffer_that_training_moves_must_be_persistent(tmp_path, persistent):
    model, inputs = with_lora(Centred(persistent)), torch.ones(4, 1)
    optimizer, items = torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.TensorDataset(inputs, inputs)
    run = tl.Trainer(model, nn.MSELoss(), optimizer, train=items, run_dir=tmp_path / "run", progress=False).fit(steps=2)
    if persistent:
        loaded = peft.PeftModel.from_pretrained(Centred(True), run.save_pretrained(tmp_path / "saved"))
        assert torch.equal(loaded(inputs), model.eval()(inputs))
    else:
        with pytest.raises(tl.TrainlabError, match="does not describe mean.*persistent"):
            run.save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize("is_mixed", [True, False])
def test_rounding_and_dropout_are_no_fault(tmp_path, is_mixed):
    load = llama(tmp_path / "base")
    model = with_lora(base := load().bfloat16(), target_modules=["v_proj"], lora_dropout=0.5, use_dora=True)
    base.model.norm.to(torch.float32 if is_mixed else torch.bfloat16).requires_grad_()
    run = trained(model, TEXT, tmp_path / "run", precision="bf16", ema=0.5)
    adapter = peft.PeftModel.from_pretrained(load(), run.save_pretrained(tmp_path / "adapter"))
    whole = type(base).from_pretrained(run.save_pretrained(tmp_path / "whole", merged=True))
    for loaded in (adapter, whole):
        torch.testing.assert_close(loaded.float()(TOKENS).logits, run.model().float()(TOKENS).logits, atol=0.01, rtol=0)


def test_a_weight_that_only_training_uses_is_no_fault(tmp_path):
    sizes = {"conv_dim": [8], "conv_kernel": [10], "conv_stride": [5], "num_conv_pos_embedding_groups": 2}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SIZES, **sizes))
    model.config.mask_time_prob = 0.0
    items = [{"input_values": torch.randn(400), "labels": row} for row in TOKENS]
    run = trained(model, items, tmp_path / "run", lr=1e-3)
    assert_same_outputs(type(model).from_pretrained(run.save_pretrained(tmp_path / "saved")), run, items)


def test_saving_leaves_the_collator_as_it_was(tmp_path):
    draws = np.random.default_rng(0)

    def shuffled(items):
        return torch.utils.data.default_collate([items[at] for at in draws.permutation(len(items))])

    run = trained(bert(), CLASSES, tmp_path / "run", collate_fn=shuffled)
    before = draws.bit_generator.state
    run.save_pretrained(tmp_path / "saved")
    assert draws.bit_generator.state == before


@pytest.mark.filterwarnings("ignore:init_from took")
@pytest.mark.parametrize("options", [{}, {"use_dora": True, "task_type": "SEQ_CLS"}], ids=str)
def test_init_from_takes_an_adapter_whole_or_refuses_it(tmp_path, options):
    model = with_lora(base := bert(tmp_path / "base"), **options)
    base.bert.embeddings.requires_grad_()
    run = trained(model, CLASSES, tmp_path / "run")
    file = run.save_pretrained(tmp_path / "adapter") / "adapter_model.safetensors"
    for at, given in enumerate([file, run]):
        again = trained(with_lora(bert(), **options), CLASSES, tmp_path / f"again{at}", lr=0.0, init_from=given)
        assert_same_outputs(again.model(), run, CLASSES)
        for other in (bert(), with_lora(bert(), target_modules=["value"])):
            with pytest.raises(tl.TrainlabError, match="no place for .*query.lora_A.*merged=True"):
                trained(other, CLASSES, tmp_path / "refused", init_from=given)
    whole = run.save_pretrained(tmp_path / "whole", merged=True) / "model.safetensors"
    for at, other in enumerate([bert(), with_lora(bert(), task_type="SEQ_CLS")]):
        again = trained(other, CLASSES, tmp_path / f"merged{at}", lr=0.0, init_from=whole)
        assert_same_outputs(again.model(), run, CLASSES)


def test_init_from_refuses_what_an_adapter_would_spoil(tmp_path):
    headed = with_lora(bert(), task_type="SEQ_CLS").state_dict()
    with pytest.raises(tl.TrainlabError, match="no place for .*classifier.modules_to_save"):
        trained(with_lora(bert()), CLASSES, tmp_path / "head", init_from=headed)
    with pytest.raises(tl.TrainlabError, match="cut from its base by pissa"):
        trained(with_lora(bert(), init_lora_weights="pissa"), CLASSES, tmp_path / "cut", init_from=bert().state_dict())
