"""A call allocates in proportion to its activations, however large the weight."""

import pytest
import torch

import fp4kit
from support.makers import random_floats, random_fp4

N, K = 32768, 2048
# Two bf16 terms for each activation, and the factors that are read past the last token.
BYTES_PER_ACTIVATION, SLACK_BYTES = 4, 1 << 16


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "format", "layout", "activations", "dtype"),
    [
        (1, "nvfp4", "plain", "nvfp4", torch.bfloat16),
        (16, "mxfp4", "aiter", "mxfp4", torch.bfloat16),
        (100, "nvfp4", "prepared", None, torch.float16),
        (100, "mxfp4", "plain", None, torch.float32),
        (200, "mxfp4", "plain", "fp8", torch.bfloat16),
    ],
)
def test_scratch_is_bounded_by_the_activations(m, format, layout, activations, dtype):
    x, weight = random_floats((m, K), "cuda", dtype), random_fp4(format, (N, K), "cuda", layout=layout)
    out = x.new_empty((m, N))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    fp4kit.linear(x, weight, activations=activations, out=out, backend="cuda")
    scratch = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert scratch <= BYTES_PER_ACTIVATION * m * K + SLACK_BYTES < weight._scales.numel()
