"""`quantize_model(..., calibration=)`."""

import copy
import itertools
import threading
import warnings

import pytest
import torch

import fp4kit
from fp4kit.quantization.calibration import gptq
from fp4kit.quantization.calibration.layer import LayerCalibration
from fp4kit.quantization.calibration.statistics import Statistics
from fp4kit.quantization.evaluation import kl_divergence
from support.architectures import tiny
from support.models import (
    VOCABULARY,
    assert_same_state,
    logits_of,
    one_layer,
    packed_experts,
    packed_layers,
    tiny_model,
    with_values_of,
)

ROWS = torch.randint(1, VOCABULARY, (40, 32), generator=torch.Generator().manual_seed(1))
INPUTS, HELD_OUT = ROWS[:32].split(16), ROWS[32:]

pytestmark = pytest.mark.filterwarnings("error:not calibrated")


def calibrated(dense, format="nvfp4", inputs=INPUTS, **options):
    return fp4kit.quantize_model(copy.deepcopy(dense), format, calibration=inputs, **options)


def rounded(dense, format="nvfp4", **options):
    return fp4kit.quantize_model(copy.deepcopy(dense), format, **options)


def divergence(model, dense):
    return kl_divergence(*(logits_of(each, HELD_OUT).flatten(0, 1) for each in (dense, model)))


def recorded(model, names, tokens=HELD_OUT):
    """The input and the output of each module."""
    seen = {}
    hooks = [
        model.get_submodule(name).register_forward_hook(lambda _, x, y, name=name: seen.update({name: (x[0], y)}))
        for name in names
    ]
    logits_of(model, tokens)
    for hook in hooks:
        hook.remove()
    return seen


def test_it_lowers_each_layers_output_error_and_the_held_out_divergence(format, device):
    dense = tiny_model().to(device)
    ours, plain = calibrated(dense, format), rounded(dense, format)
    names = list(packed_layers(plain))
    exact, *others = (recorded(each, names) for each in (dense, ours, plain))
    for name in names:
        our_error, plain_error = ((each[name][1] - exact[name][1]).norm() for each in others)
        assert our_error < plain_error, name
    assert divergence(ours, dense) < 0.7 * divergence(plain, dense)


@pytest.mark.parametrize(
    "model_type",
    ["gpt_neox", "gemma2", "opt", "gpt_oss", "llama4_text", "nemotron_h", "deepseek_v3", "qwen3_5_moe_text"],
)
@pytest.mark.filterwarnings("ignore:some layers stay dense")
def test_other_architectures_gain(model_type):
    if model_type in ("deepseek_v3", "qwen3_5_moe_text"):
        dense = tiny(model_type, torch.float32)
    else:
        dense = tiny_model(model_type, **({"ffn_dim": 96, "init_std": 0.1} if model_type == "opt" else {}))
    assert divergence(calibrated(dense), dense) < 0.85 * divergence(rounded(dense), dense)


@pytest.mark.parametrize("explained", [0, 1])
def test_the_refit_follows_what_the_inputs_explain_and_not_the_noise(explained):
    weight, change, x = torch.randn(64, 128), torch.randn(64, 128) / 2, torch.randn(1024, 128)
    statistics = Statistics(128, x.device)
    for batch in x.split(255):
        statistics.add(batch, batch @ change.T if explained else 30 * torch.randn(len(batch), 64))
    plain = [fp4kit.quantize(weight, "nvfp4")]
    [result] = gptq.calibrate_matrices([weight], plain, statistics, drift_is_of_inputs=False)
    assert (result.dequantize() - weight - explained * change).norm() < 0.2 * weight.norm()


def test_a_deep_model_gains_from_few_tokens_for_each_column():
    """Each layer that writes to the residual would otherwise add a fit to the noise of those before it."""
    sizes = {"num_hidden_layers": 6, "hidden_size": 64, "intermediate_size": 224, "initializer_range": 0.16}
    dense = tiny_model(**sizes, vocab_size=2048)
    rows = torch.randint(2048, (16 + 32, 32), generator=torch.Generator().manual_seed(2))
    exact, *others = (
        logits_of(each, rows[16:]).flatten(0, 1)
        for each in (dense, calibrated(dense, inputs=[rows[:16]]), rounded(dense))
    )
    ours, plain = (kl_divergence(exact, each) for each in others)
    assert ours < plain


