"""`f.foreach`: a function along lists of tensors."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._extension import C
from .graph import leaves, mapped


class CannotRehearse(BaseException):
    """Ends a rehearsal at the first call that would have to run. No `except Exception` stops it."""


class Rows:
    """The arguments of each call. Lists and tuples give an item to each; the rest are shared."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._all: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        self.lists = {key: x for key, x in self._all.items() if isinstance(x, list | tuple)}
        lengths = [len(x) for x in self.lists.values()]
        if not lengths:
            raise TypeError("add2.fuse: foreach needs at least one list")
        if len(set(lengths)) > 1:
            raise ValueError(f"add2.fuse: the lists must have one length, not {lengths}")
        self.length = lengths[0]

    def __getitem__(self, row: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        own = self._all | {key: items[row] for key, items in self.lists.items()}
        args = tuple(x for key, x in own.items() if isinstance(key, int))
        return args, {key: x for key, x in own.items() if isinstance(key, str)}


class _Batch:
    """Rows that one dense kernel serves, whatever their lengths."""

    def __init__(self, rows: Rows, indices: list[int], rehearsal: tuple[Any, ...]) -> None:
        self.indices, self._rows = indices, rows
        result, schedule, self._numbers, _, memories = rehearsal
        self._execution = schedule.details.execution
        lists = list(rows.lists.values())
        self._columns = dict(
            zip(memories, ([items[i] for i in indices] for items in lists), strict=False)
        )
        self._model = lists[0]
        self._template, self._returned = result, memories[len(lists) :]

        first = lists[0][indices[0]]
        kernels, used = self._execution.kernels, [x for x in memories[: len(lists)] if x >= 0]
        self.is_possible = (
            len(self._execution.actions) == len(kernels) == 1
            and len(set(used)) == len(used)
            and -1 not in self._returned
            and all(isinstance(x, Tensor) or x is None for x in leaves(result))
            and all(
                x.memory in memories
                and x.sizes == first.shape
                and x.is_dense
                and x.strides == kernels[0].outputs[0].strides
                for x in (*kernels[0].outputs, *kernels[0].inputs)
            )
        )

    def tensors(self, written: bool) -> list[Tensor]:
        outputs = {x.memory for x in self._execution.kernels[0].outputs}
        return [
            x
            for memory, column in self._columns.items()
            if (memory in outputs) == written
            for x in column
        ]

    def run(self, call: Callable[[int], Any], results: list[Any]) -> None:
        done = 0
        while done < len(self.indices) and not self._execution.is_trusted:
            results[self.indices[done]] = call(self.indices[done])  # It checks the kernel.
            done += 1
        rest = self.indices[done:]
        if not rest:
            return
        columns = {memory: column[done:] for memory, column in self._columns.items()}
        for memory, tensor in zip(
            self._returned, (x for x in leaves(self._template) if x is not None), strict=True
        ):
            if memory not in columns:
                columns[memory] = [
                    torch.empty_like(self._model[i], dtype=tensor.dtype) for i in rest
                ]
        (kernel,) = self._execution.kernels
        kernel.launch.run_batch(
            [columns[x.memory] for x in (*kernel.outputs, *kernel.inputs)], self._numbers
        )
        for position, row in enumerate(rest if self._template is not None else ()):
            own = (columns[memory][position] for memory in self._returned)
            results[row] = mapped(lambda x, own=own: x if x is None else next(own), self._template)  # type: ignore[misc]


def foreach(function: Callable[..., Any], rows: Rows) -> list[Any]:
    lists = list(rows.lists.values())

    def watched(row: int, result: Any) -> list[Tensor]:
        return [
            x for x in (*(items[row] for items in lists), *leaves(result)) if isinstance(x, Tensor)
        ]

    def rehearse(row: int) -> tuple[Any, ...] | None:
        try:
            with suppress(CannotRehearse):
                return C.fuse_rehearse(function, *rows[row], partial(watched, row))
        except RuntimeError as error:
            error.args = (f"{error} (at index {row})",)
            raise
        return None

    batches = []
    pending = C.fuse_group_rows(lists, rows.length)
    while pending:
        indices = pending.pop()
        rehearsal = rehearse(indices[0])
        if rehearsal is None or len(indices) == 1:
            continue
        if rehearsal[3]:  # What it does may depend on the shape.
            by_shape: dict[Any, list[int]] = {}
            for i in indices:
                by_shape.setdefault((lists[0][i].shape, lists[0][i].stride()), []).append(i)
            if len(by_shape) > 1:
                pending += by_shape.values()
                continue
        if (batch := _Batch(rows, indices, rehearsal)).is_possible:
            batches.append(batch)

    def call(row: int) -> Any:
        return C.fuse_record(function, *rows[row], None)

    # Batches run in no particular order, so they must be apart from each other and from the rest.
    alone = sorted(set(range(rows.length)).difference(*(batch.indices for batch in batches)))
    written = [x for batch in batches for x in batch.tensors(written=True)]
    written += [items[row] for row in alone for items in lists if isinstance(items[row], Tensor)]
    if batches and not C.fuse_are_apart(
        written, [x for batch in batches for x in batch.tensors(written=False)]
    ):
        batches, alone = [], list(range(rows.length))

    results: list[Any] = [None] * rows.length
    for batch in batches:
        batch.run(call, results)
    for row in alone:
        results[row] = call(row)
    return results
