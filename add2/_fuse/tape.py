"""Reads what kernel/fuse/tape.h has recorded, and works out how to run it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._extension import C
from .backward import Call, Gradients
from .execution import Execution
from .graph import Op, Slot
from .steps import Kind, Step
from .views import View

# Memories that never leave a step are numbered from here, past any of the recorder's.
_FIRST_PRIVATE_MEMORY = 1024


@dataclass
class Forward:
    execution: Execution
    gradients: Gradients
    schedule: "C.Schedule | None" = None

    def run(self, workspace: "C.Workspace", numbers: Sequence[Any]) -> None:
        if (
            self.execution.run(workspace, numbers)
            and self.execution.is_launches_alone
            and self.schedule
        ):
            self.schedule.shorten([kernel.launch for kernel in self.execution.kernels])
        if self.execution.is_trusted:
            self.schedule = None  # It holds us, in a cycle that Python cannot see.


def schedule(
    trace: list[int], steps: list["C.Step"], wanted: list[int], views: list[int], is_tangled: bool
) -> "C.Schedule":
    values: list[View] = []
    outside: dict[int, View] = {}
    calls: list[Call] = []
    ops: list[Op] = []
    words, placed = iter(trace), {}
    memories, private, first_number = 0, itertools.count(_FIRST_PRIVATE_MEMORY), 0
    for known in steps:
        step: Step = known.details
        while next(words) == -1:
            memory, offset = next(words), next(words)
            placed[len(values)] = memory, offset
            values.append(step.operands[0])  # Until the step says which of its operands this is.
            memories = max(memories, memory + 1)
        operands = [next(words) for _ in step.operands]
        for value, like in zip(operands, step.operands, strict=True):
            if value in placed:
                memory, offset = placed.pop(value)
                values[value] = outside[value] = replace(like, memory=memory, offset=offset)

        homes = {
            i: (values[value].memory, values[value].offset) for i, value in enumerate(operands)
        }
        if step.kind is Kind.NEW:
            homes[step.results[0].memory] = memories, 0
            memories += 1
        for op in step.ops:
            if op.results[0].memory not in homes:
                homes[op.results[0].memory] = next(private), 0

        def moved(
            x: Any, homes: dict[int, tuple[int, int]] = homes, first: int = first_number
        ) -> Any:
            if isinstance(x, View):
                return replace(x, memory=homes[x.memory][0], offset=homes[x.memory][1] + x.offset)
            return Slot(first + x.place) if isinstance(x, Slot) else x

        ops += [op.mapped(moved) for op in step.ops]
        results = [] if step.kind is Kind.WRITE else [moved(x) for x in step.results]
        calls.append(
            Call(step, operands, range(len(values), len(values) + len(results)), first_number)
        )
        values += results
        first_number += step.numbers

    execution = Execution(ops, set(wanted), set(wanted), calls[0].step.device, fuses=not is_tangled)
    forward = Forward(execution, Gradients(calls, outside, views))
    forward.schedule = made = C.Schedule(forward, forward.gradients.uses, forward.gradients.saved)
    return made
