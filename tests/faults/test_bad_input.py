"""A wrong argument gets an error that names it, what came and what was expected, before any back end is reached."""

import pytest
import torch

from fp4kit import FP4Tensor, linear, quantize, tasks
from fp4kit.ops import dispatch
from support.makers import random_bytes, random_fp4
from support.tasks import nvfp4_gemm_data, nvfp4_gemv_data

X, OUT, ONE = torch.zeros(3, 64), torch.zeros(3, 8), torch.ones(())
W, NV, STACK = random_fp4("mxfp4", (8, 64)), random_fp4("nvfp4", (8, 48)), random_fp4("mxfp4", (2, 8, 64))
CODES, SCALES = random_bytes((8, 32)), random_bytes((8, 2))
GEMM = nvfp4_gemm_data(4, 8, 64, "cpu")


def wrap(codes=CODES, scales=SCALES, format="mxfp4", **options):
    return FP4Tensor.from_packed(codes, scales, format, **options)


TYPE_ERRORS = {
    "x is a list; expected a torch.Tensor": lambda: quantize([1.0], "mxfp4"),
    "x has dtype torch.float64; expected torch.bfloat16": lambda: quantize(X.double(), "mxfp4"),
    "tensor_scale has dtype torch.float16; expected torch.float32": lambda: quantize(
        X, "nvfp4", tensor_scale=ONE.half()
    ),
    "codes has dtype torch.int8; expected torch.uint8": lambda: wrap(CODES.to(torch.int8)),
    "scales has dtype torch.float8_e4m3fn; expected .*e8m0": lambda: wrap(scales=SCALES.view(torch.float8_e4m3fn)),
    "tensor_scale is a str; expected a float32 tensor": lambda: wrap(tensor_scale="1"),
    "dtype is torch.int32; expected torch.bfloat16": lambda: W.dequantize(torch.int32),
    "device is torch.float16; expected a torch.device": lambda: W.to(torch.float16),
    "index is None; expected an integer": lambda: W[None],
    r"index is tensor\(\[True.*expected an integer": lambda: W[torch.ones(8, dtype=torch.bool)],
    r"tensors\[1\] is a Tensor; expected an FP4Tensor": lambda: FP4Tensor.cat([W, X]),
    "tensors is a FP4Tensor; expected a list": lambda: FP4Tensor.cat(W),
    "weight is a Tensor; expected an FP4Tensor": lambda: linear(X, X),
    "x is a NoneType; expected a torch.Tensor": lambda: linear(None, W),
    "x has dtype torch.int64; expected torch.bfloat16": lambda: linear(X.long(), W),
    "x has layout torch.sparse_coo; expected a dense": lambda: linear(X.to_sparse(), W),
    "bias is a float; expected a torch.Tensor": lambda: linear(X, W, 1.0),
    "bias has dtype torch.float64; expected": lambda: linear(X, W, torch.zeros(8).double()),
    "input_scale is a list; expected": lambda: linear(X, W, activations="nvfp4", input_scale=[1.0]),
    "out_dtype is torch.float64; expected": lambda: linear(X, W, out_dtype=torch.float64),
    "out has dtype torch.float32; expected torch.float16": lambda: linear(X, W, out=OUT, out_dtype=torch.float16),
    r"data is a Tensor; expected the tuple \(A, B": lambda: tasks.mxfp4_mm(X),
    "a is a NoneType; expected a torch.Tensor": lambda: tasks.nvfp4_gemv([None] * 7),
    "abc is a Tensor; expected a list": lambda: tasks.nvfp4_group_gemm((X, [], [], [])),
}
VALUE_ERRORS = {
    "format is 'fp4'; expected 'mxfp4' or 'nvfp4'": lambda: quantize(X, "fp4"),
    "recipe is 'even'; expected 'nearest' or 'search'": lambda: quantize(X, "nvfp4", recipe="even"),
    "x has K = 48 .* expected a multiple of 32": lambda: quantize(X[:, :48], "mxfp4"),
    r"x has shape \(\); expected at least one axis": lambda: quantize(ONE, "mxfp4"),
    "tensor_scale was given with format 'mxfp4'; expected None": lambda: quantize(X, "mxfp4", tensor_scale=ONE),
    "tensor_scale is 0.0; expected a positive": lambda: quantize(X, "nvfp4", tensor_scale=0.0),
    r"tensor_scale has shape \(8,\); expected .* \(8, 1\)": lambda: wrap(tensor_scale=torch.ones(8)),
    "tensor_scale is on device meta; expected cpu": lambda: wrap(tensor_scale=ONE.to("meta")),
    "codes has K = 48 .* expected a multiple of 32": lambda: wrap(CODES[:, :24]),
    r"scales has shape \(8, 2\); expected \(8, 4\)": lambda: wrap(format="nvfp4"),
    r"scales has shape \(8, 2\); expected \(128, 4\) or \(512,\)": lambda: wrap(scale_layout="nvidia"),
    "scales is on device meta; expected cpu": lambda: wrap(scales=SCALES.to("meta")),
    "code_layout 'aiter' needs N a multiple of 16 .* N = 8": lambda: wrap(code_layout="aiter"),
    "K a multiple of 64; got N = 16, K = 96": lambda: random_fp4("mxfp4", (16, 96)).to_packed(code_layout="aiter"),
    "code_layout is 'tiled'; expected 'plain' or 'aiter'$": lambda: wrap(code_layout="tiled"),
    "scale_layout is 'prepared'; expected 'plain' or 'nvidia' or 'aiter'$": lambda: W.to_packed(
        scale_layout="prepared"
    ),
    r"columns are slice\(16, 64, 1\); expected .*multiples of 32": lambda: W[:, 16:],
    "columns are 0; expected a slice": lambda: W[:, 0],
    "index has step -1; expected a positive": lambda: W[::-1],
    "tensors is empty": lambda: FP4Tensor.cat([]),
    "dim is 2; expected an integer from -2 to 1": lambda: FP4Tensor.cat([W, W], 2),
    r"tensors\[1\] has format 'nvfp4'; expected 'mxfp4'": lambda: FP4Tensor.cat([W, NV]),
    r"tensors\[1\] has shape \(8, 32\); expected \(8, 64\)": lambda: FP4Tensor.cat([W, W[:, :32]]),
    r"tensors\[1\] has another tensor_scale": lambda: FP4Tensor.cat([W, wrap(tensor_scale=2.0)], 1),
    r"weight has shape \(64,\); expected \[N, K\]": lambda: linear(X, W[0]),
    r"x has shape \(3, 64\); expected K = 48": lambda: linear(X, NV),
    r"x has shape \(3, 64\); expected \[2, M, K\]": lambda: linear(X, STACK),
    "x is on device meta; expected cpu": lambda: linear(X.to("meta"), W),
    r"bias has shape \(3, 8\); expected \(8,\)$": lambda: linear(X, W, OUT),
    "bias is on device meta; expected cpu": lambda: linear(X, W, OUT[0].to("meta")),
    "activations is 'int8'; expected 'mxfp4' or 'nvfp4' or 'fp8'": lambda: linear(X, W, activations="int8"),
    r"activations is \['fp8'\]; expected": lambda: linear(X, W, activations=["fp8"]),
    "activations is 'fp8'; expected None or 'mxfp4'": lambda: linear(W, W, activations="fp8"),
    "x has K = 48 .* block size of mxfp4": lambda: linear(X[:, :48], NV, activations="mxfp4"),
    "input_scale was given with activations=None; expected": lambda: linear(X, W, input_scale=ONE),
    "input_scale was given; expected None": lambda: linear(NV, NV, activations="nvfp4", input_scale=ONE),
    r"input_scale has shape \(3,\); expected": lambda: linear(X, W, activations="nvfp4", input_scale=torch.ones(3)),
    "input_scale is nan; expected a positive": lambda: linear(X, W, activations="nvfp4", input_scale=torch.nan),
    r"out has shape \(8, 3\); expected \(3, 8\)": lambda: linear(X, W, out=OUT.T),
    "out is on device meta; expected cpu": lambda: linear(X, W, out=OUT.to("meta")),
    r"out has .* strides \(0, 1\); expected no overlap": lambda: linear(X, W, out=OUT[0].expand(3, 8)),
    "backend is 'metal'; expected 'cuda' or 'triton' or 'cpu' or 'reference'": lambda: linear(X, W, backend="metal"),
    r"data has 7 entries; expected \(a, b1": lambda: tasks.nvfp4_dual_gemm(GEMM),
    r"sfb_permuted has shape \(8, 4, 1\); expected \(32, 4, 1, 4, 1, 1\)": lambda: tasks.nvfp4_gemm(
        (*GEMM[:5], GEMM[3], GEMM[6])
    ),
    r"out has shape \(1, 2, 8\); expected \(1, 4, 8\)": lambda: tasks.nvfp4_gemm((*GEMM[:6], GEMM[6][:2])),
    "permuted_scales has 0 items; expected 1": lambda: tasks.nvfp4_group_gemm(([GEMM[:3]], [], [], [])),
    r"abc\[0\] has 2 entries": lambda: tasks.nvfp4_group_gemm(([GEMM[:2]], [], [GEMM[4:6]], [])),
    r"data has 2 entries; expected \(a, b": lambda: tasks.nvfp4_gemv((X, X)),
    r"c has shape \(3, 8\); expected \[rows": lambda: tasks.nvfp4_gemv((*nvfp4_gemv_data(8, 64, 1, "cpu")[:6], OUT)),
}
INDEX_ERRORS = {
    "index 8 is out of range for an axis of size 8": lambda: W[8],
    "index has 3 entries; expected at most 2": lambda: W[0, :, :],
    "index has several lists": lambda: STACK[[0], [1]],
}
CASES = [
    pytest.param(error, message, call, id=message)
    for error, table in ((TypeError, TYPE_ERRORS), (ValueError, VALUE_ERRORS), (IndexError, INDEX_ERRORS))
    for message, call in table.items()
]


