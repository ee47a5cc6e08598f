"""The check for overwritten wgmma operands finds what it is meant to, in listings written for the purpose."""

import pytest

from support.machine_code import parse, writes_under_running_wgmma


def _wgmma(register, commits=True):
    return f"HGMMA.64x16x16.F32.BF16 R24, R{register}, gdesc[UR4], R24{', gsb0' if commits else ''}"


def _wait(running):
    return f"WARPGROUP.DEPBAR.LE gsb0, {running:#x}"


def _faults(*lines):
    listing = "\n".join(f"/*{16 * number:04x}*/  {line} ;" for number, line in enumerate(lines))
    return [instruction.address // 16 for instruction in writes_under_running_wgmma(parse(listing))]


def test_two_batches_may_alternate():
    halves = [line for register in (8, 12) for line in (_wait(1), f"MOV R{register}, R0", _wgmma(register))]
    assert _faults(*halves, "@P0 BRA 0x0", _wait(0), "MOV R12, R0", "EXIT") == []


def test_one_batch_is_overwritten_around_the_loop():
    assert _faults(_wait(1), "MOV R8, R0", _wgmma(8), "@P0 BRA 0x0", _wait(0), "EXIT") == [1]


def test_a_branch_may_skip_the_wait():
    assert _faults(_wgmma(8), "@P0 BRA 0x30", _wait(0), "MOV R9, R0", "EXIT") == [3]
    assert _faults(_wgmma(8), "BRX R2 -0x20", _wait(0), "MOV R9, R0", "EXIT") == [3]


def test_a_wait_covers_only_what_was_committed():
    assert _faults(_wgmma(8, commits=False), _wait(0), "MOV R8, R0", _wgmma(12), _wait(0), "MOV R8, R0") == [2]


@pytest.mark.parametrize(
    ("line", "writes"),
    [
        ("@!P1 PRMT R11, R0, 0x4440, RZ", True),
        ("SHFL.IDX PT, R8, R3, RZ, 0x1f", True),
        ("LDSM.16.M88.4 R6, [R2]", True),
        ("IMAD.WIDE R7, R0, 0x2, R4", True),
        ("MOV R12, R8", False),
        ("STS.128 [R8], R8", False),
        ("ISETP.NE.AND P0, PT, R8, RZ, PT", False),
    ],
)
def test_which_registers_an_instruction_writes(line, writes):
    assert _faults(_wgmma(8), line, _wait(0), "EXIT") == ([1] if writes else [])
