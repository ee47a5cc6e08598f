"""Threads, streams, graphs, other devices, and operands that the previous kernel has only just written."""

import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import fp4kit
from fp4kit.backends import reference
from fp4kit.formats.spec import FORMATS
from support.contract import assert_same_bits, checked_linear
from support.just_written import assert_reads_what_was_just_written, hold_stream
from support.makers import ACTIVATIONS, random_floats, random_fp4

GPU = torch.device("cuda", 0)
# Few rows of a long K make the planner split the sum, which is when calls could share scratch memory.
N, K = 200, 2880
calls = pytest.mark.parametrize(("m", "activations"), [(1, None), (16, "mxfp4"), (40, "fp8"), (129, None)])
weight_layouts = pytest.mark.parametrize("layout", ["plain", "prepared"])


def _settled(function, *arguments, **options):
    """The result of a call that has the device to itself."""
    torch.cuda.synchronize()
    result = function(*arguments, **options)
    torch.cuda.synchronize()
    return result


def _assert_all_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result, wanted)


@calls
def test_threads(device, backend, m, activations):
    weight = random_fp4("mxfp4", (N - 8, K), device, layout="prepared")
    inputs = [random_floats((m, K), device) for _ in range(4)]
    on_gpu = device.type == "cuda"

    def work(index):
        # Half of the threads share the default stream. None has used the device before.
        with torch.cuda.stream(torch.cuda.Stream(device)) if on_gpu and index % 2 else nullcontext():
            options = {"activations": activations, "backend": backend}
            results = [fp4kit.linear(inputs[index], weight, **options) for _ in range(20 if on_gpu else 2)]
            return [result.cpu() for result in results]

    if on_gpu:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(len(inputs)) as pool:
        outcomes = list(pool.map(work, range(len(inputs))))
    for x, results in zip(inputs, outcomes, strict=True):
        _assert_all_same(results, [checked_linear(x, weight, activations=activations)] * len(results))


def _every_operation(x, weight, activations, backend=None):
    input_scale = 0.01 if activations == "nvfp4" else None
    return [
        fp4kit.linear(x, weight, activations=activations, input_scale=input_scale, backend=backend),
        fp4kit.quantize(x, "mxfp4").dequantize(),
        fp4kit.quantize(x, "nvfp4").dequantize(),
    ]


@pytest.mark.gpu
@calls
def test_streams(m, activations):
    weight = random_fp4("mxfp4", (N, K), GPU, layout="prepared")
    inputs = [random_floats((m, K), GPU) for _ in range(4)]
    expected = [_settled(_every_operation, x, weight, activations) for x in inputs]
    streams = [torch.cuda.Stream(GPU) for _ in inputs]
    late_inputs = [torch.full_like(x, torch.nan) for x in inputs]
    torch.cuda.synchronize()
    for stream, late, x in zip(streams, late_inputs, inputs, strict=True):
        with torch.cuda.stream(stream):
            hold_stream()
            late.copy_(x)  # A kernel launched on any other stream would still read NaN.
    outcomes = []
    for _ in range(8):
        for stream, late in zip(streams, late_inputs, strict=True):
            with torch.cuda.stream(stream):
                outcomes.append(_every_operation(late, weight, activations))
    torch.cuda.synchronize()
    for results, wanted in zip(outcomes, expected * 8, strict=True):
        _assert_all_same(results, wanted)


def _assert_replays(operations, x):
    """Capture fails on any wait for the device, and a replay must see the current contents of `x`."""
    _settled(operations)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = operations()
    for _ in range(3):
        x.copy_(torch.randn_like(x))
        graph.replay()
        _assert_all_same(results, _settled(operations))


@pytest.mark.gpu
@weight_layouts
@pytest.mark.parametrize(("m", "activations"), [(1, None), (16, "mxfp4"), (17, "nvfp4"), (40, "fp8"), (129, None)])
def test_graph_capture(m, activations, layout):
    x, weight = random_floats((m, K), GPU), random_fp4("mxfp4", (N, K), GPU, layout=layout)
    _assert_replays(lambda: _every_operation(x, weight, activations), x)


