"""Plans, and which back end gets a GEMM. No kernel is built here."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4kit.backends.triton import describe_plan, targets
from fp4kit.backends.triton.linear_programs import linear_program
from fp4kit.backends.triton.planner import choose_plan
from fp4kit.backends.triton.targets import TARGETS, Target
from fp4kit.formats.spec import MXFP4, NVFP4
from fp4kit.ops import dispatch
from fp4kit.tasks.gemv import gemv_problem
from fp4kit.tasks.mm import mm_problem
from support.experts import Layer
from support.makers import ACTIVATIONS

GFX950 = TARGETS["gfx950"]


def general_problem(m, n, k, format=MXFP4, activations="mxfp4"):
    """With float16 activations, which gfx950's kernel for few tokens leaves to the general one."""
    problem = mm_problem(m, n, k, format, activations)
    return replace(problem, x=replace(problem.x, dtype=torch.float16))


def plan_for(m, n, k, target=GFX950):
    return choose_plan(general_problem(m, n, k), target)


@given(
    st.sampled_from(list(TARGETS.values())),
    st.tuples(st.integers(1, 9000), st.integers(1, 30000), st.integers(1, 600)),
    st.sampled_from([MXFP4, NVFP4]),
    st.sampled_from(ACTIVATIONS),
)
def test_every_problem_has_a_plan_that_covers_k(target, sizes, format, activations):
    problem = general_problem(*sizes[:2], 32 * sizes[2], format, activations)
    plan = choose_plan(problem, target)
    share = plan.k_tiles(problem.k) * plan.tile_k
    assert (plan.split_k - 1) * share < problem.k <= plan.split_k * share
    assert plan.native == (activations == format.name and format in target.native_formats)


def test_few_tokens_take_one_launch_of_the_small_instruction():
    plan = plan_for(4, 2880, 512)
    assert (plan.mfma_size, plan.split_k, plan.prequantized) == (16, 1, False)


def test_long_k_is_split_to_fill_one_wave():
    problem = general_problem(16, 2112, 7168)
    plan = choose_plan(problem, GFX950)
    assert plan.split_k > 1
    assert GFX950.units / 2 < plan.workgroups(problem) <= GFX950.units


def test_a_chip_that_is_already_full_gets_no_split():
    assert plan_for(16, 2048, 7168, Target("gfx950", 8, GFX950.shared_bytes)).split_k == 1


def test_a_wide_tile_is_taken_when_it_saves_a_wave():
    assert [plan_for(16, 2048, 256).tile_n, plan_for(256, 4096, 512).tile_n] == [64, 128]


def test_many_tokens_are_quantized_once_for_the_large_instruction():
    plan = plan_for(4096, 4096, 4096)
    assert (plan.mfma_size, plan.split_k, plan.prequantized) == (32, 1, True)


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_blackwell_swaps_the_operands_for_few_tokens(arch):
    assert [plan_for(m, 4096, 4096, TARGETS[arch]).swap_ab for m in (8, 4096)] == [True, False]


@pytest.mark.parametrize(("m", "k", "ragged"), [(16, 512, False), (15, 576, True)])
def test_only_ragged_shapes_get_bounds_checks(m, k, ragged):
    problem = general_problem(m, 2880, k)
    constants = dict(linear_program(problem, choose_plan(problem, GFX950), GFX950).launches[0].kernel.constants)
    assert constants["LOOP"].ragged_m == constants["LOOP"].ragged_k == ragged


@pytest.mark.parametrize("problem_of", [mm_problem, general_problem])
def test_one_binary_serves_neighbouring_token_counts(problem_of):
    problems = [problem_of(m, 2112, 7168) for m in range(1, 16)]
    programs = [linear_program(problem, choose_plan(problem, GFX950), GFX950) for problem in problems]
    assert len({launch.kernel for program in programs for launch in program.launches}) == 2


@pytest.mark.parametrize(
    ("capability", "problem", "expected"),
    [
        ((8, 9), mm_problem(64, 64, 64), "cuda"),
        ((9, 0), mm_problem(64, 64, 64), "cuda"),
        ((10, 0), mm_problem(64, 64, 64), "triton"),
        ((12, 0), mm_problem(2, 64, 64, NVFP4, "nvfp4"), "triton"),
        ((10, 0), mm_problem(64, 64, 64, NVFP4, None), "cuda"),
        ((10, 3), mm_problem(64, 64, 64), "triton"),
        ((11, 0), mm_problem(64, 64, 64), "cuda"),
        ((10, 0), gemv_problem(128, 256, 1), "cuda"),
    ],
)
def test_on_nvidia_only_blackwell_s_fp4_gemms_default_to_triton(monkeypatch, capability, problem, expected):
    monkeypatch.setattr(dispatch, "_module", lambda name: SimpleNamespace(name=name, refusal=lambda device: None))
    monkeypatch.setattr(dispatch, "_fastest", lambda device: "cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert dispatch.choose_for_linear(problem).name == expected
    assert dispatch.choose_for_linear(problem, "cuda").name == "cuda"


def test_the_description_is_the_plan_that_will_run(monkeypatch):
    monkeypatch.setattr(targets, "target_of", lambda device: GFX950)
    assert describe_plan(general_problem(16, 2112, 7168)) == f"gfx950: GEMM {plan_for(16, 2112, 7168).summary()}"
    assert describe_plan(Layer(layout="plain").problem(3)).startswith(
        "gfx950: grouped GEMMs, gate_up portable 16x64x128"
    )


def test_chips_without_bfloat16_are_refused(monkeypatch):
    monkeypatch.setattr(targets, "target_of", lambda device: Target("sm_75", 40, 65536))
    assert "sm_75" in targets.refusal(torch.device("cuda", 0))
