"""Running a grid: one workgroup after another, and within each its waves in turn from barrier to barrier."""

import numpy as np
import torch

from support.gfx950 import matrix, scalar, transfers, vector
from support.gfx950.assembly import EmulationError, Operand
from support.gfx950.memory import BlankMemory, GlobalMemory, LocalMemory
from support.gfx950.wave import LANE, LANES, Wave

_HANDLERS = scalar.HANDLERS | vector.HANDLERS | matrix.HANDLERS | transfers.HANDLERS
_SEGMENT_ALIGNMENT = 64


def _run_to_barrier(binary, wave, position):
    """Where to go on from, or None once the wave has ended."""
    while True:
        instruction = binary.instructions[position]
        opcode, position = instruction.opcode, position + 1
        wave.executed.append(instruction)
        if handler := _HANDLERS.get(opcode):
            try:
                handler(wave, instruction)
            except EmulationError as error:
                raise EmulationError(f"{error}, in {instruction.text!r}") from None
        elif opcode in scalar.BRANCHES:
            if scalar.BRANCHES[opcode](wave):
                position = binary.labels[instruction.operands[0].value]
        elif opcode in ("s_barrier", "s_endpgm"):
            return position if opcode == "s_barrier" else None
        else:
            raise EmulationError(f"unknown instruction {instruction.text!r}")


def _argument_segment(binary, arguments):
    """Triton appends pointers to scratch memory of its own, which stay null."""
    segment = bytearray(-(-binary.settings["kernarg_size"] // _SEGMENT_ALIGNMENT) * _SEGMENT_ALIGNMENT)
    for argument, (offset, size) in zip(arguments, binary.arguments[: len(arguments)], strict=True):
        value = argument.data_ptr() if isinstance(argument, torch.Tensor) else argument
        segment[offset : offset + size] = value.to_bytes(size, "little")
    return torch.frombuffer(segment, dtype=torch.uint8)


def _run_workgroup(binary, segment, memory, workgroup, waves, lds_bytes):
    """Returns the instructions that each wave executed."""
    # Two other pointers may come before that of the arguments. They stay invalid.
    pointers_before = binary.settings["user_sgpr_dispatch_ptr"] + binary.settings["user_sgpr_queue_ptr"]
    lds = LocalMemory(binary.settings["group_segment_fixed_size"] + lds_bytes)
    started = [Wave(memory, lds) for _ in range(waves)]
    for index, wave in enumerate(started):
        # The code begins by loading any arguments that newer firmware would have preloaded.
        wave.set_scalar(Operand("scalar", 2 * pointers_before, 2), segment.data_ptr())
        first_id = binary.settings["user_sgpr_count"]
        wave.scalars[first_id : first_id + 3] = workgroup, 0, 0
        wave.vectors[0] = index * LANES + LANE
    running = [(wave, 0) for wave in started]
    with np.errstate(all="ignore"):
        while running:
            running = [(wave, _run_to_barrier(binary, wave, position)) for wave, position in running]
            running = [(wave, position) for wave, position in running if position is not None]
    return [wave.executed for wave in started]


def launch(binary, arguments, workgroups, waves, lds_bytes):
    """Runs a one-dimensional grid. `arguments` are integers, and CPU tensors, which it updates in place."""
    segment = _argument_segment(binary, arguments)
    memory = GlobalMemory([segment, *(each for each in arguments if isinstance(each, torch.Tensor))])
    for workgroup in range(workgroups):
        _run_workgroup(binary, segment, memory, workgroup, waves, lds_bytes)
    memory.copy_back()


def trace(binary, arguments, workgroup, waves, lds_bytes):
    """The instructions that each wave of one workgroup executes, if its pointers all lead to zeros."""
    segment = _argument_segment(binary, arguments)
    return _run_workgroup(binary, segment, BlankMemory([segment]), workgroup, waves, lds_bytes)
