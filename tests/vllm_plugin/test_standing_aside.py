"""Each reason for leaving layers to vLLM.

vLLM has no FP4 kernel for a CPU, so these tests load models without running them, and skip its choice of kernels.
"""

import dataclasses
import types
from unittest import mock

import pytest
import torch
import vllm
from transformers import GptOssConfig
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import linear as vllm_linear
from vllm.model_executor.layers.activation import SiluAndMulWithClamp, SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe import routed_experts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.model_loader import base_loader, get_model
from vllm.model_executor.models import qwen3_moe
from vllm.v1.worker.worker_base import WorkerWrapperBase

from fp4kit.backends.gates import gated
from fp4kit.integrations.vllm import experts, plugin
from fp4kit.integrations.vllm.method import Method
from fp4kit.quantization.stacks import gpt_oss_gate
from support.models import editing_json
from vllm_plugin import engines
from vllm_plugin.checkpoints import written


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A checkpoint of 4 linear and 2 expert layers. Its engine leaves this process as a worker is before it loads."""
    folder = tmp_path_factory.mktemp("checkpoint")
    written(folder, "qwen3_moe", "nvfp4")
    with engines.engine(folder):
        yield folder


@pytest.fixture
def load(folder, monkeypatch):
    """Gives a function that loads a model, and returns how many of its layers fp4kit took."""

    def process_ours(model, *_):
        for layer in model.modules():
            if isinstance(getattr(layer, "quant_method", None), Method):
                layer.quant_method.process_weights_after_loading(layer)

    def load(model=folder, edit=lambda config: None, **options):
        config = EngineArgs(str(model), load_format="dummy", **(engines.SMALL | options)).create_engine_config()
        edit(config)
        with set_current_vllm_config(config), skip_checkpoint_backend_selection():
            layers = get_model(vllm_config=config).modules()
        taken = sum(isinstance(getattr(layer, "quant_method", None), Method) for layer in layers)
        assert ("additional" in config.compile_factors()) == (taken > 0)  # So no graph of the other side is reused.
        return taken

    monkeypatch.setattr(base_loader, "process_weights_after_loading", process_ours)
    plugin._warn.cache_clear()
    return load


@pytest.fixture
def unregistered(monkeypatch):
    """Takes the plug-in's hooks out again, and returns a function that says whether it has put one back."""
    for owner, name in ((WorkerWrapperBase, "init_device"), (base_loader.BaseModelLoader, "load_model")):
        monkeypatch.setattr(owner, name, getattr(owner, name).__wrapped__)
    original = WorkerWrapperBase.init_device
    return lambda: WorkerWrapperBase.init_device is not original


@pytest.mark.parametrize(
    ("options", "taken", "left"),
    [
        ({}, 6, "no quantized layer"),
        ({"linear_backend": "marlin"}, 2, "4 (a named linear back end)"),
        ({"kernel_config": {"linear_backend_per_quant": {"nvfp4_w4a16": "marlin"}}}, 2, "4 (a named linear back end)"),
        ({"moe_backend": "marlin"}, 4, "2 (a named MoE back end)"),
        ({"enable_lora": True}, 4, "2 (LoRA on experts)"),
        ({"cpu_offload_gb": 1}, 0, "6 (weight offloading)"),
        ({"offload_group_size": 2}, 0, "6 (weight offloading)"),
        ({"quantization_config": {"linear": {"activation": None}}}, 0, "6 (--quantization-config)"),
        ({"weight_transfer_config": {"backend": "ipc"}}, 0, "6 (weight transfer)"),
        ({"edit": lambda config: setattr(config.model_config, "enable_sleep_mode", True)}, 0, "6 (sleep mode)"),
    ],
)
def test_engine_options(options, taken, left, load, said):
    assert load(**options) == taken
    (line,) = said()
    assert line.endswith(f"and left vLLM {left}")


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("FP4KIT_VLLM", "", "no gain was measured on this device; FP4KIT_VLLM=force overrides"),
        ("VLLM_BATCH_INVARIANT", "1", "batch-invariant mode"),
        ("VLLM_RELOAD_MODE", "direct", "weight transfer"),
    ],
)
def test_environment(variable, value, reason, load, said, monkeypatch):
    vllm.envs.disable_envs_cache()  # An engine freezes them.
    assert load(edit=lambda config: monkeypatch.setenv(variable, value)) == 0
    assert said() == [f"fp4kit took nothing, and left vLLM 6 ({reason})"]


@pytest.mark.parametrize(
    ("switch", "options", "reason"), [("", {}, "=force overrides"), ("force", {"moe_backend": "marlin"}, "named MoE")]
)
def test_the_reason_is_given_if_vllm_then_has_no_kernel(switch, options, reason, load, said, monkeypatch):
    monkeypatch.setenv("FP4KIT_VLLM", switch)
    monkeypatch.setattr(base_loader, "process_weights_after_loading", mock.Mock(side_effect=RuntimeError("no kernel")))
    with pytest.raises(RuntimeError, match="no kernel"):
        load(**options)
    (line,) = said()
    assert line.startswith("Loading failed") and reason in line


def test_a_loader_of_repacked_bytes(load, said, monkeypatch):
    monkeypatch.setattr("fp4kit.integrations.vllm.engine._REPACKED_FORMATS", ("dummy",))
    assert load() == 0
    assert said()[0].endswith("6 (--load-format dummy)")


