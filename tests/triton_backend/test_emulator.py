"""The emulator refuses what it cannot vouch for, and its lane exchanges follow the manual."""

import pytest
import torch

from support import gfx950
from support.gfx950 import traces
from support.gfx950.assembly import parse_instruction

PROGRAM = """
    s_load_dwordx2 s[4:5], s[0:1], 0x0
    v_lshlrev_b32_e32 v1, 2, v0
    {}
    global_store_dword v1, v2, s[4:5]
    s_endpgm
.amdhsa_kernel test
    .amdhsa_group_segment_fixed_size 0
    .amdhsa_kernarg_size 8
    .amdhsa_user_sgpr_count 2
    .amdhsa_user_sgpr_dispatch_ptr 0
    .amdhsa_user_sgpr_queue_ptr 0
  - .offset: 0
    .size: 8
"""
LANES = range(64)


def run(*lines, out=None):
    """One wave, in which v0 is the lane and v1 four times that. Returns v2."""
    out = torch.zeros(64, dtype=torch.int32) if out is None else out
    gfx950.launch(gfx950.parse(PROGRAM.format("\n".join(lines))), [out], workgroups=1, waves=1, lds_bytes=256)
    return out.tolist()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("v_sin_f32_e32 v2, v0", "unknown instruction"),
        ("v_add_f32_e64 v2, v0, v0 mul:2", "unknown modifier"),
        ("v_add_u32_e64 v2, v0, v0 clamp", "unknown instruction"),
        ("v_add_u32_e64 v2, v0, ttmp0", "unknown operand"),
        ("global_load_dword v2, v1, s[4:5] offset:1", "out-of-bounds access to global"),
        ("global_store_dword v1, v0, s[4:5] offset:-4", "out-of-bounds access to global"),
        ("ds_read_b32 v2, v1 offset:4", "out-of-bounds access to LDS"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(gfx950.EmulationError, match=message):
        run(line)


def test_the_gaps_of_a_view_are_out_of_bounds():
    with pytest.raises(gfx950.EmulationError, match="out-of-bounds"):
        run(out=torch.zeros(128, dtype=torch.int32)[::2])


def test_unwritten_registers_and_lds_hold_nan():
    assert run() == run("ds_read_b32 v2, v1") == [-1] * 64


def test_only_active_lanes_are_written():
    lines = ("v_cmp_gt_u32_e32 vcc, 5, v0", "s_and_saveexec_b64 s[6:7], vcc", "v_mov_b32_e32 v2, 7")
    assert run(*lines, "s_or_b64 exec, exec, s[6:7]") == [7] * 5 + [-1] * 59


@pytest.mark.parametrize(
    ("control", "expected"),
    [
        ("quad_perm:[1,0,3,2] row_mask:0xf bank_mask:0xf", [lane ^ 1 for lane in LANES]),
        ("row_shr:2 row_mask:0xf bank_mask:0xf", [lane - 2 if lane % 16 >= 2 else -1 for lane in LANES]),
        ("row_shl:4 row_mask:0xf bank_mask:0x5", [-1 if lane & 4 else lane + 4 for lane in LANES]),
        ("row_bcast:15 row_mask:0xa bank_mask:0xf", [-1] * 16 + [15] * 16 + [-1] * 16 + [47] * 16),
    ],
)
def test_lane_exchanges(control, expected):
    assert run(f"v_mov_b32_dpp v2, v0 {control}") == expected


@pytest.mark.parametrize(
    ("op_sel", "expected"), [("0,0,0,0", 0x111111A5), ("0,0,1,0", 0x1111A511), ("0,0,0,1", 0x11A51111)]
)
def test_the_bfloat16_conversion_writes_one_byte(op_sel, expected):
    # The pair is 6 and -2, and the scale 2.
    lines = ("v_mov_b32_e32 v2, 0x11111111", "v_mov_b32_e32 v3, 0xc00040c0")
    assert run(*lines, f"v_cvt_scalef32_pk_fp4_bf16 v2, v3, 2.0 op_sel:[{op_sel}]") == [expected] * 64


LOAD = "global_load_dword v2, v1, s[4:5]"
CONVERT = "v_cvt_scalef32_pk_fp4_bf16 v0, v20, v21"
MFMA = "v_mfma_scale_f32_16x16x128_f8f6f4 v[12:15], v[4:7], v[{}], v[{}], v16, v17"


@pytest.mark.parametrize(
    ("lines", "waits"),
    [
        ([LOAD, LOAD, "s_waitcnt vmcnt(1)", "s_waitcnt vmcnt(0)"], 1),
        ([LOAD, "s_waitcnt vmcnt(1)", LOAD, "s_waitcnt vmcnt(0)"], 1),
        ([LOAD, LOAD, "s_waitcnt vmcnt(1)", LOAD, "s_waitcnt vmcnt(0) lgkmcnt(0)"], 2),
        ([LOAD, "s_waitcnt vmcnt(0)"] * 3, 3),
    ],
)
def test_a_load_that_starts_after_a_wait_makes_another(lines, waits):
    assert traces.waits_in_sequence(list(map(parse_instruction, lines))) == waits


@pytest.mark.parametrize(
    ("first", "second", "states"),
    [(CONVERT, CONVERT, 1), (CONVERT, MFMA.format("0:3", "8:11"), 2), (MFMA.format("8:11", "0:3"), CONVERT, 7)],
)
def test_a_hazard_is_found_until_enough_states_have_passed(first, second, states):
    for idle in (states - 1, states):
        trace = map(parse_instruction, [first, *["s_nop 0"] * idle, second])
        assert list(traces.conversion_hazards(trace)) == [second] * (idle < states)
