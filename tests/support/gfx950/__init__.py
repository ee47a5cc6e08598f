"""An instruction-level emulator of AMD's gfx950, for the assembly text that Triton emits.

It raises on an unknown instruction or modifier, and on any access outside the arguments' own elements or the
workgroup's LDS. Registers and LDS start out as NaN. It models no timing, wait counts, hazards or races, and a matrix
instruction rounds once where the hardware may round more often. `traces` reads waits and hazards off what a wave ran.
"""

from support.gfx950.assembly import EmulationError, parse
from support.gfx950.dispatch import launch, trace

__all__ = ["EmulationError", "launch", "parse", "trace"]
