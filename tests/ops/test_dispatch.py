"""What back ends are told, when, and which one is chosen."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp4kit
from fp4kit.backends import reference
from fp4kit.backends.interface import Dense
from fp4kit.ops import dispatch
from fp4kit.ops.linear import eager as eager_linear
from fp4kit.ops.linear import overlap
from fp4kit.ops.moe import eager as eager_moe
from support.makers import random_floats, random_fp4, random_scale
from support.views import awkward, awkward_fp4


@pytest.fixture
def spy(monkeypatch):
    """Stands in for the CPU's `linear`, and records what reaches it."""
    seen = SimpleNamespace(problems=[], calls=[])

    def bind_linear(problem):
        seen.problems.append(problem)
        return lambda *operands: seen.calls.append(operands)

    monkeypatch.setattr(dispatch.choose(torch.device("cpu")), "bind_linear", bind_linear)
    monkeypatch.setattr(eager_linear, "_calls", {})
    return seen


def test_equal_calls_are_bound_once(spy):
    for _ in range(3):
        fp4kit.linear(random_floats((3, 64)), random_fp4("mxfp4", (8, 64)))
    assert (len(spy.problems), len(spy.calls)) == (1, 3)


def test_every_difference_in_the_description_is_bound_again(spy):
    x, bias, weight = random_floats((3, 64)), random_floats((16,)), random_fp4("mxfp4", (16, 64))
    out = torch.empty(3, 16, dtype=torch.bfloat16)
    changes = [
        {},
        *({"x": other} for other in (x[:2], x.half(), awkward(x, "padded"), awkward(x, "misaligned"))),
        *({"weight": awkward_fp4(weight, view)} for view in ("padded", "misaligned")),
        *({"weight": random_fp4("mxfp4", (16, 64), tensor_scale=shape)} for shape in ((), (16, 1))),
        *({"weight": random_fp4("mxfp4", (n, 64), layout="prepared")} for n in (15, 16)),
        {"weight": random_fp4("mxfp4", (16, 64), scales=(0, 200), layout="prepared")},
        {"weight": random_fp4("mxfp4", (16, 64), layout="aiter/plain")},
        {"weight": random_fp4("nvfp4", (16, 64))},
        *({"bias": other} for other in (bias, bias.float(), awkward(bias, "every_other"))),
        *({"activations": "nvfp4", "input_scale": scale} for scale in (None, random_scale(()), random_scale((3, 1)))),
        *({"out": awkward(out, view)} for view in ("padded", "misaligned")),
        {"out_dtype": torch.float32},
    ]
    for change in changes:
        fp4kit.linear(**{"x": x, "weight": weight} | change)
    assert len(set(spy.problems)) == len(changes)


def test_views_reach_the_back_end_uncopied_and_described(spy):
    x = random_floats((4, 2, 3, 80))[1, :, :, 1:65]
    weight = random_fp4("nvfp4", (2, 20, 128), tensor_scale=(2, 20, 1))[:, ::2, 16:80]
    bias, scale, out = random_floats((10,)), random_scale((2, 1, 1)), torch.empty(10, 3, 2).permute(2, 1, 0)
    fp4kit.linear(x, weight, bias, activations="nvfp4", input_scale=scale, out=out)
    assert all(got is sent for got, sent in zip(spy.calls[0], (x, weight, bias, scale, out), strict=True))
    (problem,) = spy.problems
    assert (problem.batch, problem.m, problem.n, problem.k) == (2, 3, 10, 64)
    assert problem.x == Dense(torch.bfloat16, (240, 80, 1), aligned=False)
    assert problem.out == Dense(torch.float32, (1, 2, 6), aligned=True)
    assert (problem.bias.strides, problem.input_scale_strides) == ((0, 0, 1), (1, 0, 0))
    assert (problem.weight.code_strides, problem.weight.scale_strides) == ((1280, 128, 1), (160, 16, 1))
    assert (problem.weight.tensor_scale_strides, problem.weight.aligned) == ((20, 2, 0), False)


def test_leading_axes_merge_into_m(spy):
    x = random_floats((2, 1, 3, 128))[..., :64]
    fp4kit.linear(x, random_fp4("mxfp4", (8, 64)))
    assert (spy.problems[0].batch, spy.problems[0].m, spy.problems[0].x.strides) == (1, 6, (0, 128, 1))
    assert spy.calls[0][0] is x


def test_remembered_calls_are_bounded(spy, monkeypatch):
    monkeypatch.setattr(eager_linear, "MAX_CALLS", 4)
    for m in range(1, 20):
        fp4kit.linear(random_floats((m, 32)), random_fp4("mxfp4", (2, 32)))
        assert len(eager_linear._calls) <= 4


@pytest.mark.parametrize("operation", ["quantize", "dequantize", "linear", "moe"])
def test_each_device_gets_its_own_back_end(device, backend, operation):
    assert dispatch.backend_names(device)[operation] == backend


@pytest.fixture
def force(monkeypatch):
    monkeypatch.setattr(dispatch, "_forced", dispatch._forced.__wrapped__)
    monkeypatch.setattr(dispatch, "_fastest", dispatch._fastest.__wrapped__)
    monkeypatch.setattr(eager_linear, "_calls", {})
    monkeypatch.setattr(eager_moe, "_calls", {})
    return lambda name: monkeypatch.setenv("FP4KIT_BACKEND", name)


