"""Attention and the norm of a decoding step, against float64. Operands are made on the CPU, and checked there."""

import torch
from torch import bfloat16, float16, float32

from fp4kit.backends.cuda import decoding as kernels
from fp4kit.ops.decoding import LayerCache, add_norm, attention

# In the last of each list, the size is one that the kernel leaves to torch.
NORMS = [
    (bfloat16, (1, 1, 4096), 0),
    (bfloat16, (1, 1, 5, 128), 1),
    (float16, (1, 1, 2880), 0),
    (float32, (2, 5384), 1),
    (float32, (1, 100), 0),
]
ATTENTIONS = [
    (bfloat16, 8, 2, 128, "rotates"),
    (bfloat16, 8, 1, 64, "rotates sinks window"),
    (float16, 3, 3, 80, "sinks"),
    (float32, 4, 2, 256, "rotates softcap window"),
    (float32, 6, 2, 16, "rotates sinks"),
    (float32, 2, 1, 20, "rotates"),
]
CAPACITY, WINDOW = 1100, 700


def decoding_launches(chip, dtype=bfloat16):
    yield kernels.attention_launch(kernels.AttentionProblem(dtype, 32, (8, 1024, 128), 1024, True, 0.1, 0.0), chip)
    yield kernels.add_norm_launch(dtype, 1, 8192, 1e-5, 0)


def _assert_rounded(result, exact):
    """One rounding of the result, and float32's error in sums of terms near 1."""
    torch.testing.assert_close(result.cpu().double(), exact, rtol=torch.finfo(result.dtype).eps / 2, atol=2e-5)


def _on(device, *tensors):
    return [None if each is None else each.to(device, copy=True) for each in tensors]


def check_norm(dtype, shape, offset, device):
    x, addend, weight = (torch.randn(each).to(dtype) for each in (shape, shape, shape[-1:]))
    for given, expected_sum in ((addend, x + addend), (None, x)):
        total, normed = add_norm(*_on(device, x, given, weight), 0.25, offset)
        exact = expected_sum.double()
        assert torch.equal(total.cpu(), expected_sum)
        _assert_rounded(normed, exact / (exact.square().mean(-1, True) + 0.25).sqrt() * (weight.double() + offset))


def _exact_attention(query, keys, values, scale, sinks, softcap):
    keys, values = (each.double().repeat_interleave(len(query) // len(each), 0) for each in (keys, values))
    scores = torch.einsum("hd,htd->ht", query.double(), keys) * scale
    weights = (scores if softcap is None else softcap * (scores / softcap).tanh()).exp()
    totals = weights.sum(-1, True) + (0 if sinks is None else sinks.double().exp()[:, None])
    return torch.einsum("ht,htd->hd", weights / totals, values)


def _rotated(heads, rotation):
    if rotation is None:
        return heads
    turned = torch.complex(*heads.double().chunk(2, -1)) * torch.complex(*(each.double() for each in rotation))
    return torch.cat((turned.real, turned.imag), -1).to(heads.dtype)


def check_attention(dtype, heads, key_heads, size, options, device):
    """All of the cache that the token may not see is NaN, and must stay so."""

    def random(*shape):
        return torch.randn(shape).to(dtype)

    window, softcap = WINDOW if "window" in options else None, 1.5 if "softcap" in options else None
    sinks, arrivals = random(heads) if "sinks" in options else None, torch.zeros(heads, dtype=torch.int32).to(device)
    for position in (0, 1, 37, 256, 257, WINDOW - 1, WINDOW, CAPACITY - 1):
        query, key, value = random(heads, size), random(key_heads, size), random(key_heads, size)
        # Quarters make the rotation's products exact in float32, so that its rounding has one right result.
        rotation = [(random(size // 2) * 3).round() / 4 for _ in range(2)] if "rotates" in options else None
        first = max(0, position + 1 - (window or CAPACITY))
        expected = torch.full((2, key_heads, CAPACITY, size), torch.nan, dtype=dtype)
        expected[:, :, first:position] = random(2, key_heads, position - first, size)
        cache = LayerCache(*_on(device, *expected, torch.tensor([position])), arrivals, window)
        expected[0, :, position], expected[1, :, position] = _rotated(key, rotation), value

        extras = rotation and _on(device, *rotation), *_on(device, sinks), softcap
        result = attention(*_on(device, query, key, value), cache, size**-0.5, *extras)
        stored = torch.stack((cache.keys.cpu(), cache.values.cpu()))
        torch.testing.assert_close(stored, expected, rtol=0, atol=2e-6, equal_nan=True)
        seen = expected[:, :, first : position + 1]
        _assert_rounded(result, _exact_attention(_rotated(query, rotation), *seen, size**-0.5, sinks, softcap))
        assert not arrivals.cpu().any()
