import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fp4kit
from fp4kit.nn import Linear, fusion
from fp4kit.nn.linear import fuse
from support.contract import assert_same_bits


class Siblings(torch.nn.Module):
    def __init__(self, format="nvfp4", device="cpu", activations=None, scales=(None, None, None)):
        super().__init__()
        for name, rows, scale in zip("qkv", (48, 16, 24), scales, strict=True):
            dense = torch.nn.Linear(64, rows, bias=name != "k", device=device)
            setattr(self, name, Linear.from_dense(dense, format, activations=activations, input_scale=scale))

    def forward(self, x, other=None):
        other = x if other is None else other
        return torch.cat((self.q(x).mul_(2), self.k(other), self.v(other)), -1)


def apart_and_fused(*arguments, **options):
    apart = Siblings(*arguments, **options)
    fused = copy.deepcopy(apart)
    fuse(fused, dict(fused.named_children()))
    return apart, fused


@pytest.fixture
def products(monkeypatch):
    """The rows of each product that a fusion makes."""
    rows = []

    def counting(x, weight, **options):
        rows.append(weight.shape[0])
        return fp4kit.linear(x, weight, **options)

    monkeypatch.setattr(fusion, "linear", counting)
    return rows


def assert_same_result(module, other, *inputs):
    torch.testing.assert_close(module(*inputs), other(*inputs), rtol=0, atol=1e-3)


def test_siblings_share_one_product_and_keep_their_own_weights(format, device, products):
    apart, fused = apart_and_fused(format, device)
    assert_same_result(fused, apart, torch.randn(2, 3, 64, device=device))
    assert products == [88]
    assert list(fused.state_dict()) == list(apart.state_dict())
    for key, value in fused.state_dict().items():
        assert_same_bits(value, apart.state_dict()[key])


def test_another_input_gets_its_own_product():
    apart, fused = apart_and_fused()
    assert_same_result(fused, apart, torch.randn(3, 64), torch.randn(3, 64))


@torch.inference_mode()
def test_no_result_outlives_the_call_of_the_parent():
    apart, fused = apart_and_fused()
    x = torch.randn(3, 64)
    with pytest.raises(ValueError, match="K = 64"):
        fused(x, torch.randn(3, 32))
    for module in ("k", "q", "k", ""):
        x.normal_()
        assert_same_result(fused.get_submodule(module), apart.get_submodule(module), x)


@pytest.mark.parametrize(("scales", "expected"), [((0.01, 0.01, 0.01), [88]), ((0.01, 0.003, 0.01), [])])
def test_only_siblings_that_round_alike_are_joined(scales, expected, products):
    apart, fused = apart_and_fused(activations="nvfp4", scales=scales)
    assert_same_result(fused, apart, torch.randn(3, 64))
    assert products == expected


@pytest.mark.parametrize(("scales", "expected"), [((0.02, 0.02, 0.02), [88]), ((0.01, 0.003, 0.01), [48, 16, 24])])
def test_loading_a_state_dict_joins_them_again_if_it_can(scales, expected, products):
    _, fused = apart_and_fused(activations="nvfp4", scales=(0.01, 0.01, 0.01))
    other = Siblings(activations="nvfp4", scales=scales)
    fused.load_state_dict(other.state_dict())
    assert_same_result(fused, other, torch.randn(3, 64))
    assert products == expected


def test_they_stay_joined_through_moves_and_copies(format, device, products):
    apart, fused = apart_and_fused(format)
    emptied = copy.deepcopy(fused).to("meta").to_empty(device=device)
    emptied.load_state_dict(apart.state_dict())
    for twin in (emptied, pickle.loads(pickle.dumps(fused.to(device))), fused):
        assert_same_result(twin, apart.to(device), torch.randn(3, 64, device=device))
    assert products == [88] * 3


def test_gradients_are_those_of_separate_layers():
    x, gradients = torch.randn(3, 64, requires_grad=True), []
    for module in apart_and_fused():
        gradients.append(torch.autograd.grad(module(x).square().sum(), (x, module.q.bias, module.v.bias)))
    torch.testing.assert_close(*gradients)


def test_threads_get_their_own_results():
    apart, fused = (module.requires_grad_(False) for module in apart_and_fused())
    inputs = torch.randn(200, 1, 64).unbind()
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(fused, inputs)), [apart(x) for x in inputs])


def test_dropping_the_module_frees_the_weights_at_once():
    fused = apart_and_fused()[1]
    fused(torch.randn(1, 64))
    weight = weakref.ref(fused.q._fusion._weights[0])
    gc.disable()
    try:
        del fused
        assert weight() is None
    finally:
        gc.enable()


@torch.no_grad()
def test_equal_modules_compile_once_to_one_product():
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    run, x = torch.compile(lambda module, x: module(x), fullgraph=True, backend=record), torch.randn(3, 64)
    for _ in range(3):
        apart, fused = apart_and_fused()
        torch.testing.assert_close(run(fused, x), apart(x))
    (graph,) = graphs
    assert sum("fp4kit.linear" in str(node.target) for node in graph.graph.nodes) == 1
    # CUDA graphs would copy any input that is not marked as static before each replay.
    inputs = graph.graph.find_nodes(op="placeholder")
    packed = [node for node in inputs if node.meta["example_value"].dtype == torch.uint8]
    assert len(packed) == 2 and all(node.meta["tensor_dict"]["_dynamo_static_input_type"] for node in packed)
