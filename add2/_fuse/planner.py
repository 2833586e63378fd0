"""From a list of operators to what is run: fused kernels, and operators that are left to torch."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from .formulas import Formula, formula_of
from .graph import Op, mapped
from .kernels import Kernel, NeedsMemory, Root, TooLarge, kernels_for
from .views import View

Action = Kernel | Op


class _Tangled(Exception):
    """Writes and reads meet in a way that one pass cannot keep in order."""


def plan(ops: list[Op], wanted: set[int], device: torch.device) -> list[Action]:
    """What makes the `wanted` memories, and every write to one that was there before."""
    names = itertools.count(
        1 + max((x.memory for op in ops for x in (*op.inputs, *op.results)), default=0)
    )
    return _plan(needed_ops(ops, wanted), wanted, device, names)


def needed_ops(ops: list[Op], wanted: set[int]) -> list[Op]:
    made = {x.memory for op in ops if not op.writes for x in op.results}
    read, kept = set(wanted), []
    for op in reversed(ops):
        if any(x.memory in read or x.memory not in made for x in op.results):
            read.update(x.memory for x in op.inputs)
            kept.append(op)
    return kept[::-1]


def _plan(
    ops: list[Op], wanted: set[int], device: torch.device, names: Iterator[int]
) -> list[Action]:
    try:
        return _Pass(ops, wanted, device, names).actions
    except (_Tangled, TooLarge):
        if len(ops) == 1:
            return list(ops)
        first, rest = ops[: len(ops) // 2], ops[len(ops) // 2 :]
        later = {x.memory for op in rest for x in (*op.inputs, *op.results)}
        return _plan(first, wanted | later, device, names) + _plan(rest, wanted, device, names)


class _Pass:
    """Fuses all of `ops` at once, or raises."""

    def __init__(
        self, ops: list[Op], wanted: set[int], device: torch.device, names: Iterator[int]
    ) -> None:
        self._device, self._names = device, names
        self._makers: dict[int, tuple[Op, Formula | None]] = {}
        self._written: list[Root] = []
        for op in ops:
            self._add(op)
        self._ready = {
            x.memory for op, _ in self._makers.values() for x in op.inputs
        } - self._makers.keys()
        self.actions: list[Action] = []

        # A result that has been overwritten since goes to its memory with its last value alone.
        stores = [
            x for x in self._written if x[0].memory in wanted or x[0].memory not in self._makers
        ]
        needed = (wanted & self._makers.keys()) - {to.memory for to, _ in stores}
        self._run_in_stages(needed, stores)
        self._check_order([to for to, _ in stores])

    def _add(self, op: Op) -> None:
        """A write becomes a new result, which later operators read in its place."""
        arguments = {
            name: x if name == "out" else mapped(self._latest, x)
            for name, x in op.arguments.items()
        }
        op = replace(op, arguments=arguments)
        if op.writes:
            target = op.results[0]
            maker = self._makers.get(target.memory)
            if maker and not (target.is_dense and target.nbytes == maker[0].results[0].nbytes):
                raise _Tangled
            self._written = [x for x in self._written if not x[0].is_same(target)]
            if any(to.may_overlap(target) for to, _ in self._written):
                raise _Tangled
            strides = (
                target.strides
                if target.is_dense
                else torch.empty(target.sizes, device="meta").stride()
            )
            op = replace(
                op, results=(View(next(self._names), 0, target.dtype, target.sizes, strides),)
            )
            self._written.append((target, op.results[0]))
        formula = formula_of(op) if op.device == self._device else None
        if op.writes and formula is None:
            raise _Tangled
        self._makers |= {x.memory: (op, formula) for x in op.results}

    def _latest(self, view: object) -> object:
        for to, value in self._written:
            if isinstance(view, View) and to.may_overlap(view):
                if view.is_same(to):
                    return value
                if not (to.is_dense and to.offset <= view.offset and view.end <= to.end):
                    raise _Tangled
                return replace(view, memory=value.memory, offset=view.offset - to.offset)
        return view

    def _run_in_stages(self, needed: set[int], stores: list[Root]) -> None:
        """All that can be computed before torch must run something shares kernels."""
        stage = dict.fromkeys(self._ready, 0)
        for memory, (op, formula) in self._makers.items():
            stage[memory] = max((stage[x.memory] for x in op.inputs), default=0) + (formula is None)
        reached = needed | {of.memory for _, of in stores}
        for memory, (op, formula) in reversed(self._makers.items()):
            if memory in reached:
                reached.update(x.memory for x in op.inputs)
                if formula is None:
                    needed = needed | {memory, *(x.memory for x in op.inputs)}

        last = max(stage.values(), default=0)
        for current in range(last + 1):
            due = sorted(x for x in needed if stage[x] == current)
            for memory in due:
                if memory not in self._ready and self._makers[memory][1] is None:
                    self._compute([memory])
            self._compute(due, stores if current == last else [])

    def _compute(self, memories: list[int], stores: list[Root] | None = None) -> None:
        while True:
            makers = [self._makers[x] for x in memories if x not in self._ready]
            if makers and makers[0][1] is None:
                op = makers[0][0]
                for operand in op.inputs:
                    self._compute([operand.memory])
                self.actions.append(op)
                return self._ready.update(x.memory for x in op.results)
            roots = [(op.results[0], op.results[0]) for op, _ in makers] + (stores or [])
            try:
                self.actions += kernels_for(roots, self._makers, self._ready, self._device)
                return self._ready.update(memories)
            except NeedsMemory as needs:
                self._compute([needs.memory])

    def _check_order(self, targets: list[View]) -> None:
        """What is loaded from a memory that is written must be what it held before."""
        memories = {x.memory for x in targets}
        if any(memory in self._ready and memory in self._makers for memory in memories):
            raise _Tangled
        done: list[View] = []
        for action in self.actions:
            stored = (
                [x for x in action.outputs if x.memory in memories]
                if isinstance(action, Kernel)
                else []
            )
            for view in action.inputs:
                if any(x.may_overlap(view) for x in done) or any(
                    x.may_overlap(view) and x != view for x in stored
                ):
                    raise _Tangled
            done += stored
