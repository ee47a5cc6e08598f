import pytest
import torch

import fp4kit
from support.models import packed_model, tiny_tokenizer
from support.processes import TWO_RANKS, run_python


def test_two_ranks_give_the_results_of_the_whole(tmp_path, device):
    model = packed_model()
    fp4kit.save(model, tmp_path, tokenizer=tiny_tokenizer())
    out = run_python(*TWO_RANKS, "-m", "models.sharded_experts", device.type, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("passed-*")) == ["passed-0", "passed-1"]
    assert sorted(path.name for path in tmp_path.glob("experts-passed-*")) == ["experts-passed-0", "experts-passed-1"]
    if device.type == "cpu":
        assert out.split() == [f"w{token}" for token in model.generate(torch.tensor([[5]]), max_new_tokens=6)[0, 1:]]


def test_the_mesh_is_checked():
    with pytest.raises(TypeError, match="device_mesh is a int"):
        fp4kit.shard(packed_model(), 2)
