"""What one call of a torch function does, as its trial showed."""

import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._extension import C
from . import formulas
from .graph import Op, Slot, leaves
from .trial import Template, Trial, filled_in
from .views import View

_ids = itertools.count()


class Kind(enum.IntEnum):
    """As in kernel/fuse/tape.h."""

    VIEW = 0
    NEW = 1
    WRITE = 2


@dataclass(frozen=True)
class Step:
    """Its memories are its own: one for each operand, and then those that it makes."""

    kind: Kind
    function: Any
    arguments: Template
    numbers: int
    device: torch.device
    operands: list[View]
    ops: list[Op]
    results: list[View]
    autocast: torch.dtype | None
    differentiable: list[bool]  # For each operand: whether a gradient reaches it.
    needed_backward: set[int]  # The operands whose values that takes.

    def replay(self, operands: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
        args, kwargs = filled_in(self.arguments, operands, numbers)
        autocast = torch.autocast(
            self.device.type, self.autocast, enabled=self.autocast is not None
        )
        with torch.set_grad_enabled(any(self.differentiable)), autocast:
            return leaves(self.function(*args, **kwargs))


def learn(trial: Trial) -> "C.Step | None":
    """None if the call is to be left to torch."""
    operands, logger, result = trial.scratch, trial.logger, trial.result
    device = operands[0].device
    returned = [x for x in leaves(result) if x is not None]
    results = [logger.view_of(x) for x in returned]

    slots = {(type(value), value): Slot(place) for place, value in trial.markers.items()}
    ops = [
        replace(
            op,
            arguments={
                name: slots.get((type(x), x), x) if isinstance(x, int | float) else x
                for name, x in op.arguments.items()
            },
        )
        for op in logger.ops
    ]
    found = {x for op in ops for x in op.arguments.values() if isinstance(x, Slot)}
    if len(found) < len(slots) or not all(
        op.device == device and formulas.formula_of(op) for op in logger.ops
    ):
        return None
    # `x[0] = 1` makes a tensor of its number without an operator.
    known = {*range(len(operands)), *(op.results[0].memory for op in ops if not op.writes)}
    if any(x.memory not in known for op in ops for x in op.inputs):
        return None

    targets = {op.results[0].memory for op in ops if op.results[0].memory < len(operands)}
    target = min(targets, default=0)
    if targets:
        kind = Kind.WRITE
        is_understood = len(targets) == 1 and (result is None or result is operands[target])
    elif ops:
        kind = Kind.NEW
        made = {op.results[0].memory: op.results[0].nbytes for op in ops}
        is_understood = (
            isinstance(result, Tensor)
            and not (result.requires_grad and result.is_leaf)  # As zeros_like can make it.
            and results[0].is_dense
            and made.get(results[0].memory) == results[0].nbytes
        )
    else:
        kind = Kind.VIEW
        is_understood = (
            bool(results)
            and not isinstance(result, list)
            and all(x.memory < len(operands) for x in results)
        )
    if not is_understood:
        return None

    flows = any(x.requires_grad for x in returned)
    used = {x.memory for op in ops for x in op.inputs} | {x.memory for x in results}
    # `tensor_split` reads a tensor of indices without an operator.
    if any(x.dtype == torch.int64 and i not in used for i, x in enumerate(operands)):
        return None
    saved, every = set(trial.saved), set(range(len(operands)))
    step = Step(
        kind, trial.function, trial.template, trial.numbers, device, logger.inputs, ops, results,
        torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None,
        [flows and x.requires_grad and i in used for i, x in enumerate(operands)],
        saved if saved <= every else every,
    )  # fmt: skip
    new = results[0] if kind is Kind.NEW else logger.inputs[0]
    return C.Step(
        kind,
        next(_ids),
        step,
        new.dtype,
        new.sizes,
        new.strides,
        flows and kind is Kind.NEW,
        target,
        result is not None,
    )
