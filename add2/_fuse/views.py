"""Views of numbered memories, and how to push a view through a pointwise operator."""

import math
from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class View:
    memory: int
    offset: int  # In bytes.
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def nbytes(self) -> int:
        """Of its distinct elements."""
        moving = (n for n, step in zip(self.sizes, self.strides, strict=True) if step)
        return math.prod(moving) * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + self._span() * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        reached = 1
        for step, n in sorted(zip(self.strides, self.sizes, strict=True)):
            if n > 1 and step != reached:
                return False
            reached *= n
        return True

    def broadcast_to(self, sizes: tuple[int, ...]) -> "View":
        """Also gives every dimension of size 1 a stride of 0, so that equal views compare equal."""
        steps = [step if n > 1 else 0 for n, step in zip(self.sizes, self.strides, strict=True)]
        return replace(self, sizes=sizes, strides=(*[0] * (len(sizes) - len(steps)), *steps))

    def is_same(self, other: "View") -> bool:
        return self.broadcast_to(self.sizes) == other.broadcast_to(other.sizes)

    def sliced(self, dim: int, start: int, stop: int) -> "View":
        offset = self.offset + start * self.strides[dim] * self.dtype.itemsize
        sizes = (*self.sizes[:dim], stop - start, *self.sizes[dim + 1 :])
        return replace(self, offset=offset).broadcast_to(sizes)

    def unflattened(self, dim: int, inner: int) -> "View":
        sizes, strides = list(self.sizes), list(self.strides)
        sizes[dim : dim + 1] = sizes[dim] // inner, inner
        strides[dim : dim + 1] = strides[dim] * inner, strides[dim]
        return replace(self, sizes=tuple(sizes), strides=tuple(strides))

    def may_overlap(self, other: "View") -> bool:
        if self.memory != other.memory or self.end <= other.offset or other.end <= self.offset:
            return False
        distance, misaligned = divmod(other.offset - self.offset, self.dtype.itemsize)
        if misaligned or self.dtype.itemsize != other.dtype.itemsize:
            return True
        # They may take turns, as the halves of each row do.
        return not any(
            self._span(period) <= distance % period <= period - other._span(period)
            for period in self.strides
            if period > 1
        )

    def _span(self, period: int = 0) -> int:
        """In elements, without the steps that are multiples of `period`."""
        dims = zip(self.sizes, self.strides, strict=True)
        return 1 + sum((n - 1) * step for n, step in dims if not period or step % period)


class NotAffine(Exception):
    """A view walks a result in a way that its inputs cannot follow."""


@dataclass
class Unflatten(Exception):
    """It could, were this dimension of the walk two."""

    dim: int
    inner: int


@dataclass
class Split(Exception):
    """It could, were the walk cut in two here."""

    dim: int
    at: int


class Walk:
    """Which elements of a dense `result` a view of it takes, as an index in each dimension."""

    def __init__(self, view: View, result: View) -> None:
        first, misaligned = divmod(view.offset - result.offset, view.dtype.itemsize)
        if view.dtype != result.dtype or misaligned:
            raise NotAffine
        self._view, self._sizes = view, result.sizes
        dims = list(zip(result.sizes, result.strides, strict=True))
        self.start = [first // step % n if n > 1 else 0 for n, step in dims]
        # For each of the view's dimensions that moves: the result's, and the steps along that.
        self._moves: dict[int, tuple[int, int]] = {}
        for i, stride in enumerate(view.strides):
            if stride and view.sizes[i] > 1:
                found = [d for d, (n, step) in enumerate(dims) if step <= stride < n * step]
                if not found or stride % result.strides[found[0]]:
                    raise NotAffine
                self._moves[i] = found[0], stride // result.strides[found[0]]
        for d, n in enumerate(result.sizes):
            if self.last(d) >= n:
                i, step = self._longest_stride(d)
                if n % step or view.sizes[i] % (n // step) or view.sizes[i] == n // step:
                    raise NotAffine
                raise Unflatten(i, n // step)

    def last(self, d: int) -> int:
        moves = ((i, step) for i, (along, step) in self._moves.items() if along == d)
        return self.start[d] + sum((self._view.sizes[i] - 1) * step for i, step in moves)

    def split_before(self, d: int, index: int) -> Exception:
        i, step = self._longest_stride(d)
        at = -(-(index - self.start[d]) // step)
        return Split(i, at) if at < self._view.sizes[i] else NotAffine()

    def through(self, operand: View) -> View:
        """The same walk over an operand of the result."""
        steps = operand.broadcast_to(self._sizes).strides
        strides = [0] * len(self._view.sizes)
        for i, (d, step) in self._moves.items():
            strides[i] = step * steps[d]
        skipped = sum(map(int.__mul__, self.start, steps)) * operand.dtype.itemsize
        return View(
            operand.memory,
            operand.offset + skipped,
            operand.dtype,
            self._view.sizes,
            tuple(strides),
        )

    def _longest_stride(self, d: int) -> tuple[int, int]:
        moves = ((i, step) for i, (along, step) in self._moves.items() if along == d)
        return max(moves, key=lambda move: move[1])
