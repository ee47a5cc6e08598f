"""Small real engines, and what they compute. Nothing here depends on the device."""

import contextlib

import torch
from safetensors.torch import load_file
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

from fp4kit.ops.linear import eager as eager_linear
from fp4kit.ops.moe import eager as eager_moe

SMALL = {
    "skip_tokenizer_init": True,
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 128,
    "max_logprobs": -1,
    "enable_prefix_caching": False,
    "kv_cache_memory_bytes": 1 << 24,
    "gpu_memory_utilization": 0.02,
    "enforce_eager": True,
}

_multiplied = set()  # The addresses of the weights that reached a back end, in this process.


def watch_back_ends():
    """Eager calls and the operators of compiled graphs both pass through these two functions."""
    linear, moe = eager_linear.linear, eager_moe.moe

    def watched_linear(x, weight, *rest):
        _multiplied.add(weight._codes.data_ptr())
        return linear(x, weight, *rest)

    def watched_moe(operands, *rest):
        _multiplied.add(operands.gate_up._codes.data_ptr())
        return moe(operands, *rest)

    eager_linear.linear, eager_moe.moe = watched_linear, watched_moe


def _forget(model):
    _multiplied.clear()


def _count_layers_that_ran(model):
    weights = [getattr(layer, "w13_weight", getattr(layer, "weight", None)) for layer in model.modules()]
    return len({weight.data_ptr() for weight in weights if isinstance(weight, torch.Tensor)} & _multiplied)


def layers_that_ran(llm):
    """For each rank, how many of the model's own weights fp4kit has multiplied by since the engine started."""
    return llm.apply_model(_count_layers_that_ran)


def _gates(model):
    packed = (method.packed for method in model.fp4kit_takeover.taken)
    return [gate for layer in packed if (gate := getattr(layer, "_gate", None)) is not None]


def gates(llm):
    """For each rank, the gates that linear layers apply in their GEMMs."""
    return llm.apply_model(_gates)


@contextlib.contextmanager
def engine(folder, **options):
    try:
        llm = LLM(str(folder), **(SMALL | options))
        try:
            llm.apply_model(_forget)
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
    finally:
        cleanup_dist_env_and_memory()


def _dense(rows):
    return torch.tensor([[row[token].logprob for token in range(len(row))] for row in rows])


def _generate(llm, ids, lora=None, **options):
    options = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options)
    prompts = [{"prompt_token_ids": row} for row in ids.tolist()]
    return llm.generate(prompts, options, use_tqdm=False, lora_request=lora)


def prefill(llm, ids, lora=None):
    """The log-probabilities after each token of `ids[B, T]` but the last: `[B, T - 1, vocabulary]`."""
    vocabulary = llm.llm_engine.model_config.get_vocab_size()
    outputs = _generate(llm, ids, lora, max_tokens=1, prompt_logprobs=vocabulary)
    return torch.stack([_dense(output.prompt_logprobs[1:]) for output in outputs])


def decode(llm, ids, steps):
    """The tokens that follow `ids`, as `[B, steps]`, and the log-probabilities from which each was chosen."""
    vocabulary = llm.llm_engine.model_config.get_vocab_size()
    replies = [output.outputs[0] for output in _generate(llm, ids, max_tokens=steps, logprobs=vocabulary)]
    return torch.tensor([reply.token_ids for reply in replies]), torch.stack([_dense(r.logprobs) for r in replies])


def golden(folder):
    """A golden checkpoint's tokens, and what `prefill` should give for them."""
    expected = load_file(folder / "expected.safetensors")
    return expected["input_ids"], expected["logits"].log_softmax(-1)[:, :-1]


def without_expectations(folder, target):
    """Links to a golden checkpoint's files. vLLM would take `expected.safetensors` for a shard."""
    target.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        if path.stem != "expected" and not (target / path.name).exists():
            (target / path.name).symlink_to(path)
    return target
