"""Watches a call of a torch function run on scratch tensors."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import formulas, roles
from .execution import is_capturing
from .graph import Logger, Slot, leaves, mapped

Template = tuple[tuple[Any, ...], dict[str, Any]]  # Arguments, with Operands and Slots.


@dataclass(frozen=True)
class Operand:
    index: int


def filled_in(
    template: Template, operands: Sequence[Any], numbers: Sequence[Any] | Mapping[int, Any]
) -> Template:
    def real(x: Any) -> Any:
        if isinstance(x, Operand):
            return operands[x.index]
        return numbers[x.place] if isinstance(x, Slot) else x

    return mapped(real, template)


@dataclass(frozen=True)
class Trial:
    function: Any
    template: Template
    numbers: int
    markers: dict[int, float]  # The value that stood for each Slot.
    scratch: list[Tensor]
    logger: Logger
    result: Any
    saved: list[int]  # The memories that autograd kept.


class _Unfusable(Exception):
    pass


def try_out(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], has_numbers: bool
) -> Trial | None:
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
        trial_args, trial_kwargs = filled_in(template, scratch, markers)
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
    return Trial(function, template, next(places), markers, scratch, logger, result, saved)
