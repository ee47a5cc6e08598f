"""What must hold of a compiled kernel, whichever NVRTC has built it."""

import re

from fp4kit.backends.cuda.jit.compiler import compile_source
from fp4kit.backends.cuda.jit.params import MEMBER_BYTES, members
from support.machine_code import OPCODES, dump, opcodes, parameter_bytes, parse, writes_under_running_wgmma

_TENSOR_MAP_BYTES = 128


def multiplying_instruction(launch, chip):
    if hasattr(launch.config, "wgmma"):
        return "QGMMA" if "k32" in launch.config.wgmma else "HGMMA"
    others = {"sm80_gemm": "HMMA", "stream_mma": "HMMA", "gemv": "HFMA2" if chip.is_blackwell else "IDP"}
    return others.get(launch.source.name)


def checked_build(launch, chip):
    """Compiles the launch's kernel, checks its machine code, and returns the compiler's messages."""
    cubin, log = compile_source(launch.source, chip.target, "--ptxas-options=-v")
    assert not re.search(r"ptxas\s+warning|serialized|Performance Loss", log), log
    params_bytes = MEMBER_BYTES * len(list(members(launch.params)))
    assert parameter_bytes(cubin) == [params_bytes, *([_TENSOR_MAP_BYTES] if launch.box else [])]

    expected = multiplying_instruction(launch, chip)
    if hasattr(launch.config, "wgmma"):
        instructions = parse(dump(cubin, "-sass"))
        names = {instruction.name for instruction in instructions}
        assert expected in names
        assert writes_under_running_wgmma(instructions) == []
        trades = launch.registers > 0
        assert ("USETMAXREG" in names) == trades
        # With fewer, the consumers would wait for ever for registers that the CTA does not have.
        assert not trades or f"Used {launch.config.launch_registers} registers" in log, log
    elif expected:
        assert OPCODES[expected] in opcodes(cubin)
    return log