@pytest.mark.parametrize(("error", "message", "call"), CASES)
def test_refused(error, message, call, monkeypatch):
    monkeypatch.setattr(dispatch, "choose", lambda *arguments: pytest.fail("a back end was reached"))
    with pytest.raises(error, match=message):
        call()


def test_a_named_back_end_says_why_it_cannot_run():
    with pytest.raises(ValueError, match="backend 'cuda' cannot run on device cpu: it needs tensors on a cuda device"):
        linear(X, W, backend="cuda")


def test_checks_that_the_key_cannot_hold_are_repeated(device):
    weight = random_fp4("nvfp4", (256, 256), device)
    x, other = (torch.ones(3, 256, dtype=torch.bfloat16, device=device) for _ in range(2))
    linear(x, weight, out=other)
    with pytest.raises(ValueError, match="out overlaps x"):
        linear(x, weight, out=x)
    assert (x == 1).all()
    linear(x, weight, activations="nvfp4", input_scale=1.0)
    with pytest.raises(ValueError, match=r"input_scale is -1\.0"):
        linear(x, weight, activations="nvfp4", input_scale=-1.0)


@pytest.mark.parametrize("name", ["x", "weight", "bias", "input_scale"])
def test_out_may_overlap_no_input(name):
    memory = torch.ones(400)
    inside = memory[23:]  # Its first element is the last of `out`.
    arguments = {"x": X, "weight": W, "activations": "nvfp4", "out": memory[:24].view(3, 8)}
    arguments[name] = {
        "x": inside[:192].view(3, 64),
        "weight": wrap(inside.view(torch.uint8)[:256].view(8, 32)),
        "bias": inside[:8],
        "input_scale": inside[0],
    }[name]
    with pytest.raises(ValueError, match=f"out overlaps {name}"):
        linear(**arguments)


@pytest.mark.gpu
def test_a_cpu_operand_beside_a_gpu_weight():
    with pytest.raises(ValueError, match="x is on device cpu; expected cuda:0"):
        linear(X, W.to("cuda:0"))
