import copy
import functools

import pytest
import torch
import transformers

import fp4kit
from support.contract import assert_same_bits
from support.models import TOKENS, assert_same_logits, packed_layers, packed_model, tiny_model, with_values_of

pytestmark = pytest.mark.filterwarnings("error:some layers stay dense", "error:skip has")


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gemma3_text", "phi3", "opt"])
def test_the_model_computes_with_the_decoded_weights(model_type, format, device):
    dense = tiny_model(model_type)
    model = copy.deepcopy(dense).to(device)
    assert fp4kit.quantize_model(model, format) is model
    assert [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)] == ["lm_head"]
    assert_same_logits(model, with_values_of(model, dense), 1e-4 if device.type == "cpu" else 1e-2)


def test_siblings_are_quantized_as_one_matrix_by_search():
    dense = tiny_model()
    layers = packed_layers(fp4kit.quantize_model(copy.deepcopy(dense)))
    for group in (["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"], ["o_proj"]):
        names = [name for name in layers if ".1." in name and name.rpartition(".")[2] in group]
        whole = fp4kit.quantize(
            torch.cat([dense.get_submodule(name).weight for name in names]), "nvfp4", recipe="search"
        )
        assert all(torch.equal(layers[name].weight.tensor_scale, whole.tensor_scale) for name in names)
        assert_same_bits(torch.cat([layers[name].weight.dequantize() for name in names]), whole.dequantize())


def test_a_tied_head_stays_tied_and_is_reported():
    model = tiny_model(tie_word_embeddings=True)
    with pytest.warns(UserWarning, match=r"lm_head \(the weight is tied"):
        fp4kit.quantize_model(model, skip=())
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_layer_that_is_used_twice_stays_one():
    layer = torch.nn.Linear(32, 32)
    model = fp4kit.quantize_model(torch.nn.Sequential(layer, torch.nn.ReLU(), layer))
    assert model[0] is model[2] and isinstance(model[0], fp4kit.nn.Linear)


def test_what_cannot_be_quantized_stays_dense_and_says_why():
    model = torch.nn.ModuleDict(
        {
            "odd": torch.nn.Linear(48, 8),
            "wide": torch.nn.Linear(32, 8, dtype=torch.float64),
            "encoder": torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(),
            "fine": torch.nn.Linear(32, 8),
        }
    )
    with pytest.warns(UserWarning) as caught:
        fp4kit.quantize_model(model, activations="mxfp4")
    (report,) = (str(each.message) for each in caught)
    assert "odd (K = 48 is not a multiple of 32)" in report and "wide (the weight is torch.float64)" in report
    assert "encoder.linear1, encoder.linear2 (the parent module reads the weight itself)" in report
    assert list(packed_layers(model)) == ["fine"] and model.fine.activations == "mxfp4"


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name in "abcde":
            self.add_module(name, torch.nn.Linear(32, 32))

    def affinity(self):
        return self.a.weight

    @functools.cached_property
    def transposed(self):
        return self.b.weight.T

    @staticmethod
    def norm_of(module):
        return module.c.weight.norm()

    def forward(self, xs):
        return (x @ self.d.weight for x in xs)

    def _initialize_weights(self):
        self.e.weight.zero_()


def test_a_read_in_any_method_but_an_initialiser_keeps_a_layer_dense():
    with pytest.warns(UserWarning, match=r"a, b, c and 1 more \(the parent module reads"):
        assert list(packed_layers(fp4kit.quantize_model(Reader()))) == ["e"]


@pytest.mark.parametrize(
    ("skip", "count"),
    [((), 15), ("mlp", 9), (["layers.1", "lm_head"], 7), (["*.[kv]_proj"], 11), (["model.layers.0.mlp.up_proj"], 14)],
)
def test_skip_takes_parts_of_names_and_wildcards(skip, count):
    dense = tiny_model()
    model = fp4kit.quantize_model(copy.deepcopy(dense), "mxfp4", skip=skip)
    assert len(packed_layers(model)) == count
    assert_same_logits(model, with_values_of(model, dense))


def test_a_misspelt_skip_is_reported():
    with pytest.warns(UserWarning, match="skip has 'proj', which names no layer"):
        fp4kit.quantize_model(tiny_model(), "mxfp4", skip=["proj"])


@pytest.mark.parametrize("wrong", [{"format": "int4"}, {"recipe": "even"}, {"activations": "int8"}, {"skip": [1]}])
def test_a_wrong_argument_changes_nothing(wrong):
    model = tiny_model()
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        fp4kit.quantize_model(model, **wrong)
    assert not packed_layers(model)


def test_a_model_on_the_meta_device_takes_a_state_dict(format):
    real = packed_model(format=format)
    with torch.device("meta"):
        model = fp4kit.quantize_model(transformers.LlamaForCausalLM(real.config), format).eval()
    model.load_state_dict(real.state_dict(), assign=True)
    model.model.rotary_emb = real.model.rotary_emb
    assert_same_logits(model, real, 0)


def test_generate_compiles_whole_with_a_static_cache(device):
    """On a GPU this is Inductor with CUDA graphs, as transformers sets it up."""
    model, prompt = packed_model(num_hidden_layers=1).to(device), TOKENS[:1].to(device)
    on_cpu = {"backend": "aot_eager", "mode": None} if device.type == "cpu" else {}
    compiling = transformers.CompileConfig(fullgraph=True, **on_cpu)
    compiling._compile_all_devices = True
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    counters = torch._dynamo.utils.counters
    counters.clear()
    compiled = model.generate(prompt, cache_implementation="static", compile_config=compiling, **options)
    assert counters["stats"]["unique_graphs"] >= 1 and not counters["inductor"]["cudagraph_skips"]
    with torch.no_grad():
        expected = model(compiled.sequences[:, :-1]).logits[0, -6:]
    torch.testing.assert_close(torch.cat(compiled.logits), expected, rtol=0, atol=2e-2)


def test_rwkv_keeps_the_weights_that_its_model_rescales():
    dense = tiny_model("rwkv", rescale_every=1)
    with pytest.warns(UserWarning, match=r"attention.output, rwkv.blocks.0.feed_forward.value.*reads the weight"):
        model = fp4kit.quantize_model(copy.deepcopy(dense), skip=["head"])
    assert len(packed_layers(model)) == 10
    assert_same_logits(model, with_values_of(model, dense))


READER = """
class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (torch.nn.ModuleDict({"inner": torch.nn.Linear(32, 32)}) for _ in range(3))
        self.inner = torch.nn.Linear(32, 32)
        self.c.inner.weight.data.zero_()

    @property
    def matrix(self):
        return self.a.inner.weight

    def forward(self, xs):
        return [x @ self.b.inner.weight for x in xs]
"""


def test_reads_are_found_in_properties_and_nested_code_without_a_source_file():
    """A class that was typed at a prompt has only its bytecode."""
    exec(READER, names := {"torch": torch})
    with pytest.warns(UserWarning, match=r"a.inner, b.inner \(.* reads the weight"):
        assert list(packed_layers(fp4kit.quantize_model(names["Reader"]()))) == ["c.inner", "inner"]