@pytest.mark.parametrize(
    ("model_type", "changes", "gain"),
    [("llama", {}, 1), ("granite", {"residual_multiplier": 0.25}, 0.25), ("gemma2", {}, None)],
)
def test_it_finds_the_layers_that_add_to_the_residual(model_type, changes, gain, monkeypatch):
    dense, gains, find = one_layer(model_type, **changes), {}, LayerCalibration._residual_gain
    monkeypatch.setattr(LayerCalibration, "_residual_gain", lambda self, x: gains.setdefault(x, find(self, x)))
    layer = dense.model.layers[0]
    writers = layer.self_attn.o_proj, layer.mlp.down_proj
    fp4kit.quantize_model(dense, calibration=INPUTS[:1])
    assert gains == dict.fromkeys(writers, gain and pytest.approx(gain, rel=1e-3))


def test_any_module_with_any_kind_of_input():
    class Recurrent(torch.nn.Module):
        """It runs its layer twice, and the siblings by name have different inputs."""

        def __init__(self):
            super().__init__()
            self.w1, self.w3, self.drop = torch.nn.Linear(32, 64), torch.nn.Linear(64, 32), torch.nn.Dropout()

        def forward(self, x, shift=0.0):
            once = self.w3(self.drop(self.w1(x + shift).relu()))
            return torch.stack((once, self.w3(self.w1(once).relu())))

    dense, mixing = Recurrent(), torch.randn(8, 32)
    first, second, third, held_out = torch.randn(4, 256, 8) @ mixing
    ours = calibrated(dense, inputs=iter([first, (second, 0.0), {"x": third}]))
    assert ours.training and ours.drop.training and "forward" not in vars(ours.w1)
    assert ours.w1.weight.tensor_scale == ours.w3.weight.tensor_scale
    exact, *results = (each.eval()(held_out) for each in (dense, ours, rounded(dense)))
    our_errors, plain_errors = ((each - exact).norm(dim=(1, 2)) for each in results)
    assert (our_errors < plain_errors * torch.tensor([0.6, 1.0])).all()


def test_the_same_inputs_give_the_same_bytes_and_siblings_share_a_scale(device):
    dense = one_layer(dtype=torch.bfloat16).to(device)
    state = torch.get_rng_state()
    ours = calibrated(dense)
    assert torch.equal(state, torch.get_rng_state()) and ours.config.use_cache
    assert_same_state(ours, calibrated(dense, inputs=[{"input_ids": each, "labels": each} for each in INPUTS]))
    for name, layer in packed_layers(rounded(dense)).items():
        assert ours.get_submodule(name).weight.tensor_scale == layer.weight.tensor_scale
        assert ours.get_submodule(name).input_scale is None


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "llama4_text"])
def test_padding_is_left_out(model_type):
    dense, mask = one_layer(model_type), (torch.arange(32) < 20).long().expand(32, 32)
    first, second = (
        calibrated(dense, inputs=[{"input_ids": ROWS[:32].where(mask == 1, padding), "attention_mask": mask}])
        for padding in (0, 7)
    )
    assert_same_state(first, second)


@torch.inference_mode()
def test_under_inference_mode():
    dense = torch.nn.Sequential(torch.nn.Linear(32, 32))
    dense.register_forward_hook(lambda module, args, output: output.relu_())
    dense.append(torch.nn.Linear(32, 32))
    outer = torch.nn.Sequential(dense, torch.nn.Linear(32, 32))
    assert len(packed_layers(calibrated(outer, inputs=[torch.randn(64, 32)]))) == 3


def test_input_scales_cover_the_calibration_inputs(device):
    dense = one_layer("mixtral").to(device)
    ours = calibrated(dense, activations="nvfp4")
    layers, [(name, experts)] = packed_layers(ours), packed_experts(ours).items()
    seen = recorded(with_values_of(ours, dense), [*layers, name], ROWS[:32])
    scales = {name: each.input_scale for name, each in layers.items()} | {name: experts.gate_up_input_scale}
    for name, scale in scales.items():
        torch.testing.assert_close(scale * 6 * 448, seen[name][0].abs().max())
    assert 0 < experts.down_input_scale < torch.inf
    assert divergence(ours, dense) < divergence(rounded(dense, activations="nvfp4"), dense)