@pytest.mark.parametrize("forced", ["", "reference"])
def test_debugging_prints_the_back_end_that_info_reports(forced, force, device, monkeypatch, tmp_path, capsys):
    force(forced)
    monkeypatch.setenv("FP4KIT_DEBUG", str(tmp_path))
    x, ids = torch.randn(3, 64, device=device), torch.zeros(3, 1, dtype=torch.int32, device=device)
    experts = fp4kit.quantize(torch.randn(2, 64, 64, device=device), "nvfp4")
    calls = {
        "quantize": lambda: fp4kit.quantize(x, "nvfp4"),
        "quantize_search": lambda: fp4kit.quantize(x, "nvfp4", recipe="search"),
        "dequantize": experts.dequantize,
        "linear": lambda: fp4kit.linear(x, experts[0]),
        "linear_w4a4": lambda: fp4kit.linear(x, experts[0], activations="nvfp4"),
        "moe": lambda: fp4kit.moe(x, experts, experts[:, :, :32], ids, x[:, :1].contiguous()),
    }
    reported = dispatch.backend_names(device)
    assert not forced or set(reported.values()) == {forced}
    for operation, call in [*calls.items()] * 2:
        capsys.readouterr()
        call()
        line = capsys.readouterr().err.splitlines()[-1]
        assert line.startswith(f"fp4kit: {operation.partition('_')[0]} ") and f" on {reported[operation]}" in line


def test_a_forced_back_end_holds_for_its_own_devices_and_must_exist(force, monkeypatch):
    cpu = torch.device("cpu")
    usual = dispatch.choose(cpu)
    force("triton")
    assert dispatch.choose(cpu) is usual
    force("fastest")
    with pytest.raises(ValueError, match="FP4KIT_BACKEND is 'fastest'; expected 'cuda' or"):
        dispatch.choose(cpu)
    force("cpu")
    monkeypatch.setattr(dispatch, "_refusal", lambda name, device: "it is not built")
    with pytest.raises(ValueError, match=r"FP4KIT_BACKEND is 'cpu'.*not built"):
        dispatch.choose(cpu)


@pytest.mark.parametrize(("forced", "expected"), [(None, "triton"), ("cuda", "cuda")])
def test_blackwell_reports_triton_for_w4a4_unless_forced(forced, expected, monkeypatch):
    monkeypatch.setattr(dispatch, "_refusal", lambda name, device: None)
    monkeypatch.setattr(dispatch, "_forced", lambda device: forced)
    monkeypatch.setattr(dispatch, "_fastest", lambda device: "cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (10, 0))
    names = dispatch.backend_names(torch.device("cuda", 0))
    assert (names["linear"], names["linear_w4a4"], names["quantize_search"]) == ("cuda", expected, "cuda")


@pytest.mark.parametrize(("fastest", "searches"), [("cpu", "cpu"), ("cuda", "cuda"), ("triton", "reference")])
def test_triton_leaves_the_search_for_scales_to_the_reference(monkeypatch, fastest, searches):
    monkeypatch.setattr(dispatch, "_fastest", lambda device: fastest)
    monkeypatch.setattr(dispatch, "choose", lambda device, name: name or fastest)
    assert dispatch.choose_for_quantize(torch.device("cpu"), "nearest") == fastest
    assert dispatch.choose_for_quantize(torch.device("cpu"), "search") == searches


def test_falling_back_on_a_gpu_warns_once_and_a_named_back_end_raises(monkeypatch):
    refusing = SimpleNamespace(refusal=lambda device: "the chip is too old")
    modules = {"cuda": refusing, "triton": refusing, "cpu": refusing, "reference": reference}
    monkeypatch.setattr(dispatch, "_module", modules.get)
    monkeypatch.setattr(dispatch, "_fastest", dispatch._fastest.__wrapped__)
    monkeypatch.setattr(dispatch, "_forced", lambda device: None)
    monkeypatch.setattr(dispatch, "_warned", set())
    gpu = torch.device("cuda", 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert dispatch.choose(gpu, "reference") is dispatch.choose(torch.device("cpu")) is reference
        assert not caught
        assert dispatch.choose(gpu) is dispatch.choose(gpu) is reference
    assert ["too old" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(ValueError, match=r"'cuda' cannot run.*too old"):
        dispatch.choose(gpu, "cuda")


_VIEWS = st.tuples(st.tuples(*[st.integers(1, 4)] * 2), st.tuples(*[st.integers(0, 12)] * 2), st.integers(0, 20))


@settings(max_examples=500)
@given(_VIEWS, _VIEWS)
def test_no_overlap_is_missed(first, second):
    positions = torch.arange(100, dtype=torch.int16)
    first, second = positions.as_strided(*first), positions.as_strided(*second)
    assert overlap.span(first) == 2 * (first.max() - first.min() + 1)
    assert overlap.overlaps_itself(first) or first.unique().numel() == first.numel()
    assert not (overlap.interleave(first, second) and torch.isin(first.flatten(), second.flatten()).any())
