"""Quantized bases and optimizers of `bitsandbytes` and `torchao`. `test_quantizers.py` runs them in a process apart."""

import peft
import torch
import transformers as hf
from differential import labelled, sgd, supervised
from torch import nn
from with_transformers import adamw, language_model

WIDTH = 64  # A block of quantized numbers has this many.


def classifier(layer, spoiled, optimizer=sgd):
    """Two quantized layers of one shape, which gradients pass through, between two trained ones."""
    base = [layer().requires_grad_(False).to("cpu") for _ in range(2)]
    model = nn.Sequential(nn.Linear(6, WIDTH), base[0], nn.Tanh(), nn.Dropout(0.1), base[1], nn.Linear(WIDTH, 3))
    return supervised(model, optimizer(model), labelled(spoiled, 6), nn.CrossEntropyLoss())


def four_bit(**options):
    import bitsandbytes as bnb

    return bnb.nn.Linear4bit(WIDTH, WIDTH, compute_dtype=torch.float32, **options)


def without_repacking(setup):
    """On some CPUs a plain loop's validation would repack the 4-bit weights, and end their backward pass."""
    for layer in setup.model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return setup


def bitsandbytes_nf4(spoiled):
    return without_repacking(classifier(lambda: four_bit(quant_type="nf4"), spoiled))


def bitsandbytes_int8(spoiled):
    import bitsandbytes as bnb

    return classifier(lambda: bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False, threshold=6.0), spoiled)


def bitsandbytes_8_bit_adamw(spoiled):
    import bitsandbytes as bnb

    return classifier(nn.Identity, spoiled, lambda model: bnb.optim.AdamW8bit(model.parameters(), min_8bit_size=64))


def llama():
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=32, **sizes))


def with_lora(base, spoiled):
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1))
    return language_model(model, spoiled, optimizer=adamw)


def peft_qlora(spoiled):
    base = llama()
    attention, base.is_loaded_in_4bit = base.model.layers[0].self_attn, True
    for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
        setattr(attention, name, four_bit(bias=False, compress_statistics=False).to("cpu"))
    return without_repacking(with_lora(base, spoiled))


def torchao_layer(config):
    from torchao import quantization

    quantization.quantize_(layer := nn.Linear(WIDTH, WIDTH).requires_grad_(False), getattr(quantization, config)())
    return layer


def torchao_int8(spoiled):
    return classifier(lambda: torchao_layer("Int8WeightOnlyConfig"), spoiled)


def peft_lora_on_torchao(spoiled):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_((base := llama().requires_grad_(False)).model.layers[0].mlp, Int8WeightOnlyConfig())
    return with_lora(base, spoiled)


def torchao_nf4(spoiled):
    from torchao.quantization import to_nf4

    def layer():
        linear = nn.Linear(WIDTH, WIDTH)
        linear.weight = nn.Parameter(to_nf4(linear.weight.detach(), 32, 16), requires_grad=False)
        return linear

    return classifier(layer, spoiled)


def torchao_8_bit_adamw(spoiled):
    """It quantizes the state of a weight with 4,096 numbers or more."""
    from torchao.optim import AdamW8bit

    torch.compiler.set_stance("force_eager")  # Its step compiles itself, which takes a minute.
    model = nn.Sequential(nn.Linear(6, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3))
    return supervised(model, AdamW8bit(model.parameters()), labelled(spoiled, 6), nn.CrossEntropyLoss())


SETUPS = [
    bitsandbytes_nf4,
    bitsandbytes_int8,
    bitsandbytes_8_bit_adamw,
    peft_qlora,
    torchao_int8,
    peft_lora_on_torchao,
    torchao_nf4,
    torchao_8_bit_adamw,
]
