"""Every task's record, by its name on the command line."""

from __future__ import annotations

from typing import Any

from fp4kit.tasks import dual_gemm, gemm, gemv, group_gemm, mm
from fp4kit.tasks.record import Task

TASKS: dict[str, Task[Any]] = {
    task.name: task for task in (mm.TASK, gemv.TASK, gemm.TASK, dual_gemm.TASK, group_gemm.TASK)
}
