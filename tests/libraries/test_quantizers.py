"""Runs on quantized bases, and with quantized optimizers, train as a plain loop does and can be loaded again."""

import multiprocessing
import os
import site
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import with_quantizers as quantized
from differential import CHECKS, EPOCHS, Builder, assert_same_bits, numbers_in, run_check, trainer_for
from torch import nn

import trainlab as tl


@pytest.fixture(scope="module")
def apart():
    """Calls a function in a process that finds the two libraries, and in which they cannot reach the hub."""
    libraries = str(Path(sys.prefix, "quantizers"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), site.addsitedir, [libraries]) as pool:
        with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
            assert pool.submit(os.getenv, "HF_HUB_OFFLINE").result() == "1"
        yield lambda *call: pool.submit(*call).result()


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("setup", quantized.SETUPS)
def test_quantized(setup, check, tmp_path, apart):
    apart(run_check, check, setup, tmp_path)


def every_way_back(make, folder):
    build = Builder(make)
    (setup := build()).options |= {"ema": 0.9, "keep_last": "all", "checkpoint_every": "4 steps"}
    run = (trainer := trainer_for(setup, folder / "run")).fit(EPOCHS)
    last = setup.state()
    assert_same_bits(numbers_in(run.weights("latest", averaged=False)), last["model"])
    assert trainer.validate(checkpoint="best")["valid/loss"] == pytest.approx(run.history("valid/loss")["value"].min())

    (fork := trainer.fork(checkpoint=4, run_dir=folder / "fork")).fit(EPOCHS)
    assert_same_bits(numbers_in(fork.model.state_dict()), last["model"])
    trainer.rollback(4, lr_factor=1.0)
    trainer.fit(EPOCHS)
    assert_same_bits(setup.state(), last)
    trainer.set_lr(0.001)
    trainer.fit(steps=13)

    torch.manual_seed(1)
    other_base = run.load_weights(make(False).model, "latest", averaged=False)
    assert_same_bits(numbers_in(other_base.state_dict()), setup.state()["model"])


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("setup", [quantized.bitsandbytes_nf4, quantized.bitsandbytes_int8, quantized.torchao_int8])
def test_weights_forks_and_rollbacks(setup, is_large, tmp_path, apart):
    apart(with_width, 1024 if is_large else quantized.WIDTH, every_way_back, setup, tmp_path)
    assert len([*tmp_path.glob("run/checkpoints/frozen/*")]) == is_large


def with_width(width, function, *arguments):
    with mock.patch.object(quantized, "WIDTH", width):
        function(*arguments)


def test_forks_and_rollbacks_of_a_quantized_optimizer(tmp_path, apart):
    apart(every_way_back, quantized.torchao_8_bit_adamw, tmp_path)


def another_base(make, folder):
    trainer_for(Builder(make)(), folder / "run").fit(1)
    torch.manual_seed(1)
    with pytest.raises(tl.TrainlabError, match="a different frozen base"):
        trainer_for(make(False), folder / "run").fit(2)
    (setup := make(False)).options["init_from"] = folder / "run"
    first = trainer_for(setup, folder / "next").fit(1).weights(0)
    assert_same_bits(numbers_in(first), numbers_in(tl.Run(folder / "run").weights()))
    plain = quantized.classifier(lambda: nn.Linear(quantized.WIDTH, quantized.WIDTH), False).model
    with pytest.raises(tl.TrainlabError, match="do not fit|not quantized in the same way"):
        tl.Run(folder / "run").load_weights(plain)


@pytest.mark.parametrize("setup", [quantized.bitsandbytes_nf4, quantized.bitsandbytes_int8, quantized.torchao_int8])
def test_another_base_is_refused_or_replaced(setup, tmp_path, apart):
    apart(another_base, setup, tmp_path)


def validation_leaves_the_base_alone(folder):
    setup = Builder(quantized.bitsandbytes_nf4)()
    setup.model[1].support_avx512bf16_for_cpu = True  # It is so on the CPUs that have those instructions.
    before = numbers_in(setup.model[1].state_dict())
    trainer_for(setup, folder).fit(2)
    assert_same_bits(numbers_in(setup.model[1].state_dict()), before)


def test_validation_does_not_repack_4_bit_weights(tmp_path, apart):
    apart(validation_leaves_the_base_alone, tmp_path)


def adapter_loads_elsewhere(make, folder):
    build, tokens = Builder(make), torch.arange(3, 9)[None]
    run = trainer_for(setup := build(), folder / "run").fit(1)
    run.save_pretrained(folder / "adapter", checkpoint="latest")
    loaded = peft.PeftModel.from_pretrained(build().model.unload(), folder / "adapter")
    assert_same_bits(loaded.eval()(input_ids=tokens).logits, setup.model.eval()(input_ids=tokens).logits)


@pytest.mark.parametrize("setup", [quantized.peft_qlora, quantized.peft_lora_on_torchao])
def test_an_adapter_is_saved(setup, tmp_path, apart):
    apart(adapter_loads_elsewhere, setup, tmp_path)


def safetensors_are_refused(folder):
    run = trainer_for(Builder(quantized.torchao_int8)(), folder / "run").fit(1)
    with pytest.raises(tl.TrainlabError, match="only dense tensors, unlike 1.weight"):
        run.save_safetensors(folder / "weights.safetensors")


def test_what_cannot_be_done_with_wrapped_tensors_is_refused(tmp_path, apart):
    apart(safetensors_are_refused, tmp_path)
    with pytest.raises(tl.TrainlabError, match="import that library first"):
        tl.Run(tmp_path / "run").weights()
