"""Quantizing one matrix so that its outputs, rather than its weights, stay near the dense ones."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fp4kit.formats import recipes
from fp4kit.formats.encodings import E2M1_MAX, decode_scales, encode_e2m1, pack_nibbles
from fp4kit.formats.spec import Format, format_named
from fp4kit.ops.quantize import quantize
from fp4kit.ops.tensor import FP4Tensor
from fp4kit.quantization.calibration.statistics import NotCalibratedError, Statistics
from fp4kit.quantization.weights import row_slabs

_COLUMNS_AT_ONCE = 128
_EXPONENT_BITS = 0x7F800000
_ROUNDING_OFFSET = 1.5 * 2**22


def _round_to_e2m1_(x: torch.Tensor) -> torch.Tensor:
    """In place. Beside a number that much larger, float32's spacing is E2M1's, so adding it rounds."""
    binade = (x.clamp_(-E2M1_MAX, E2M1_MAX).view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(min=1)
    return x.add_(binade, alpha=_ROUNDING_OFFSET).sub_(binade, alpha=_ROUNDING_OFFSET)


def _steps(scales: torch.Tensor, tensor_scale: torch.Tensor | None, format: Format) -> torch.Tensor:
    return decode_scales(scales, format) * (1.0 if tensor_scale is None else tensor_scale)


def _search_scales(
    weight: torch.Tensor, importance: torch.Tensor, tensor_scale: torch.Tensor | None, format: Format
) -> torch.Tensor:
    """Each block gets the scale with the least squared error, where a column's counts `importance` times."""
    _, scales = quantize(weight, format.name, tensor_scale=tensor_scale).to_packed()
    importance = importance.view(-1, format.block)
    for rows in row_slabs(weight):
        blocks = weight[rows].unflatten(1, importance.shape)
        candidates = torch.stack([scales[rows], *recipes.scales_near(scales[rows], format)])
        steps = _steps(candidates, None if tensor_scale is None else tensor_scale[rows], format)[..., None]
        errors = [
            _round_to_e2m1_(blocks / step).mul_(step).sub_(blocks).square_().mul_(importance).sum(-1) for step in steps
        ]
        scales[rows] = candidates.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0]
    return scales


def _round_with_feedback(columns: torch.Tensor, steps: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """GPTQ, from the last of `columns[K, N]` to the first, each of which makes up for the errors of those after it.

    With the Hessian's Cholesky `factor` L, the loss is the sum over i of (the sum over j >= i of error j * L[j, i])^2.
    Column i is rounded so that term i is least. This form needs no inverse.
    """
    feedback, values, errors = (factor / factor.diagonal()).T, torch.empty_like(columns), torch.zeros_like(columns)
    for stop in range(len(columns), 0, -_COLUMNS_AT_ONCE):
        start = max(0, stop - _COLUMNS_AT_ONCE)
        torch.addmm(columns[start:stop], feedback[start:stop, stop:], errors[stop:], out=values[start:stop])
        # The errors of columns that are still to come are zero.
        near_feedback, near_errors = feedback[start:stop, start:stop].contiguous(), errors[start:stop].T
        for i in reversed(range(start, stop)):
            step, target = steps[i], values[i].addmv_(near_errors, near_feedback[i - start])
            torch.addcmul(columns[i], _round_to_e2m1_(target.div_(step)), step, value=-1, out=errors[i])
    return values


def _refit(drifts: torch.Tensor, statistics: Statistics, factor: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """The change `[K, N]` by which a matrix takes back as much of its outputs' drift as its inputs can explain.

    Least squares also explains the sample's noise, which adds to the error on any other text, layer upon layer. So the
    change is scaled to what pays there: its gain, less the gain of a fit to the halves' difference, which is all noise.
    """

    def fit(drift: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        change = torch.cholesky_solve(drift[order], factor)[order.argsort()]
        return change, (change * drift).sum()

    false_gain = fit(drifts[0] - drifts[1])[1]
    change, gain = fit(drifts[0] + drifts[1])
    return change.mul_(((gain - false_gain) / statistics.energy(change)).nan_to_num_(0).clamp_(0, 1))


def calibrate_matrices(
    dense: Sequence[torch.Tensor], plain: list[FP4Tensor], statistics: Statistics, *, drift_is_of_inputs: bool
) -> list[FP4Tensor]:
    """Quantizes matrices that share their input, in the format and with the tensor scales of their `plain` forms."""
    format, heights = format_named(plain[0].format), [len(each) for each in dense]
    hessian = statistics.shrunk_hessian()
    order = hessian.diagonal().argsort(stable=True)  # The columns with the largest inputs are rounded first.
    factor, failure = torch.linalg.cholesky_ex(hessian[order[:, None], order])
    if failure:
        raise NotCalibratedError("its Hessian is singular")
    weight = torch.cat([each.to(hessian) for each in dense])
    if (drifts := statistics.drifts) is not None:
        weight += _refit(drifts @ weight.T if drift_is_of_inputs else drifts, statistics, factor, order).T
    if not weight.isfinite().all():
        raise NotCalibratedError("its weights hold NaN or Inf")

    row_scales = [each.tensor_scale.expand(each.shape[0], 1) for each in plain if each.tensor_scale is not None]
    tensor_scale = torch.cat(row_scales).to(weight) if row_scales else None
    scales = _search_scales(weight, hessian.diagonal(), tensor_scale, format)
    steps = _steps(scales, tensor_scale, format).T[order // format.block].contiguous()
    values = _round_with_feedback(weight.T[order].contiguous(), steps, factor)[order.argsort()].T
    codes = pack_nibbles(encode_e2m1(values, values < 0))
    return [
        FP4Tensor.from_packed(
            own_codes.clone(memory_format=torch.contiguous_format),
            own_scales.clone(),
            format.name,
            tensor_scale=like.tensor_scale,
        )
        for own_codes, own_scales, like in zip(codes.split(heights), scales.split(heights), plain, strict=True)
    ]
