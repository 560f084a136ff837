"""A run moves between the GPU and the CPU, and is shared between ranks."""

import pytest
import torch
from ranks import on_ranks
from test_ranks import plain


def assert_same_as_on_the_cpu(weights, run_dir):
    torch.testing.assert_close(weights, plain(run_dir, device="cpu").fit(3).weights("latest"), atol=1e-4, rtol=0)


@pytest.mark.gpus(1)
def test_checkpoints_move_between_devices(tmp_path):
    for epochs, device in enumerate(["cuda:0", "cpu", "auto"], 1):
        run = plain(tmp_path / "moved", device=device, num_workers=1).fit(epochs)
    assert_same_as_on_the_cpu(run.weights("latest"), tmp_path / "cpu")


def train_on_gpus(run_dir):
    return plain(run_dir, device="auto").fit(3).weights("latest")


@pytest.mark.gpus(2)
def test_two_gpus_give_one_process_s_weights(tmp_path):
    leader, _ = on_ranks(2, train_on_gpus, tmp_path / "gpus")
    assert_same_as_on_the_cpu(leader, tmp_path / "cpu")


def train_on_the_first_gpu(run_dir):
    torch.distributed.init_process_group("gloo")  # NCCL refuses two ranks on one GPU.
    return plain(run_dir, device="cuda:0").fit(3).weights("latest")


@pytest.mark.gpus(1)
def test_two_ranks_on_one_gpu_give_one_process_s_weights(tmp_path):
    leader, _ = on_ranks(2, train_on_the_first_gpu, tmp_path / "ranks")
    assert_same_as_on_the_cpu(leader, tmp_path / "cpu")
