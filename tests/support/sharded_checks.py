"""What each rank checks under torchrun. Arguments: the device type, and the folder of a checkpoint.

Starting the ranks is slow, so the same two first run `fp4kit generate`.
"""

import copy
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import fp4kit
from fp4kit.cli.main import main as command
from support.models import TOKENS, assert_same_logits, packed_layers, packed_model, tiny_model


def packed_bytes(model):
    return sum(layer.state_dict()["weight_codes"].nbytes for layer in packed_layers(model).values())


def input_gradient(model):
    model.zero_grad()
    model(TOKENS.to(model.device), labels=TOKENS.to(model.device)).loss.backward()
    return model.get_input_embeddings().weight.grad.cpu()


def check_equals_the_whole(whole, mesh):
    model = fp4kit.shard(copy.deepcopy(whole), mesh)
    tolerance = 1e-4 if mesh.device_type == "cpu" else 1e-2
    assert model.device.type == mesh.device_type
    assert_same_logits(model, whole, tolerance)
    torch.testing.assert_close(input_gradient(model), input_gradient(whole), rtol=0, atol=tolerance)
    held = torch.tensor(packed_bytes(model), device=model.device)
    assert 0 < held < packed_bytes(whole)
    dist.all_reduce(held)
    assert held == packed_bytes(whole)
    return model


def main(device_type, folder):
    if device_type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    else:
        assert command(["generate", folder, "w5", "--max-tokens", "6", "--raw", "--device", "cpu"]) == 0
    # Unlike NCCL, gloo lets two ranks share one GPU.
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=ranks)
    mesh = init_device_mesh(device_type, (ranks,))
    torch.manual_seed(0)

    whole = fp4kit.load(folder)
    model = check_equals_the_whole(whole, mesh)
    if device_type == "cpu":
        assert torch.equal(model.generate(TOKENS, max_new_tokens=4), whole.generate(TOKENS, max_new_tokens=4))
    # Three key heads and three MXFP4 blocks, so the shares are unequal. Every layer has a bias.
    uneven = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3, "attention_bias": True}
    check_equals_the_whole(packed_model("llama", "mxfp4", mlp_bias=True, **uneven), mesh)
    check_equals_the_whole(packed_model("phi3"), mesh)
    check_equals_the_whole(fp4kit.quantize_model(tiny_model("qwen3"), skip=["k_proj", "down_proj", "lm_head"]), mesh)

    with pytest.raises(ValueError, match="sharded already"):
        fp4kit.shard(model, mesh)
    with pytest.raises(ValueError, match="no sharding"):
        fp4kit.save(model, f"{folder}/shares")
    narrow = packed_model(num_key_value_heads=1)
    with pytest.raises(ValueError, match=r"q_proj has 1 whole heads or blocks.*2 ranks"):
        fp4kit.shard(narrow, mesh)
    Path(folder, f"passed-{rank}").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
