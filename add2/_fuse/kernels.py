"""Turns results that are wanted into kernels, by inlining whatever makes them."""

import functools
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .._extension import C
from .formulas import COSTLY, Choose, Compute, Formula, Join
from .graph import Op
from .source import Source, Value
from .views import NotAffine, Split, Unflatten, View, Walk

# Where an element goes, and where it comes from. Both have the same sizes.
Root = tuple[View, View]


@dataclass
class Program:
    """A functor, which serves any sizes, strides and numbers."""

    source: str
    compiled: "C.Program"
    agrees: dict[torch.device, bool] = field(default_factory=dict)  # With torch, where it has run.


@functools.cache
def program_of(source: str) -> Program:
    return Program(source, C.Program(source))


@dataclass
class Kernel:
    program: Program
    launch: "C.Launch"
    outputs: list[View]
    inputs: list[View]
    ops: list[Op]


@dataclass
class NeedsMemory(Exception):
    """This result cannot be inlined, and must be computed first."""

    memory: int


class TooLarge(Exception):
    """More operands or numbers than a launch has room for."""


class _Inliner:
    def __init__(
        self, makers: Mapping[int, tuple[Op, Formula | None]], ready: Container[int]
    ) -> None:
        self._makers, self._ready = makers, ready
        self._values: dict[View, Value] = {}
        self.source = Source()
        self.ops: dict[Op, None] = {}

    def value(self, view: View) -> Value:
        if view not in self._values:
            self._values[view] = (
                self.source.load(view) if view.memory in self._ready else self._inline(view)
            )
        return self._values[view]

    def _inline(self, view: View) -> Value:
        op, formula = self._makers[view.memory]
        is_repeated = view.nbytes < view.numel * view.dtype.itemsize
        if formula is None or (is_repeated and op.name in COSTLY):
            raise NeedsMemory(view.memory)
        try:
            walk = Walk(view, formula.result if isinstance(formula, Join) else op.results[0])
            operand = self._part(formula, walk) if isinstance(formula, Join) else formula
        except NotAffine:
            raise NeedsMemory(view.memory) from None
        value = self._evaluate(operand, walk, view.dtype)
        self.ops[op] = None
        return value

    @staticmethod
    def _part(join: Join, walk: Walk) -> Any:
        """The one that the walk stays in. The walk then counts from that part's start."""
        for length, part in join.parts:
            if walk.start[join.dim] < length:
                if walk.last(join.dim) >= length:
                    raise walk.split_before(join.dim, length)
                return part
            walk.start[join.dim] -= length
        raise AssertionError("the parts do not add up")

    def _evaluate(self, operand: Any, walk: Walk, dtype: torch.dtype) -> Value:
        source = self.source
        if isinstance(operand, View):
            value = self.value(walk.through(operand))
        elif isinstance(operand, Compute):
            names = {
                name: self._evaluate(x, walk, operand.common).wide
                if isinstance(x, View)
                else source.number(x, operand.common)
                for name, x in operand.operands.items()
            }
            result = torch.bool if operand.gives_bool else operand.common
            value = source.compute(operand.text.format(**names), operand.common, result)
        elif isinstance(operand, Choose):
            value = self._evaluate(operand.otherwise, walk, operand.common)
            for test, then in reversed(operand.tests):
                holds = self._evaluate(test, walk, torch.bool)
                value = source.choose(holds, self._evaluate(then, walk, operand.common), value)
        else:
            value = source.constant(operand, dtype)
        return source.cast(value, dtype)


def kernels_for(
    roots: list[Root],
    makers: Mapping[int, tuple[Op, Formula | None]],
    ready: Container[int],
    device: torch.device,
) -> list[Kernel]:
    """One for each shape. A `cat` is cut at its joints first, so equal parts share a kernel."""
    pending: dict[tuple[int, ...], list[Root]] = {}
    settled: dict[tuple[int, ...], list[Root]] = {}

    def enqueue(more: list[Root]) -> None:
        for to, of in more:
            pending.setdefault(to.sizes, []).append(
                (to.broadcast_to(to.sizes), of.broadcast_to(to.sizes))
            )

    def build(group: list[Root]) -> list[Kernel]:
        inliner = _Inliner(makers, ready)
        for to, of in group:
            inliner.source.store(to, inliner.value(of))
        text, outputs, inputs = inliner.source.finish()
        if not inputs:  # A functor has at least one.
            inliner.source.load(outputs[0])
            text, outputs, inputs = inliner.source.finish()
        if (
            len(outputs) + len(inputs) > C.max_operands
            or len(inliner.source.numbers) > C.max_numbers
        ):
            if len(group) == 1:
                raise TooLarge
            return build(group[: len(group) // 2]) + build(group[len(group) // 2 :])
        program = program_of(text)
        operands = [(x.memory, x.offset, x.dtype, x.strides) for x in (*outputs, *inputs)]
        launch = C.Launch(
            program.compiled,
            device,
            outputs[0].sizes,
            len(outputs),
            operands,
            inliner.source.numbers,
        )
        return [Kernel(program, launch, outputs, inputs, list(inliner.ops))]

    enqueue(roots)
    while pending:
        sizes, group = pending.popitem()
        try:
            inliner = _Inliner(makers, ready)
            for _, of in group:
                inliner.value(of)
            settled.setdefault(sizes, []).extend(group)
        except Unflatten as cut:
            enqueue(
                [
                    (to.unflattened(cut.dim, cut.inner), of.unflattened(cut.dim, cut.inner))
                    for to, of in group
                ]
            )
        except Split as cut:
            for start, stop in ((0, cut.at), (cut.at, sizes[cut.dim])):
                enqueue(
                    [
                        (to.sliced(cut.dim, start, stop), of.sliced(cut.dim, start, stop))
                        for to, of in group
                    ]
                )
    return [kernel for group in settled.values() for kernel in build(group)]