def test_a_model_with_kernels_of_its_own(load, said, monkeypatch):
    monkeypatch.setattr(qwen3_moe.Qwen3MoeForCausalLM, "__module__", "vllm.models.qwen3_5")
    assert load() == 0
    assert said()[0].endswith("6 (a model with kernels of its own)")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"activation": "relu2"}, "experts with this relu2 gate"),
        ({"activation": "swigluoai"}, "experts with this swigluoai gate"),
        ({"swiglu_alpha": 1.702}, "experts with this silu gate"),
        ({"apply_router_weight_on_input": True}, "router weights on several experts' input"),
        ({"intermediate_size": 40}, "shards that split a block"),
    ],
)
def test_kinds_of_experts(arguments, reason, load, said, monkeypatch):
    build = qwen3_moe.FusedMoEFactory
    monkeypatch.setattr(qwen3_moe, "FusedMoEFactory", lambda **usual: build(**(usual | arguments)))
    assert load() == 4
    assert said()[0].endswith(f"2 ({reason})")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"dp_size": 2}, "all-to-all"), ({"sp_size": 2}, "all-to-all"), ({"enable_eplb": True}, "expert load balancing")],
)
def test_kinds_of_parallelism(changes, reason, load, said, monkeypatch):
    """These need several GPUs, so each layer is only told of them while its method is chosen."""
    choose = routed_experts.RoutedExperts._get_quant_method

    def choose_as_if(layer, prefix, quant_config, moe):
        with monkeypatch.context() as patch:
            patch.setattr(moe, "moe_parallel_config", dataclasses.replace(moe.moe_parallel_config, **changes))
            return choose(layer, prefix, quant_config, moe)

    monkeypatch.setattr(routed_experts.RoutedExperts, "_get_quant_method", choose_as_if)
    assert load() == 4
    assert said()[0].endswith(f"2 ({reason})")


def test_the_projection_that_mla_reads(load, said, monkeypatch):
    def renamed(*args, prefix, **kwargs):
        return vllm_linear.RowParallelLinear(*args, prefix=prefix.replace("o_proj", "kv_b_proj"), **kwargs)

    monkeypatch.setattr(qwen3_moe, "RowParallelLinear", renamed)
    assert load() == 4
    assert said()[0].endswith("2 (kv_b_proj, whose weight MLA reads itself)")


def test_fp8_layers_among_fp4_ones(load, said, tmp_path):
    written(tmp_path, "qwen3", "nvfp4")
    fp8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
    group = {"targets": ["re:.*down_proj"], "format": "float-quantized", "weights": fp8, "input_activations": fp8}
    with editing_json(tmp_path / "config.json") as config:
        groups = config["quantization_config"]["config_groups"]
        config["quantization_config"] |= {"format": "mixed-precision", "config_groups": {"fp8": group, **groups}}
    assert load(tmp_path) == 6
    assert "left vLLM 2 (RowParallelLinear with CompressedTensorsW8A" in said()[0]

    with editing_json(tmp_path / "config.json") as config:
        config["quantization_config"]["config_groups"] = {"fp8": group | {"targets": ["Linear"]}}
    assert load(tmp_path) == 0
    assert len(said()) == 1  # A model without FP4 gets no line.


def test_gates_are_those_of_vllm(folder):
    def moe(activation, limit):
        return types.SimpleNamespace(activation=activation, swiglu_limit=limit, swiglu_alpha=None, swiglu_beta=None)

    x = 8 * torch.randn(5, 64)
    with set_current_vllm_config(vllm.config.VllmConfig()):
        clamped, interleaved = SiluAndMulWithClamp(3.0).forward_native(x), SwigluOAIAndMul().forward_native(x)
    torch.testing.assert_close(gated(experts.gate_of(None, moe(MoEActivation.SILU, 3.0)), x), clamped)
    torch.testing.assert_close(gated(gpt_oss_gate(GptOssConfig()), x), interleaved)


def test_the_switch(load, unregistered, said, monkeypatch):
    monkeypatch.setenv("FP4KIT_VLLM", "0")
    plugin.register()
    assert not unregistered() and load() == 0 and said() == []


@pytest.mark.parametrize(("variable", "value"), [("FP4KIT_VLLM", "off"), ("FP4KIT_VLLM_ACTIVATIONS", "int8")])
def test_a_mistyped_setting(variable, value, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable} is '{value}'; expected '"):
        plugin.register()


def test_registering_twice_leaves_one_hook(load, unregistered):
    original = WorkerWrapperBase.init_device
    plugin.register()
    plugin.register()
    assert WorkerWrapperBase.init_device.__wrapped__ is original


@pytest.mark.parametrize("version", ["0.34.2", "0.36.0", "0.350.0", "dev"])
def test_another_version(version, load, unregistered, said, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", version)
    plugin.register()
    plugin.register()
    (line,) = said()
    assert f"leaves vLLM untouched: it was tested with vLLM 0.35, and this is {version}" in line
    assert not unregistered()


def test_a_hook_that_has_moved(load, said, monkeypatch):
    def choose(layer, prefix, quant_config, moe, resolve=routed_experts.resolve_quant_method):
        return resolve(quant_config, layer, prefix)

    monkeypatch.delattr(routed_experts, "resolve_quant_method")
    monkeypatch.setattr(routed_experts.RoutedExperts, "_get_quant_method", choose)
    assert load() == load() == 0
    (line,) = said()
    assert "leaves vLLM untouched: a hook has moved" in line and "resolve_quant_method" in line
