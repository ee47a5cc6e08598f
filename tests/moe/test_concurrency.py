"""Threads, streams, graphs, other devices, and operands that the previous kernel has only just written."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import fp4kit
from support.contract import assert_same_bits
from support.experts import FEW, MANY, Layer, assert_moe_contract, checked_moe
from support.just_written import assert_reads_what_was_just_written, hold_stream
from support.makers import stored

GPU = torch.device("cuda", 0)
USUAL = Layer()
few_and_many = pytest.mark.parametrize("tokens", [FEW, MANY])


@few_and_many
def test_threads(device, backend, tokens):
    shared = USUAL.call(tokens, device)
    calls = [shared | USUAL.tokens(tokens, device) for _ in range(4)]
    on_gpu = device.type == "cuda"

    def work(index):
        # Half of the threads share the default stream.
        with torch.cuda.stream(torch.cuda.Stream(device)) if on_gpu and index % 2 else nullcontext():
            results = [fp4kit.moe(**calls[index], backend=backend) for _ in range(20 if on_gpu else 2)]
            return [result.cpu() for result in results]

    if on_gpu:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(len(calls)) as pool:
        outcomes = list(pool.map(work, range(len(calls))))
    for call, results in zip(calls, outcomes, strict=True):
        expected = checked_moe(call)
        for result in results:
            assert_same_bits(result, expected)


@pytest.mark.gpu
@few_and_many
def test_streams(tokens):
    calls = [USUAL.call(tokens, GPU) for _ in range(4)]
    expected = [checked_moe(call) for call in calls]
    streams = [torch.cuda.Stream(GPU) for _ in calls]
    late_ids = [torch.full_like(call["expert_ids"], -1) for call in calls]
    torch.cuda.synchronize()
    for stream, late, call in zip(streams, late_ids, calls, strict=True):
        with torch.cuda.stream(stream):
            hold_stream()
            late.copy_(call["expert_ids"])  # A kernel launched on any other stream would route nothing.
    results = []
    for _ in range(8):
        for stream, late, call in zip(streams, late_ids, calls, strict=True):
            with torch.cuda.stream(stream):
                results.append(fp4kit.moe(**call | {"expert_ids": late}))
    torch.cuda.synchronize()
    for result, wanted in zip(results, expected * 8, strict=True):
        assert_same_bits(result, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layer", "tokens", "name"),
    [(USUAL, FEW, None), (USUAL, MANY, None), (Layer(activations="fp8"), 12, None), (USUAL, 12, "reference")],
    ids=str,
)
def test_a_graph_follows_the_routing(layer, tokens, name):
    call = layer.call(tokens, GPU)
    fp4kit.moe(**call, backend=name)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fp4kit.moe(**call, backend=name)
    for reroute in (torch.clone, torch.zeros_like, lambda ids: ids - 3, lambda ids: ids + 6, torch.clone):
        for argument, tensor in layer.tokens(tokens, GPU).items():
            call[argument].copy_(reroute(tensor) if argument == "expert_ids" else tensor)
        graph.replay()
        assert_same_bits(result, checked_moe(call, name))


@pytest.mark.gpu
def test_first_call_of_a_shape_during_capture():
    call = USUAL.call(FEW + 1, GPU)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fp4kit.moe(**call)
    graph.replay()
    assert_moe_contract(result, call)


def test_the_reference_reads_no_value_on_the_host_unless_on_the_cpu():
    """A tensor on the meta device has none to read."""
    call = Layer(activations="nvfp4").call(FEW) | {"down_input_scale": 0.5}
    hollow = {name: value.to("meta") if stored(value) else value for name, value in call.items()}
    assert fp4kit.moe(**hollow, backend="reference").shape == call["x"].shape


@pytest.mark.gpu
@few_and_many
def test_a_device_that_is_not_the_current_one(tokens):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    checked_moe(USUAL.call(tokens, GPU))
    checked_moe(USUAL.call(tokens, torch.device("cuda", 1)))
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@few_and_many
def test_each_operand_just_written(tokens):
    """A kernel that starts before its predecessor ends, or prefetches too early, reads the previous contents."""
    sources, call = [USUAL.call(tokens, GPU) for _ in range(2)], USUAL.call(tokens, GPU)
    expected = [checked_moe(source) for source in sources]
    values = [source.values() for source in sources]
    assert_reads_what_was_just_written(lambda: fp4kit.moe(**call), call.values(), values, expected)


@pytest.mark.gpu
@few_and_many
def test_layers_back_to_back(tokens):
    """Each call reads the last one's result, and takes over the scratch memory that it has just freed."""
    call = USUAL.call(tokens, GPU)
    routings = [USUAL.tokens(tokens, GPU) for _ in range(12)]
    for routing in routings:
        routing["expert_weights"] /= 512

    def chain(between):
        x = call["x"]
        for routing in routings:
            x = fp4kit.moe(**call | routing | {"x": x})
            between()
        return x

    expected = chain(torch.cuda.synchronize)
    hold_stream()
    assert expected.isfinite().all()
    assert_same_bits(chain(lambda: None), expected)
