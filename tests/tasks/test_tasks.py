"""The tasks, at their own shapes and tolerances."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fp4kit import tasks
from fp4kit.tasks.catalog import TASKS
from support.contract import assert_same_bits
from support.tasks import assert_task_result, nvfp4_dual_gemm_data, nvfp4_gemm_data, task_data

SMALL_SHAPES = {
    "mxfp4-mm": (5, 192, 320),
    "nvfp4-gemv": (128, 256, 2),
    "nvfp4-gemm": (20, 136, 320),
    "nvfp4-dual-gemm": (20, 136, 320),
    "nvfp4-group-gemm": ((20, 136, 256), (132, 136, 256), (4, 128, 512)),
}
LARGEST_CPU_WEIGHT = 6_000_000
LARGEST_CPU_PRODUCT = 300_000_000


def _suits_the_cpu(name, shape):
    problems = TASKS[name].problems(shape)
    weight = sum(each.batch * each.n * each.k for each in problems)
    return weight <= LARGEST_CPU_WEIGHT and weight * max(each.m for each in problems) <= LARGEST_CPU_PRODUCT


def _cases():
    for name, task in TASKS.items():
        for shape in (*task.timed_shapes, *task.checked_shapes):
            label = f"{name}-{task.label(shape)}"
            yield pytest.param(name, shape, "cuda", marks=pytest.mark.gpu, id=f"cuda-{label}")
            if _suits_the_cpu(name, shape):
                yield pytest.param(name, shape, "cpu", id=f"cpu-{label}")


def _bytes_of(data):
    tensors = [leaf for leaf in tree_leaves(data) if isinstance(leaf, torch.Tensor)]
    return [tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor for tensor in tensors]


def check(name, data):
    inputs = [tensor for tensor in _bytes_of(data) if tensor.dtype != torch.float16]
    outs = [tensor for tensor in _bytes_of(data) if tensor.dtype == torch.float16]
    before = [tensor.clone() for tensor in inputs]
    result = TASKS[name].function(data)
    for tensor, copy in zip(inputs, before, strict=True):
        assert_same_bits(tensor, copy)
    if outs:
        assert list(map(id, tree_leaves(result))) == list(map(id, outs))
    assert_task_result(name, data, result)


@pytest.mark.parametrize(("name", "shape", "device"), list(_cases()), indirect=["device"])
def test_the_board_s_shapes(name, shape, device):
    check(name, task_data(name, shape, device))


@pytest.mark.parametrize("name", TASKS)
def test_nothing_is_kept_from_the_same_memory(device, name):
    data = task_data(name, SMALL_SHAPES[name], device)
    check(name, data)
    for old, new in zip(_bytes_of(data), _bytes_of(task_data(name, SMALL_SHAPES[name], device)), strict=True):
        old.copy_(new)
    check(name, data)


@pytest.mark.parametrize(("name", "make"), [("nvfp4-gemm", nvfp4_gemm_data), ("nvfp4-dual-gemm", nvfp4_dual_gemm_data)])
def test_a_batch(device, name, make):
    check(name, make(*SMALL_SHAPES[name], device, batch=3))


def test_the_second_weight_is_named_if_it_does_not_match_the_first():
    a, b1, b2, *rest = nvfp4_dual_gemm_data(4, 8, 64, "cpu")
    with pytest.raises(ValueError, match=r"b2 has shape \(6, 32, 1\); expected \(8, 32, 1\)"):
        tasks.nvfp4_dual_gemm((a, b1, b2[:6], *rest))


def test_every_public_task_has_a_record():
    assert {task.function for task in TASKS.values()} == {getattr(tasks, name) for name in tasks.__all__}
