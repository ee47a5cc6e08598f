"""The float64 truth, from tables and logarithms rather than the library's bit arithmetic. It runs on any device."""

import math

import torch

from fp4kit import FP4Tensor, GeGLU, SquaredReLU
from support.makers import BLOCK

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
E4M3 = [m * 2.0**-9 if e == 0 else (1 + m / 8) * 2.0 ** (e - 7) for e in range(16) for m in range(8)][:-1]
ELEMENTS = E2M1 + [-value for value in E2M1]
SCALES = {
    "mxfp4": [2.0 ** (byte - 127) for byte in range(255)] + [math.nan],
    "nvfp4": [*E4M3, math.nan] + [-value for value in E4M3] + [math.nan],
}


def _look_up(table, index):
    return torch.tensor(table, dtype=torch.float64, device=index.device)[index.long()]


def _nearest(values, magnitudes):
    """Rounds to the nearest of ±`magnitudes`, with ties to the even position."""
    table = torch.tensor(magnitudes, dtype=torch.float64, device=values.device)
    middles, size = (table[1:] + table[:-1]) / 2, values.double().abs().contiguous()
    below, above = torch.bucketize(size, middles), torch.bucketize(size, middles, right=True)
    return table[torch.where(below % 2 == 0, below, above)].copysign(values.double())


def _power_of_two_above(maximum, limit, *, reach_limit):
    """The least E8M0 byte whose scale brings `maximum` under `limit`, or onto it if `reach_limit`."""
    limits = torch.tensor(SCALES["mxfp4"][:-1], dtype=torch.float64, device=maximum.device) * limit
    return torch.bucketize(maximum.contiguous(), limits, right=not reach_limit)


def elements_and_scales(tensor):
    """Two float64 tensors of the tensor's shape."""
    codes, scales = tensor.to_packed()
    elements = _look_up(ELEMENTS, torch.stack((codes % 16, codes // 16), dim=-1).flatten(-2))
    return elements, _look_up(SCALES[tensor.format], scales).repeat_interleave(BLOCK[tensor.format], dim=-1)


def decoded(tensor):
    elements, scales = elements_and_scales(tensor)
    return elements * scales * (1 if tensor.tensor_scale is None else tensor.tensor_scale.double())


def _blocks(x, size):
    blocks = x.unflatten(-1, (x.shape[-1] // size, size))
    return blocks, blocks.abs().amax(-1, keepdim=True)


def _round_mxfp4(x):
    blocks, maximum = _blocks(x.double(), 32)
    scale = _look_up(SCALES["mxfp4"], _power_of_two_above(maximum, 7, reach_limit=False).clamp(max=252))
    return _nearest(blocks / scale, E2M1) * scale, maximum


def _round_nvfp4(x, input_scale):
    """The recipe is defined in float32, so the divisions are made in float32."""
    x = x.float()
    if input_scale is None:
        largest = torch.where(x.isfinite(), x.abs(), 0).amax(-1, keepdim=True)
        input_scale = largest / torch.full_like(largest, 2688)
        input_scale[input_scale == 0] = 1
    g = torch.as_tensor(input_scale, dtype=torch.float32, device=x.device).unsqueeze(-1)
    blocks, maximum = _blocks(x, 16)
    target = maximum / (6 * g)
    scale = _nearest(torch.where(target == 0, 1, target).clamp(min=2.0**-9), E4M3)
    return _nearest((blocks / (scale.float() * g)).nan_to_num(0), E2M1) * scale * g.double(), maximum


def _round_fp8(x):
    rows, maximum = _blocks(x.double(), x.shape[-1])
    scale = _look_up(SCALES["mxfp4"], _power_of_two_above(maximum, 448, reach_limit=True).clamp(min=1))
    return _nearest(rows / scale, E4M3) * scale, maximum


def rounded(x, activations=None, input_scale=None):
    """The float64 values of `x` that enter the product."""
    if isinstance(x, FP4Tensor):
        return decoded(x)
    x = x.detach()
    if activations is None or x.numel() == 0:
        return x.double()
    if activations == "nvfp4":
        blocks, maximum = _round_nvfp4(x, input_scale)
    else:
        blocks, maximum = _round_mxfp4(x) if activations == "mxfp4" else _round_fp8(x)
    return torch.where(maximum.isfinite(), blocks, math.nan).flatten(-2)


def true_linear(x, weight, bias=None, *, activations=None, input_scale=None, gate=None):
    if gate is not None:
        return true_gate(true_linear(x, weight, bias, activations=activations, input_scale=input_scale), gate)
    values, n = rounded(x, activations, input_scale), weight.shape[-2]
    step = max(1, (1 << 23) // max(1, weight.shape.numel() // max(1, n)))
    pieces = [values @ decoded(weight[..., start : start + step, :]).mT for start in range(0, max(1, n), step)]
    result = torch.cat(pieces, dim=-1)
    if bias is None:
        return result
    return result + (bias.unsqueeze(1) if bias.ndim == 2 else bias).detach().double()


def true_gate(projected, gate):
    if isinstance(gate, SquaredReLU):
        return torch.where(projected < 0, 0, projected * projected)
    if isinstance(gate, GeGLU):
        gates, ups = projected.chunk(2, -1)
        if gate.approximate == "none":
            return ups * gates * torch.special.log_ndtr(gates).exp()
        # This is (1 + tanh(z)) / 2, without its cancellation.
        z = math.sqrt(2 / math.pi) * (gates + 0.044715 * gates**3)
        return ups * gates * torch.nn.functional.logsigmoid(2 * z).exp()
    half = projected.shape[-1] // 2
    gates, ups = projected.unflatten(-1, (half, 2)).unbind(-1) if gate.interleaved else projected.split(half, -1)
    if gate.limit is not None:
        gates = torch.where(gates > gate.limit, gate.limit, gates)
        ups = torch.where(ups.abs() > gate.limit, gate.limit * ups.sign(), ups)
    return (ups + gate.up_offset) * gates / (1 + torch.exp(-gate.alpha * gates))


def true_moe(
    x,
    gate_up,
    down,
    expert_ids,
    expert_weights,
    *,
    gate,
    gate_up_bias=None,
    down_bias=None,
    activations=None,
    gate_up_input_scale=None,
    down_input_scale=None,
    rounds_inner=True,
    inner_factor=1,
):
    """Only `activations` round anything. Without `rounds_inner` they leave the second product's input alone.

    `inner_factor` multiplies that input before it is rounded.
    """
    experts = gate_up.shape[0]

    def product(values, expert, weight, bias, scale, activations):
        if isinstance(scale, torch.Tensor):
            scale = scale.flatten().expand(experts)[expert]
        bias = None if bias is None else bias[expert]
        return true_linear(values, weight[expert], bias, activations=activations, input_scale=scale)

    total = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for expert in sorted(set(expert_ids.flatten().tolist()) & set(range(experts))):
        tokens, slots = (expert_ids == expert).nonzero().unbind(1)
        inner = true_gate(product(x[tokens], expert, gate_up, gate_up_bias, gate_up_input_scale, activations), gate)
        inner = inner * inner_factor
        inner_activations = activations if rounds_inner else None
        inner = inner.to(x.dtype) if inner_activations else inner
        results = product(inner, expert, down, down_bias, down_input_scale, inner_activations)
        total.index_add_(0, tokens, results * expert_weights.detach().double()[tokens, slots, None])
    return total
