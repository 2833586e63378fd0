"""Finds out what a call of a torch function does, by watching it run on scratch tensors."""

import enum
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._extension import C
from . import formulas, roles
from .execution import is_capturing
from .graph import Logger, Op, Slot, leaves, mapped
from .views import View

_ids = itertools.count()


class Kind(enum.IntEnum):
    """As in kernel/fuse/tape.h."""

    VIEW = 0
    NEW = 1
    WRITE = 2


@dataclass(frozen=True)
class Operand:
    index: int


def _filled_in(x: Any, operands: Sequence[Any], numbers: Sequence[Any] | Mapping[int, Any]) -> Any:
    """What an item of a template stands for."""
    if isinstance(x, Operand):
        return operands[x.index]
    return numbers[x.place] if isinstance(x, Slot) else x


@dataclass(frozen=True)
class Step:
    """Its memories are its own: one for each operand, and then those that it makes."""

    kind: Kind
    function: Any
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # With Operands and Slots.
    numbers: int
    device: torch.device
    operands: list[View]
    ops: list[Op]
    results: list[View]
    autocast: torch.dtype | None
    differentiable: list[bool]  # For each operand: whether a gradient reaches it.
    needed_backward: set[int]  # The operands whose values that takes.

    def replay(self, operands: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
        def real(x: Any) -> Any:
            return _filled_in(x, operands, numbers)

        args, kwargs = mapped(real, self.arguments)
        autocast = torch.autocast(
            self.device.type, self.autocast, enabled=self.autocast is not None
        )
        with torch.set_grad_enabled(any(self.differentiable)), autocast:
            return leaves(self.function(*args, **kwargs))


class _Unfusable(Exception):
    pass


def learn(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], has_numbers: bool
) -> "C.Step | None":
    """None if the call is to be left to torch. It raises what the call would."""
    tensors: list[Tensor] = []
    markers: dict[int, float] = {}
    places = itertools.count()

    def stand_in(x: Any, is_value: bool) -> Any:
        if is_value and isinstance(x, int | float) and not isinstance(x, bool):
            place = next(places)
            # As in kernel/fuse/signature.h. Any other number is part of the signature.
            if abs(x) <= 65504 if isinstance(x, float) else 0 <= x <= 127:
                markers[place] = 0.3 + place / 61 if isinstance(x, float) else 101 + place
                return Slot(place)
        return mapped(operand_for, x)

    def operand_for(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        tensors.append(x)
        return Operand(len(tensors) - 1)

    template = (
        tuple(stand_in(x, has_numbers) for x in args),
        {name: stand_in(x, has_numbers) for name, x in kwargs.items()},
    )
    device = tensors[0].device
    has_grad = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    tracked = [x.requires_grad and has_grad for x in tensors]
    if any(tracked) and (roles.writes(function) or kwargs.get("inplace")):
        return None

    def admit(operator: Any) -> None:
        if operator.overloadpacket.__name__.removesuffix("_") not in formulas.NAMES:
            raise _Unfusable
        if is_capturing(device):
            raise RuntimeError("a trial would become part of the graph")

    def real(x: Any) -> Any:
        return _filled_in(x, scratch, markers)

    saved: list[int] = []
    # In inference mode the logger would be shown `float` and its like, not what they consist of.
    with (
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.set_grad_enabled(has_grad),
    ):
        scratch = [
            torch.empty_strided(
                x.shape, x.stride(), dtype=x.dtype, device=device, requires_grad=is_tracked
            )
            for x, is_tracked in zip(tensors, tracked, strict=True)
        ]
        logger = Logger(scratch, admit)
        trial_args, trial_kwargs = mapped(real, template)
        note_saved = torch.autograd.graph.saved_tensors_hooks(
            lambda x: saved.append(logger.view_of(x).memory) if x.device == device else None,
            lambda x: x,
        )
        try:
            with note_saved, logger:
                result = function(*trial_args, **trial_kwargs)
        except _Unfusable:
            return None
        returned = [x for x in leaves(result) if x is not None]
        if not all(isinstance(x, Tensor) and x.device == device for x in returned):
            return None
        if [logger.view_of(x) for x in scratch] != logger.inputs:  # An `out` was resized.
            return None
        results = [logger.view_of(x) for x in returned]

    slots = {(type(value), value): Slot(place) for place, value in markers.items()}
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
    known = {*range(len(tensors)), *(op.results[0].memory for op in ops if not op.writes)}
    if any(x.memory not in known for op in ops for x in op.inputs):
        return None

    targets = {op.results[0].memory for op in ops if op.results[0].memory < len(tensors)}
    target = min(targets, default=0)
    if targets:
        kind = Kind.WRITE
        is_understood = len(targets) == 1 and (result is None or result is scratch[target])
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
            and all(x.memory < len(tensors) for x in results)
        )
    if not is_understood:
        return None

    flows = any(x.requires_grad for x in returned)
    used = {x.memory for op in ops for x in op.inputs} | {x.memory for x in results}
    # `tensor_split` reads a tensor of indices without an operator.
    if any(x.dtype == torch.int64 and i not in used for i, x in enumerate(tensors)):
        return None
    step = Step(
        kind, function, template, next(places), device, logger.inputs, ops, results,
        torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None,
        [flows and is_tracked and i in used for i, is_tracked in enumerate(tracked)],
        set(saved) if all(x < len(tensors) for x in saved) else set(range(len(tensors))),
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