@pytest.mark.gpu
def test_first_call_of_a_shape_during_capture():
    x, weight = random_floats((5, K), GPU), random_fp4("mxfp4", (N + 24, K), GPU, layout="prepared")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fp4kit.linear(x, weight)
    graph.replay()
    assert_same_bits(result, checked_linear(x, weight))


@pytest.mark.gpu
def test_graph_capture_of_the_reference(format):
    x, weight = random_floats((5, 96), GPU), random_fp4(format, (70, 96), GPU, tensor_scale=(), layout="prepared")
    spec = FORMATS[format]

    def operations():
        results = [fp4kit.linear(x, weight, activations=kind, backend="reference") for kind in ACTIVATIONS]
        for recipe in spec.recipes:
            results += reference.quantize(x[None], spec, recipe, None)[:2]
        return [*results, reference.dequantize(weight, torch.float32)]

    _assert_replays(operations, x)


@pytest.mark.gpu
def test_reference_gives_the_cpus_bits_on_a_gpu(format):
    x, spec = random_floats((2, 300, 256), dtype=torch.float32), FORMATS[format]
    for recipe in spec.recipes:
        on_gpu, on_cpu = (reference.quantize(x.to(device), spec, recipe, None) for device in (GPU, "cpu"))
        parts = 3 if format == "nvfp4" else 2
        _assert_all_same(on_gpu[:parts], on_cpu[:parts])


@pytest.mark.gpu
@calls
def test_a_device_that_is_not_the_current_one(m, activations):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    other = torch.device("cuda", 1)
    x, weight = random_floats((m, K), other), random_fp4("mxfp4", (N, K), other).prepare()
    checked_linear(x.to(GPU), weight.to(GPU), activations=activations)
    checked_linear(x, weight, activations=activations)
    assert_same_bits(fp4kit.quantize(x, "nvfp4").dequantize(), fp4kit.quantize(x.cpu(), "nvfp4").dequantize())
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
class TestOperandJustWritten:
    """A kernel that starts before its predecessor ends, or prefetches too early, reads the previous contents."""

    @weight_layouts
    @calls
    def test_by_copy(self, m, activations, layout):
        def draw():
            return random_floats((m, K), GPU), random_fp4("mxfp4", (N, K), GPU, layout=layout)

        sources, operands = [draw(), draw()], draw()
        linear = functools.partial(fp4kit.linear, activations=activations)
        expected = [_settled(linear, *source) for source in sources]
        assert_reads_what_was_just_written(lambda: linear(*operands), operands, sources, expected)

    @calls
    def test_by_quantize(self, m, activations):
        x, dense = random_floats((m, K), GPU), [random_floats((4096, K), GPU) for _ in range(3)]
        weights = [_settled(fp4kit.quantize, matrix, "mxfp4") for matrix in dense]
        expected = [_settled(fp4kit.linear, x, weight, activations=activations) for weight in weights]
        hold_stream()
        # Each weight is freed at once, so the next is written over it.
        results = [fp4kit.linear(x, fp4kit.quantize(matrix, "mxfp4"), activations=activations) for matrix in dense * 4]
        _assert_all_same(results, expected * 4)

    def test_both_by_quantize(self):
        pairs = [(random_floats((1, K), GPU), random_floats((4096, K), GPU) * 3**i) for i in range(3)]
        packed = [[_settled(fp4kit.quantize, operand, "nvfp4") for operand in pair] for pair in pairs]
        expected = [_settled(fp4kit.linear, *operands) for operands in packed]
        hold_stream()
        results = [fp4kit.linear(*[fp4kit.quantize(operand, "nvfp4") for operand in pair]) for pair in pairs * 4]
        _assert_all_same(results, expected * 4)

    @calls
    def test_by_linear(self, m, activations):
        start = random_floats((m, K), GPU)
        weight = random_fp4("mxfp4", (K, K), GPU, scales=(118, 120), layout="prepared")
        expected = result = start
        for _ in range(12):
            expected = _settled(fp4kit.linear, expected, weight, activations=activations)
        hold_stream()
        for _ in range(12):
            result = fp4kit.linear(result, weight, activations=activations)
        assert expected.isfinite().all()
        assert_same_bits(result, expected)
