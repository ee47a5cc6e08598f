"""What gfx950's kernel for few tokens executes, beside a hand-written HIP entry. docs/gfx950.md has the table."""

import itertools
from typing import NamedTuple

import pytest

from fp4kit.backends.triton.linear_programs import linear_program
from fp4kit.backends.triton.planner import choose_plan
from fp4kit.tasks import mm
from fp4kit.tasks.builds import builds
from support.emulation import GFX950, trace
from support.gfx950 import traces

# The HIP entry's instructions per MFMA, and its LDS operations a wave.
HIP_ENTRY = {
    (4, 2880, 512): (351, 3),
    (16, 2112, 7168): (314, 8),
    (32, 4096, 512): (318, 2),
    (32, 2880, 512): (318, 2),
    (64, 7168, 2048): (214, 8),
    (256, 3072, 1536): (92, 24),
}
STEPS = ((1, 0, 0), (-1, 64, 0), (0, -64, 64))  # From a timed shape to its neighbours.


class Counts(NamedTuple):
    """Those of a wave are the most that any has, summed over the launches."""

    launches: int
    workgroups: int
    waits: int
    barriers: int
    lds_operations: int
    instructions_per_mfma: float


def counted(problem):
    launches = linear_program(problem, choose_plan(problem, GFX950), GFX950).launches
    # The kernels have no branches, so one workgroup stands for all.
    traced = [trace(launch, launch.workgroups - 1) for launch in launches]
    assert not any(traces.count(wave, "s_cbranch") for wave in itertools.chain(*traced))

    def of_a_wave(measure, *arguments):
        return sum(max(measure(wave, *arguments) for wave in waves) for waves in traced)

    def of_the_grids(prefix):
        pairs = zip(launches, traced, strict=True)
        return sum(launch.workgroups * traces.count(wave, prefix) for launch, waves in pairs for wave in waves)

    return Counts(
        len(launches),
        launches[0].workgroups,
        of_a_wave(traces.waits_in_sequence),
        of_a_wave(traces.count, "s_barrier"),
        of_a_wave(traces.count, "ds_"),
        of_the_grids("") / of_the_grids("v_mfma_scale_f32_"),
    )


@pytest.mark.parametrize("step", [(0, 0, 0), *STEPS], ids=str)
@pytest.mark.parametrize("timed", mm.TASK.timed_shapes, ids=str)
def test_the_counts(timed, step):
    problem = mm.mm_problem(*(size + change for size, change in zip(timed, step, strict=True)))
    counts, (hip_instructions, hip_lds_operations) = counted(problem), HIP_ENTRY[timed]
    found = list(builds(problem, GFX950))
    print(counts, f"{found[0].registers} VGPRs, {found[0].plan}")
    assert counts.launches == 1 + (choose_plan(problem, GFX950).split_k > 1)
    assert counts.workgroups >= 180 or any(step)
    assert counts.waits == 1 or problem.k > 512
    assert counts.barriers <= 3
    assert counts.lds_operations <= 2 * hip_lds_operations
    assert counts.instructions_per_mfma <= 0.75 * hip_instructions
    assert not any(build.spill_bytes for build in found)
