"""`torch.compile(fullgraph=True)` gives the eager bits."""

import shutil

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.tasks.catalog import TASKS
from support.contract import assert_same_bits
from support.makers import ACTIVATIONS, random_floats, random_fp4, random_scale
from support.tasks import assert_task_result, mxfp4_mm_data, nvfp4_gemv_data, task_data


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def _compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def _assert_compiles(function, *arguments, **options):
    assert_same_bits(_compiled(function, **options)(*arguments), function(*arguments))


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_linear(device, activations):
    x, weight = random_floats((17, 256), device), random_fp4("mxfp4", (200, 256), device, layout="prepared")
    _assert_compiles(lambda x, weight: fp4kit.linear(x, weight, activations=activations), x, weight)


@pytest.mark.parametrize("as_number", [False, True])
def test_linear_with_every_argument(device, backend, as_number):
    x, bias = random_floats((2, 3, 96), device), random_floats((2, 70), device)
    weight = random_fp4("nvfp4", (2, 70, 96), device, tensor_scale=(2, 1, 1))
    scale = 0.002 if as_number else random_scale((), device) / 500
    options = {"activations": "nvfp4", "input_scale": scale, "backend": backend}
    out = torch.full((2, 3, 70), torch.nan, device=device)
    assert _compiled(fp4kit.linear)(x, weight, bias, out=out, **options) is out
    assert_same_bits(out, fp4kit.linear(x, weight, bias, out_dtype=torch.float32, **options))


def test_fp4_tensor_as_output_intermediate_and_input(device, format):
    x, weight = random_floats((17, 96), device), random_fp4(format, (200, 96), device, layout="prepared")
    _assert_compiles(lambda x: fp4kit.quantize(x, format), x)
    _assert_compiles(lambda x: fp4kit.linear(fp4kit.quantize(x, format), weight), x)
    _assert_compiles(lambda tensor: tensor.dequantize(torch.bfloat16), weight)


def test_quantize_with_options(device):
    x, scale = random_floats((2, 5, 96), device), random_scale((2, 1, 1), device) / 500
    _assert_compiles(lambda x, scale: fp4kit.quantize(x, "nvfp4", recipe="search", tensor_scale=scale), x, scale)


def test_from_packed_and_slices(device):
    codes, scales = random_fp4("nvfp4", (2, 20, 96), device).to_packed(scale_layout="nvidia")

    def decode(codes, scales):
        tensor = FP4Tensor.from_packed(codes, scales, "nvfp4", tensor_scale=0.5, scale_layout="nvidia")
        return tensor[1][2:9, 16:].dequantize()

    _assert_compiles(decode, codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e4m3fn).view(2, 128, 8))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dynamic", [None, True])
def test_one_graph_serves_every_m(device, packed, dynamic):
    weight, counter = random_fp4("nvfp4", (200, 96), device), CompileCounterWithBackend("aot_eager")

    def layer(x):
        return fp4kit.linear(x if packed else fp4kit.quantize(x, "nvfp4"), weight)

    compiled = _compiled(layer, counter, dynamic=dynamic)
    for m in (3, 5, 16, 17):
        x = random_fp4("nvfp4", (m, 96), device, tensor_scale=(m, 1)) if packed else random_floats((m, 96), device)
        assert_same_bits(compiled(x), layer(x))
    assert counter.frame_count == (1 if dynamic else 2)


def test_one_function_serves_different_weights():
    compiled, x = _compiled(fp4kit.linear), random_floats((3, 96))
    for format, n, layout in (("mxfp4", 20, "prepared"), ("mxfp4", 30, "prepared"), ("nvfp4", 30, "plain")):
        weight = random_fp4(format, (n, 96), layout=layout)
        assert_same_bits(compiled(x, weight), fp4kit.linear(x, weight))


def test_gradients(device):
    x, bias = (random_floats(shape, device).requires_grad_() for shape in ((3, 256), (72,)))
    weight = random_fp4("nvfp4", (72, 256), device, tensor_scale=(72, 1), layout="prepared")
    gradient = random_floats((3, 72), device)
    results = [layer(x, weight, bias) for layer in (_compiled(fp4kit.linear), fp4kit.linear)]
    for ours, eager in zip(*[torch.autograd.grad(result, (x, bias), gradient) for result in results], strict=True):
        assert_same_bits(ours, eager)


def test_tasks(device):
    _assert_compiles(fp4kit.tasks.mxfp4_mm, mxfp4_mm_data(4, 64, 512, device))
    data = nvfp4_gemv_data(128, 256, 2, device)
    assert _compiled(fp4kit.tasks.nvfp4_gemv)(data) is data[-1]
    assert_same_bits(data[-1].clone(), fp4kit.tasks.nvfp4_gemv(data))


@pytest.mark.parametrize("name", ["nvfp4-gemm", "nvfp4-dual-gemm", "nvfp4-group-gemm"])
def test_the_gemm_tasks(device, name):
    data = task_data(name, ((4, 128, 256), (8, 128, 256)) if "group" in name else (4, 128, 256), device)
    assert_task_result(name, data, _compiled(TASKS[name].function)(data))


def test_inductor(device, monkeypatch):
    if shutil.which("g++") is None:
        pytest.skip("inductor needs a C++ compiler")
    if device.type == "cpu":
        # Probing for vector units and precompiling headers take most of the time, and serve only Inductor's own loops.
        monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
        monkeypatch.setattr("torch._inductor.config.cpp_cache_precompile_headers", False)
    weight = random_fp4("mxfp4", (256, 256), device, layout="prepared")
    mm_data, gemv_data = mxfp4_mm_data(4, 64, 512, device), nvfp4_gemv_data(128, 256, 2, device)

    def model(x):
        hidden = fp4kit.quantize(fp4kit.linear(x, weight, activations="mxfp4").relu(), "nvfp4")
        products = fp4kit.tasks.mxfp4_mm(mm_data), fp4kit.tasks.nvfp4_gemv(gemv_data).clone()
        return hidden, hidden.dequantize(), fp4kit.linear(hidden, weight), *products

    x = random_floats((17, 256), device)
    for ours, eager in zip(_compiled(model, "inductor")(x), model(x), strict=True):
        assert_same_bits(ours, eager)
