"""What follows from the order in which one wave executed its instructions."""

import re

_VECTOR_MEMORY = ("buffer_", "global_")
_CONVERSION = "v_cvt_scalef32_pk_fp4_bf16"
# The wait states that LLVM leaves around the same instructions when it emits them itself.
_STATES_BEFORE_VALU_READ = 1
_STATES_BEFORE_MFMA_READ = 2
_STATES_AFTER_MFMA = 7  # It may still be reading its addend.


def count(trace, prefix=""):
    return sum(instruction.opcode.startswith(prefix) for instruction in trace)


def _with_pending_loads(trace):
    """Each instruction, the loads in flight as it issues, and how many round trips to memory the wave has sat out.

    A load completes one round trip after the last that the wave had waited for when it issued. Accesses complete in
    order, and `s_waitcnt vmcnt(n)` waits for all but the last n.
    """
    pending, waited = [], 0
    for instruction in trace:
        if instruction.opcode.startswith(_VECTOR_MEMORY):
            pending.append(waited + 1 if "_load_" in instruction.opcode else 0)
        elif match := re.search(r"vmcnt\((\d+)\)", instruction.text):
            while len(pending) > int(match[1]):
                waited = max(waited, pending.pop(0))
        yield instruction, sum(map(bool, pending)), waited


def waits_in_sequence(trace):
    return max(waited for _, _, waited in _with_pending_loads(trace))


def loads_in_flight(trace, prefix):
    """At each instruction whose opcode starts with `prefix`."""
    return [loads for instruction, loads, _ in _with_pending_loads(trace) if instruction.opcode.startswith(prefix)]


def _registers(operands):
    return {each.value + word for each in operands if each.kind == "vector" for word in range(each.words)}


def conversion_hazards(trace):
    """The instructions that come too soon, among the bfloat16 conversions and those that use their results."""
    state, converted, added = 0, {}, {}
    for instruction in trace:
        opcode, operands = instruction.opcode, instruction.operands
        is_mfma = opcode.startswith("v_mfma")
        distances = [(converted, operands, _STATES_BEFORE_MFMA_READ if is_mfma else _STATES_BEFORE_VALU_READ)]
        if opcode == _CONVERSION:
            distances.append((added, operands[:1], _STATES_AFTER_MFMA))
        for since, used, states in distances:
            if any(state - since[register] <= states for register in _registers(used) & since.keys()):
                yield instruction.text
        if opcode == _CONVERSION:
            converted[operands[0].value] = state
        elif is_mfma:
            added |= dict.fromkeys(_registers(operands[3:4]), state)
        state += operands[0].value + 1 if opcode == "s_nop" else 1