def test_an_expert_without_tokens_is_rounded_and_counted(device):
    dense = one_layer("gpt_oss").to(device)
    dense.model.layers[0].mlp.router.bias.data[1] = -1000
    with pytest.warns(UserWarning, match=r"rounded by search: 2 matrices in .*experts.gate_up_proj.*fewer than 64"):
        [ours] = packed_experts(calibrated(dense)).values()
    [plain] = packed_experts(rounded(dense)).values()
    for projection in ("gate_up", "down"):
        values = (getattr(each, projection).dequantize() for each in (ours, plain))
        assert [torch.equal(*pair) for pair in zip(*values, strict=True)] == [False, True, False]


@pytest.mark.parametrize(
    ("fill", "reason"),
    [(0.0, "its Hessian is singular"), (torch.nan, "hold NaN or Inf"), (torch.inf, "hold NaN or Inf")],
)
def test_unusable_activations_fall_back(fill, reason, device):
    dense = one_layer().to(device)
    dense.model.layers[0].post_attention_layernorm.weight.data.fill_(fill)
    with pytest.warns(UserWarning, match=f"3 matrices in .*gate_proj.*{reason}"):
        ours = calibrated(dense, activations="nvfp4")
    for name, plain in packed_layers(rounded(dense)).items():
        layer = ours.get_submodule(name)
        assert layer.weight.dequantize().isfinite().all()
        assert torch.equal(layer.weight.dequantize(), plain.weight.dequantize()) == (".mlp." in name)
        assert layer.input_scale is None or 0 < layer.input_scale < torch.inf


def test_one_repeated_token_is_enough_to_stay_finite():
    dense = one_layer()
    ours = calibrated(dense, inputs=[torch.ones(4, 32, dtype=torch.long)])
    assert divergence(ours, dense) < 3 * divergence(rounded(dense), dense)


def test_layers_that_no_input_reaches_are_rounded():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = calibrated(tiny("gemma3", torch.float32))
    [message] = [str(each.message) for each in caught if "not calibrated" in str(each.message)]
    assert "8 matrices in model.vision_tower" in message and "language_model" not in message
    assert len(packed_layers(ours)) == 22


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ([], ValueError, "calibration is empty"),
        (ROWS, TypeError, "calibration is a Tensor"),
        ({"input_ids": ROWS}, TypeError, "calibration is a dict"),
        (["a text"], TypeError, r"calibration\[0\] is a str"),
        ([ROWS, {"input_ids": [1, 2]}], TypeError, r"calibration\[1\] is a dict with no tensor"),
        (itertools.repeat(ROWS), ValueError, "more than 2048 inputs"),
        ([ROWS, ROWS + VOCABULARY], IndexError, "out of range"),
    ],
)
def test_wrong_inputs_leave_the_model_as_it_was(inputs, error, message):
    model, threads = one_layer(), threading.active_count()
    before = logits_of(model)
    with pytest.raises(error, match=message):
        fp4kit.quantize_model(model, calibration=inputs)
    assert not packed_layers(model) and torch.equal(logits_of(model), before) and threading.active_count() == threads


def test_error_feedback_equals_the_textbook_form():
    """That rounds a column, and moves the others by its error times a row of the remaining Hessian's inverse."""
    x, columns = torch.randn(400, 160).double() @ torch.randn(160, 160).double(), torch.randn(160, 5).double()
    hessian, steps = x.T @ x + 1000 * torch.eye(160), torch.full_like(columns, 0.5)
    values = gptq._round_with_feedback(columns.float(), steps.float(), torch.linalg.cholesky(hessian).float()).double()
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()
    for i in reversed(range(160)):
        nearest = grid[(columns[i].abs()[:, None] / 0.5 - grid).abs().argmin(1)] * columns[i].sign()
        assert torch.equal(values[i], nearest)
        inverse = hessian[: i + 1, : i + 1].inverse()[i]
        columns[: i + 1] -= (inverse / inverse[i])[:, None] * (columns[i] - nearest * 0.5)
