"""Models, collators, optimizers and schedules of `transformers`, and adapters of `peft`."""

import peft
import tokenizers
import torch
import transformers as hf
from differential import NAN_TOKEN, OPAQUE, SAMPLES, SPOILED, Setup, noise, sgd

import trainlab as tl

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def tokenizer():
    words = tokenizers.models.WordLevel({str(number): number for number in range(NAN_TOKEN)}, unk_token="1")
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", mask_token="2")


def texts(spoiled, labels):
    """Lists of tokens of several lengths, with `labels(index, tokens)`."""
    chance = torch.Generator().manual_seed(1)
    rows = [torch.randint(3, NAN_TOKEN, (4 + index % 5,), generator=chance).tolist() for index in range(SAMPLES)]
    if spoiled:
        rows[SPOILED] = [NAN_TOKEN] * len(rows[SPOILED])
    return [{"input_ids": row, "labels": labels(index, row)} for index, row in enumerate(rows)]


def own_loss(model, optimizer, data, **more):
    return Setup(model, optimizer, data, lambda model, batch: model(**batch).loss, **more)


def on_text(model, data, optimizer=sgd, collate=tl.pad_collate, **more):
    """Tokens cannot be NaN, so one token's embedding is."""

    def spoil(module, inputs, output):
        return output + torch.where(inputs[0] == NAN_TOKEN, torch.nan, 0)[..., None]

    for module in model.modules():
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings == 32:
            module.register_forward_hook(spoil)
    return own_loss(model, optimizer(model), data, collate=collate, **more)


def adamw(model):
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 0.01)


def llama(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=32, attention_dropout=0.1, **SMALL, **options))


def language_model(model, spoiled, **more):
    return on_text(model, texts(spoiled, lambda index, row: row), **more)


def bert_with_warmup_and_clipping(spoiled):
    model = hf.BertForSequenceClassification(hf.BertConfig(vocab_size=32, num_labels=3, **SMALL))
    data, collate = texts(spoiled, lambda index, row: index % 3), hf.DataCollatorWithPadding(tokenizer())
    setup = on_text(model, data, adamw, collate, options={"clip_norm": 0.1})
    setup.scheduler = hf.get_cosine_schedule_with_warmup(setup.optimizer, 2, 12)
    return setup


def bert_with_random_masking(spoiled):
    data = [{"input_ids": item["input_ids"]} for item in texts(spoiled, lambda index, row: None)]
    collate = hf.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.5, mask_replace_prob=0.5)
    return on_text(hf.BertForMaskedLM(hf.BertConfig(vocab_size=32, **SMALL)), data, adamw, collate)


def gpt2_with_tied_weights(spoiled):
    config = hf.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, n_positions=16)
    return language_model(hf.GPT2LMHeadModel(config), spoiled, optimizer=adamw)


def llama_with_gradient_checkpointing(spoiled):
    (model := llama(use_cache=False)).gradient_checkpointing_enable()
    return language_model(model, spoiled)


def llama_whose_rotary_table_grows(spoiled):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0}
    return language_model(llama(max_position_embeddings=7, rope_parameters=rope), spoiled)


def t5_with_adafactor(spoiled):
    config = hf.T5Config(
        vocab_size=32, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model, data = (
        hf.T5ForConditionalGeneration(config),
        texts(spoiled, lambda index, row: [3 + index] * (2 + index % 3)),
    )
    collate = hf.DataCollatorForSeq2Seq(tokenizer(), model)
    return on_text(model, data, lambda model: hf.Adafactor(model.parameters()), collate)


def whisper_with_a_frozen_encoder(spoiled):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    options = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    options |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1)
    config = hf.WhisperConfig(vocab_size=32, num_mel_bins=4, d_model=16, max_source_positions=5, dropout=0.1, **options)
    (model := hf.WhisperForConditionalGeneration(config)).freeze_encoder()
    features = noise(spoiled, 4, 10)
    data = [{"input_features": one, "labels": [2 + index] * (2 + index % 3)} for index, one in enumerate(features)]
    return own_loss(model, adamw(model), data, collate=tl.pad_collate)


def wav2vec2_with_ctc_and_masking(spoiled):
    front = {"conv_dim": [8], "conv_kernel": [4], "conv_stride": [4], "num_conv_pos_embeddings": 4}
    more = {"num_conv_pos_embedding_groups": 2, "mask_time_length": 2, "layerdrop": 0.3, "ctc_loss_reduction": "mean"}
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(vocab_size=8, **SMALL | {"num_hidden_layers": 2}, **front, **more))
    data = [
        {"input_values": one[: 60 + index], "labels": [1 + index % 7, 2, 3][: 1 + index % 3]}
        for index, one in enumerate(noise(spoiled, 80))
    ]

    def loss(model, batch):
        return model(**batch, attention_mask=(batch["input_values"] != 0).long()).loss

    return Setup(model, sgd(model, 0.002), data, loss, collate=tl.pad_collate)


def images(spoiled):
    return [{"pixel_values": one, "labels": index % 3} for index, one in enumerate(noise(spoiled, 3, 16, 16))]


def vit_unfrozen_in_mid_run(spoiled):
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=8, num_labels=3, **SMALL))
    model.vit.requires_grad_(False)
    setup = own_loss(model, adamw(model), images(spoiled))

    def unfreeze(epoch):
        if epoch == 1:
            setup.optimizer.add_param_group({"params": model.vit.requires_grad_(True).parameters(), "lr": 0.001})

    setup.after_epoch = unfreeze
    return setup


def resnet_with_batch_norm(spoiled):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=3)
    return own_loss(model := hf.ResNetForImageClassification(config), sgd(model), images(spoiled))


def adapted(config, spoiled):
    return language_model(peft.get_peft_model(llama(), config), spoiled, optimizer=adamw)


def peft_lora(spoiled):
    return adapted(peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1), spoiled)


def peft_dora_with_a_trained_head(spoiled):
    return adapted(peft.LoraConfig(task_type="CAUSAL_LM", r=2, use_dora=True, modules_to_save=["lm_head"]), spoiled)


def peft_ia3(spoiled):
    return adapted(peft.IA3Config(task_type="CAUSAL_LM"), spoiled)


def peft_prompt_tuning(spoiled):
    return adapted(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), spoiled)


def peft_adalora_with_its_rank_allocator(spoiled):
    config = peft.AdaLoraConfig(task_type="CAUSAL_LM", init_r=4, target_r=2, tinit=1, tfinal=2, total_step=12)
    setup = adapted(config, spoiled)
    setup.after_step, setup.warning = setup.model.base_model.update_and_allocate, OPAQUE
    return setup


SETUPS = [
    bert_with_warmup_and_clipping,
    bert_with_random_masking,
    gpt2_with_tied_weights,
    llama_with_gradient_checkpointing,
    llama_whose_rotary_table_grows,
    t5_with_adafactor,
    whisper_with_a_frozen_encoder,
    wav2vec2_with_ctc_and_masking,
    vit_unfrozen_in_mid_run,
    resnet_with_batch_norm,
    peft_lora,
    peft_dora_with_a_trained_head,
    peft_ia3,
    peft_prompt_tuning,
    peft_adalora_with_its_rank_allocator,
]
