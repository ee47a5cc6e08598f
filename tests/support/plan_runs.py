"""Running one given plan on the GPU. Operands are made on the CPU, and results are checked there."""

from dataclasses import replace

import pytest
import torch

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.backends.cuda.gemv import GemvPlan
from fp4kit.backends.cuda.linear import bind_plan
from fp4kit.backends.cuda.plan.chip import chip_of
from fp4kit.backends.cuda.plan.planner import candidates
from support.cases import PREPARED_SCALES, Operands, describe, moved
from support.contract import assert_contract, assert_same_bits
from support.makers import NAN_SCALE, random_bytes, random_fp4
from support.truth import decoded, true_linear

GPU = torch.device("cuda", 0)
_LOWEST_EXACT, _HIGHEST_EXACT, _HIGHEST_NARROW = 2, 252, 128
# Under this tensor scale NVFP4 holds 1 exactly, as code 1 at the least block scale.
_UNIT_TENSOR_SCALE = 512.0


def chip_for(case, plan):
    """This GPU, or a skip if the plan needs what it lacks."""
    chip = chip_of(GPU)
    if plan not in candidates(case.problem(), chip):
        pytest.skip(f"sm_{chip.capability} cannot run some of Hopper's plans")
    return chip


def with_few_sms(chip):
    """The same kernels, with persistent CTAs that each compute many tiles."""
    return replace(chip, sms=2)


def run_plan(case, plan, chip, operands):
    """The result, written over NaN. The operands' shapes may differ from the case's."""
    shape = (*operands.x.shape[:-1], operands.weight.shape[-2])
    out = moved(torch.full(shape, torch.nan, dtype=case.out_dtype), GPU, case.misaligned)
    operands = Operands(*(moved(operand, GPU, case.misaligned) for operand in operands))
    bind_plan(describe(operands, out, case.activations), plan, chip)(*operands, out)
    return out.cpu()


def checked_plan(case, plan, chip, operands):
    x, weight, bias, input_scale = operands
    result = run_plan(case, plan, chip, operands)
    truth = true_linear(x, weight, bias, activations=case.activations, input_scale=input_scale)
    assert_contract(result, truth, case.activations)
    return result


def weight_over_the_range(case):
    """With scales from all the range that the case's layout can hold."""
    shape = (case.n, case.k)
    if case.format == "nvfp4":
        weight = random_fp4("nvfp4", shape, scales=(0, 255))
        weight._scales.masked_fill_(weight._scales & NAN_SCALE["nvfp4"] == NAN_SCALE["nvfp4"], 1)
        return weight
    if case.layout not in ("tiled_tight", "tiled_narrow"):
        return random_fp4("mxfp4", shape, scales=(_LOWEST_EXACT, _HIGHEST_EXACT))
    lowest, highest = PREPARED_SCALES[case.layout]
    weight = replace(case, batch=1, scaled=False).plain_weight()
    row_lowest = random_bytes((case.n, 1), low=_LOWEST_EXACT, high=_HIGHEST_NARROW - (highest - lowest))
    weight._scales.sub_(lowest).add_(row_lowest)
    return weight


def _identity_operands(case, plan, weight):
    scale = torch.tensor(_UNIT_TENSOR_SCALE)
    if not case.packs_x:
        return Operands(torch.eye(case.k, dtype=case.x), weight, None, scale if case.activations == "nvfp4" else None)
    # Quantizing the whole matrix would take longer than all the rest of a test.
    unit = fp4kit.quantize(torch.eye(1, 32), case.x, tensor_scale=scale if case.x == "nvfp4" else None)
    columns, codes = torch.arange(case.k), torch.zeros((case.k, case.k // 2), dtype=torch.uint8)
    codes[columns, columns // 2] = unit._codes[0, 0] << (columns % 2 * 4).to(torch.uint8)
    scales = unit._scales[:, :1].repeat(case.k, case.k // unit._format.block)
    if not isinstance(plan, GemvPlan):
        return Operands(FP4Tensor.from_packed(codes, scales, case.x, tensor_scale=unit.tensor_scale), weight)
    # A batch of vectors, each against its own copy of the weight.
    rows = _gemv_columns(case)
    x = FP4Tensor.from_packed(codes[rows, None], scales[rows, None], case.x, tensor_scale=unit.tensor_scale)
    layouts = {"code_layout": weight.code_layout, "scale_layout": weight.scale_layout}
    copies = (torch.stack([part] * len(rows)) for part in weight.to_packed(**layouts))
    return Operands(x, FP4Tensor.from_packed(*copies, case.format, **layouts))


def _gemv_columns(case):
    """Every place in the first chunk and in the last, and one in each of the others."""
    return torch.cat((torch.arange(32), torch.arange(32, case.k, 31), torch.arange(case.k - 32, case.k)))


def assert_identity_returns_weights(case, plan, chip):
    """The kernels are those of the case itself: M, the batch, the bias and the tensor scales are not compiled in."""
    for plain in (replace(case, batch=1, scaled=False).plain_weight(), weight_over_the_range(case)):
        result = run_plan(case, plan, chip, _identity_operands(case, plan, case.laid_out(plain)))
        expected = decoded(plain).T.to(case.out_dtype)
        if isinstance(plan, GemvPlan):
            expected = expected[_gemv_columns(case), None]
        assert_same_bits(result + 0.0, expected + 0.0)  # A sum of zeros loses their sign.
