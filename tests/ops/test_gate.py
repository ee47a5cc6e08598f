"""`linear` with a gate, on each device's back end."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fp4kit
from fp4kit import FP4Tensor, linear
from support.contract import assert_contract, assert_same_bits, checked_linear
from support.experts import GELU, GELU_ERF, GPT_OSS, RELU2, SILU
from support.makers import ACTIVATIONS, LAYOUTS, NAN_SCALE, random_floats, random_fp4, random_scale
from support.truth import decoded, rounded, true_gate, true_linear
from support.views import VIEWS, assert_surroundings_intact, awkward, awkward_fp4, with_nan_padding

GATES = {"silu": SILU, "gpt_oss": GPT_OSS, "gelu": GELU, "gelu_erf": GELU_ERF, "relu2": RELU2}
each_gate = pytest.mark.parametrize("gate", GATES.values(), ids=GATES)
FEW, MANY = 3, 70  # Each back end has one GEMM for few tokens and another for many.
M, N, K = FEW, 96, 128  # A GPU compiles kernels for each K and kind of operand, so most tests share these.


def usual(device, m=M):
    return random_floats((m, K), device), random_fp4("mxfp4", (N, K), device)


@each_gate
@pytest.mark.parametrize("m", [FEW, MANY])
def test_a_batch_with_scales_and_a_bias(device, gate, m):
    x, bias = random_floats((2, m, K), device, torch.float16), random_floats((2, N), device, torch.float32)
    weight = random_fp4("nvfp4", (2, N, K), device, tensor_scale=(2, N, 1), layout="prepared")
    assert checked_linear(x, weight, bias, gate=gate).shape == (2, m, N if gate == RELU2 else N // 2)


@each_gate
def test_the_reference_back_end(device, gate):
    checked_linear(*usual(device), random_floats((N,), device), gate=gate, backend="reference")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_with_nan_padding(device, layout):
    weight = with_nan_padding(random_fp4("mxfp4", (N, K), device, layout=layout))
    checked_linear(random_floats((FEW, K), device), weight, gate=SILU)


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_every_activations_mode(device, activations):
    options = {"input_scale": 0.002} if activations == "nvfp4" else {}
    checked_linear(*usual(device, MANY), gate=SILU, activations=activations, **options)


def test_one_packed_token(device):
    x = random_fp4("mxfp4", (K,), device, tensor_scale=0.5)
    checked_linear(x, usual(device)[1], gate=SILU, out_dtype=torch.float32)


@pytest.mark.parametrize(("gate", "n"), [(SILU, 2), (GELU, 70), (GPT_OSS, 70), (RELU2, 71)], ids=str)
def test_any_number_of_rows(device, gate, n):
    weight = random_fp4("mxfp4", (n, K), device, tensor_scale=(n, 1))
    checked_linear(random_floats((FEW, K), device), weight, random_floats((n,), device), gate=gate)


@pytest.mark.parametrize(("m", "n", "k"), [(0, N, K), (M, 0, K), (M, N, 0)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_empty_axes(device, m, n, k, has_bias):
    bias = random_floats((n,), device) if has_bias else None
    result = linear(random_floats((m, k), device), random_fp4("mxfp4", (n, k), device), bias, gate=GPT_OSS)
    projected = torch.zeros((m, n), dtype=torch.float64, device=device) + (bias.double() if has_bias else 0)
    assert_contract(result, true_gate(projected, GPT_OSS))


@pytest.mark.parametrize("kind", VIEWS)
def test_awkward_views(device, kind):
    x, weight = usual(device)
    out = awkward(torch.zeros((M, N // 2), dtype=x.dtype, device=device), kind)
    assert checked_linear(awkward(x, kind), awkward_fp4(weight, kind), gate=SILU, out=out) is out
    assert_surroundings_intact(out)


def test_leading_axes_that_do_not_merge(device):
    x, out = random_floats((3, 2, K), device).transpose(0, 1), random_floats((3, 2, N // 2), device).transpose(0, 1)
    checked_linear(x, usual(device)[1], gate=SILU, out=out)


def test_a_nan_reaches_only_its_token_or_its_column(device):
    x, weight = usual(device)
    x[1, 5], weight._scales[2, 1], weight._scales[N // 2 + 7, 0] = torch.nan, NAN_SCALE["mxfp4"], NAN_SCALE["mxfp4"]
    spoiled = checked_linear(x, weight, gate=SILU).isnan()
    assert spoiled[1].all()
    assert spoiled[0].nonzero().flatten().tolist() == [2, 7]


def test_what_enters_the_gate_may_overflow_float16(device):
    scale = torch.tensor([2.0**17, 2.0**-17], device=device).repeat_interleave(N // 2).expand(2, N).unsqueeze(2)
    weight = random_fp4("nvfp4", (2, N, K), device, tensor_scale=scale, layout="prepared")
    x = random_floats((2, FEW, K), device, torch.float16)
    assert true_linear(x, weight).max() > torch.finfo(torch.float16).max
    checked_linear(x, weight, gate=SILU)


def test_every_finite_scale_byte(device):
    x, weight = random_floats((MANY, K), device), random_fp4("nvfp4", (128, K), device)
    weight._scales.view(-1).copy_(torch.arange(1024) % 127 + torch.arange(1024) // 512 * 128)
    checked_linear(x, weight, gate=SILU, out_dtype=torch.float32)


@pytest.mark.gpu
@pytest.mark.usefixtures("release_gpu_memory")
@pytest.mark.parametrize("m", [FEW, MANY])
def test_up_rows_past_two_to_the_31(m):
    device = torch.device("cuda", 0)
    near = random_fp4("mxfp4", (64, K), device)
    far = torch.empty((64, 2**26), dtype=torch.uint8, device=device)[:, : K // 2].copy_(near._codes)
    x, weight = random_floats((m, K), device), FP4Tensor.from_packed(far, near._scales, "mxfp4")
    assert_contract(linear(x, weight, gate=SILU), true_linear(x, near, gate=SILU))


def test_calls_that_differ_only_in_their_gate_from_several_threads(device):
    x, weight = usual(device)
    gates = [None, SILU, fp4kit.SwiGLU(2.0)] * 4
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda gate: linear(x, weight, gate=gate), gates))
    for gate, result in zip(gates, results, strict=True):
        assert_contract(result, true_linear(x, weight, gate=gate))


@pytest.mark.gpu
@pytest.mark.parametrize("n", [N, 70])
def test_a_graph_on_another_stream_reads_what_was_just_written(n):
    source, weight = random_floats((M, K), "cuda"), random_fp4("mxfp4", (n, K), "cuda")
    linear(source, weight, gate=SILU)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = linear(source * 2, weight, gate=SILU)
    source.normal_()
    graph.replay()
    assert_contract(result, true_linear(source * 2, weight, gate=SILU))


@each_gate
def test_gradients(device, gate):
    x, weight = usual(device)
    bias = random_floats((N,), device, torch.float32).requires_grad_()
    result = linear(x.requires_grad_(), weight, bias, gate=gate)
    assert_same_bits(result, linear(x.detach(), weight, bias.detach(), gate=gate))
    gradient = torch.randn_like(result)
    exact = [each.detach().double().requires_grad_() for each in (x, bias)]
    truths = torch.autograd.grad(true_gate(exact[0] @ decoded(weight).T + exact[1], gate), exact, gradient.double())
    for ours, truth in zip(torch.autograd.grad(result, (x, bias), gradient), truths, strict=True):
        assert_contract(ours, truth)


def test_the_gate_s_gradient_sees_quantized_activations():
    x, weight = random_floats((2, M, K), dtype=torch.float32).requires_grad_(), random_fp4("nvfp4", (2, N, K))
    options = {"activations": "nvfp4", "input_scale": random_scale((2, M, 1)) / 500}
    linear(x, weight, gate=SILU, **options).sum().backward()
    exact = rounded(x, *options.values()).requires_grad_()
    true_gate(exact @ decoded(weight).mT, SILU).sum().backward()
    assert_contract(x.grad, exact.grad)


def test_a_second_derivative_is_refused():
    x, weight = usual("cpu")
    (first,) = torch.autograd.grad(linear(x.requires_grad_(), weight, gate=SILU).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="with a gate cannot be differentiated again"):
        first.sum().backward()


def test_torch_compile_with_dynamic_tokens_and_gradients(device):
    torch.compiler.reset()
    weight, bias = usual(device)[1], random_floats((N,), device).requires_grad_()

    def layer(x):
        return linear(x, weight, bias, gate=fp4kit.SwiGLU(1.702, 7.0, 1.0, True))

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for m in (FEW, FEW + 1, FEW + 2):
        x = random_floats((m, K), device).requires_grad_()
        ours, eager = compiled(x), layer(x)
        assert_same_bits(ours, eager)
        for pair in zip(*(torch.autograd.grad(result.sum(), (x, bias)) for result in (ours, eager)), strict=True):
            assert_same_bits(*pair)


def test_an_exported_program_keeps_its_gate_and_a_transform_is_refused():
    x, weight = usual("cpu")

    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            return linear(x, weight, gate=GELU_ERF)

    assert_same_bits(torch.export.export(Layer(), (x, weight)).module()(x, weight), Layer()(x, weight))
    with pytest.raises(NotImplementedError, match="x comes from vmap"):
        torch.vmap(lambda x: Layer()(x, weight))(x)


def test_a_negated_view_goes_through_the_dispatcher(device):
    x, weight = usual(device)
    out = torch.empty((M, N // 2), dtype=x.dtype, device=device)
    assert_same_bits(linear(torch._neg_view(x), weight, gate=SILU, out=out), linear(-x, weight, gate=SILU))


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (TypeError, "gate is a str; expected an fp4kit.SwiGLU", {"gate": "silu"}),
        (TypeError, "gate is a list; expected", {"gate": [SILU]}),
        (TypeError, "gate is a type; expected", {"gate": fp4kit.SwiGLU}),
        (ValueError, r"weight has shape \(7, 128\); expected \[2I, K\]", {"weight": random_fp4("mxfp4", (7, K))}),
        (ValueError, r"bias has shape \(48,\); expected \(96,\)", {"bias": torch.zeros(N // 2)}),
        (ValueError, r"out has shape \(3, 96\); expected \(3, 48\)", {"out": torch.zeros(M, N)}),
    ],
)
def test_refused(error, message, options):
    x, weight = usual("cpu")
    with pytest.raises(error, match=message):
        linear(**{"x": x, "weight": weight, "gate": SILU} | options)
