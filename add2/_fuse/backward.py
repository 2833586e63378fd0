"""The gradients of a tape: torch's own formulas and order, written down once and fused."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._extension import C
from .execution import Execution, is_capturing, tensor_of
from .graph import Logger
from .steps import Kind, Step
from .views import View

# A formula may change a number on its way, so each set of numbers is written down anew.
_MAX_KNOWN = 32


@dataclass(frozen=True)
class Call:
    step: Step
    operands: list[int]  # Values are numbered as they appear.
    results: range
    first_number: int


class Gradients:
    def __init__(self, calls: list[Call], outside: dict[int, View], views: list[int]) -> None:
        self._calls, self._outside = calls, outside
        self._device = calls[0].step.device
        self._outputs = [
            x.results[0] for x in calls if x.step.kind is Kind.NEW and any(x.step.differentiable)
        ]
        self._outputs += views
        self._known: dict[Any, tuple[Execution, list[View | None]]] = {}

        # Each place at which an input is read, in the order in which its gradients would arrive.
        self._places: list[tuple[int, int]] = []
        reached, needed = set(self._outputs), set[int]()
        for number, call in reversed(list(enumerate(calls))):
            if needed.intersection(call.results):
                needed.update(call.operands)
            if reached.intersection(call.results):
                needed.update(call.operands[i] for i in call.step.needed_backward)
                for i, value in enumerate(call.operands):
                    if call.step.differentiable[i]:
                        reached.add(value)
                        self._places += [(number, i)] * (value in outside)
        self.uses = [calls[number].operands[i] for number, i in self._places]
        self.saved = sorted(needed & outside.keys())

    def __call__(
        self,
        saved: list[Tensor],
        grads: list[Tensor | None],
        needed: list[bool],
        numbers: list[Any],
        apart: bool,
    ) -> Sequence[Tensor | None]:
        given = [*saved, *(x for x in grads if x is not None)]
        if torch.is_grad_enabled() or not all(map(C.fuse_can_take, given)):
            return self._by_autograd(saved, grads, needed, numbers, apart)

        inputs = Logger(given).inputs
        key = *inputs, *(x is None for x in grads), *needed, repr(numbers), apart
        if key not in self._known:
            if is_capturing(self._device):
                return self._by_autograd(saved, grads, needed, numbers, apart)
            if len(self._known) == _MAX_KNOWN:
                self._known.clear()
            with Logger(given) as logger:
                gradients = self._by_autograd(saved, grads, needed, numbers, apart)
            if not logger.can_replay:
                return gradients
            views = [None if x is None else logger.view_of(x) for x in gradients]
            del gradients
            self._known[key] = (
                Execution(logger.ops, {x.memory for x in views if x}, set(), self._device),
                views,
            )

        execution, views = self._known[key]
        workspace = C.Workspace()
        for view, tensor in zip(inputs, given, strict=True):
            workspace.adopt(view.memory, tensor, view.offset)
        execution.run(workspace, [])
        return [None if view is None else tensor_of(workspace, view) for view in views]

    def _by_autograd(
        self,
        saved: list[Tensor],
        grads: list[Tensor | None],
        needed: list[bool],
        numbers: list[Any],
        apart: bool,
    ) -> list[Tensor | None]:
        """Runs the calls again in torch, and differentiates that."""
        builds_graph = torch.is_grad_enabled()
        values = dict(zip(self.saved, saved, strict=True))
        for value, like in self._outside.items():
            if value not in values:  # No gradient depends on what it held.
                values[value] = torch.empty_strided(
                    like.sizes, like.strides, dtype=like.dtype, device=self._device
                )

        def own_alias(x: Tensor) -> Tensor:
            return (
                torch.ops.aten.alias(x)
                if builds_graph and x.requires_grad
                else x.detach().requires_grad_()
            )

        with torch.enable_grad():
            aliases: dict[Any, Tensor] = {}
            keys = [
                place if apart else value
                for place, value in zip(self._places, self.uses, strict=True)
            ]
            for key, value in zip(keys, self.uses, strict=True):
                if key not in aliases:
                    aliases[key] = own_alias(values[value])
            by_place = {place: aliases[key] for place, key in zip(self._places, keys, strict=True)}
            for number, call in enumerate(self._calls):
                operands = [
                    by_place.get((number, i), values[value])
                    for i, value in enumerate(call.operands)
                ]
                values |= zip(
                    call.results,
                    call.step.replay(operands, numbers[call.first_number :]),
                    strict=True,
                )

        # An input's gradient goes to its first edge, unless each use has one of its own.
        asked = [i for i, key in enumerate(keys) if needed[i] and keys.index(key) == i]
        ends = [
            (values[value], grad)
            for value, grad in zip(self._outputs, grads, strict=True)
            if grad is not None
        ]
        gradients: list[Tensor | None] = [None] * len(keys)
        if asked and ends:
            outputs, seeds = zip(*ends, strict=True)
            # torch.autograd.grad would import SymPy to check the seeds, which takes a second.
            found = torch.autograd.graph._engine_run_backward(
                outputs, seeds, builds_graph, builds_graph, tuple(aliases[keys[i]] for i in asked),
                allow_unreachable=True, accumulate_grad=False,
            )  # fmt: skip
            for i, gradient in zip(asked, found, strict=True):
                gradients[i] = gradient
        return gradients
