"""One CUDA graph of a call, with the copies that make it behave as the call does.

A graph's kernels use fixed addresses. An argument is either used where it lies, or copied into a
stand-in with the same strides and alignment. Results are copied out of the graph's memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false

from . import recording
from .cudart import PlainGraph
from .effects import Effects

# Kernels, and with them the order of sums, are chosen by an address's remainder.
ALIGNMENT = 256
_MAX_GAP_BYTES = 1 << 20


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def span_bytes(x: Tensor) -> int:
    """From the first element to the end of the last, which is what a stand-in takes."""
    steps = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return (steps + 1) * x.itemsize if x.numel() else 0


def can_copy(x: Tensor, is_addressed: bool) -> bool:
    """Whether a stand-in would hold all that the graph can reach, and not much more."""
    if is_addressed:
        is_whole = x.nbytes == x.untyped_storage().nbytes() and _address(x) % ALIGNMENT == 0
        return is_whole and (x.is_contiguous() or is_non_overlapping_and_dense_or_false(x))
    return x.is_contiguous() or span_bytes(x) <= 2 * x.nbytes + _MAX_GAP_BYTES


def _with_bits(x: Tensor, is_conj: bool, is_neg: bool) -> Tensor:
    if x.is_conj() != is_conj:
        x = x.conj()
    return x if x.is_neg() == is_neg else x._neg_view()


def _stand_in(x: Tensor) -> Tensor:
    """A normal tensor even in inference mode, so that it has a version counter."""
    skew = x.data_ptr() % ALIGNMENT // x.itemsize
    with torch.inference_mode(False), torch.no_grad():
        memory = torch.empty(skew + span_bytes(x) // x.itemsize, dtype=x.dtype, device=x.device)
        own = _with_bits(memory.as_strided(x.shape, x.stride(), skew), x.is_conj(), x.is_neg())
        # Even without gradients, `requires_grad` decides how matmul folds a batch.
        return own.detach().requires_grad_(x.requires_grad)


def _distinct(x: Tensor) -> Tensor:
    """Without the repeats of an expanded tensor, which cannot be written."""
    if 0 not in x.stride():
        return x
    return x[tuple(slice(None if step else 1) for step in x.stride())]


@dataclass(frozen=True)
class _Argument:
    """A result that is one of the arguments itself."""

    position: int


@dataclass(frozen=True)
class _View:
    """A result, in the memory of an argument or in one of the graph's own."""

    argument: int | None
    memory: int
    start: int  # In bytes, from the argument's first element or from the start of the memory.
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    bits: tuple[bool, bool]  # The conjugate and the negative bit.
    requires_grad: bool


class Capture:
    def __init__(
        self,
        run: Callable[..., Any],
        args: Sequence[Any],
        copied: Sequence[int],
        effects: Effects,
        device: torch.device,
    ) -> None:
        """Capturing runs nothing. If it raises, the process is as it was."""
        own = [_stand_in(x) if i in copied else x for i, x in enumerate(args)]
        tensors = {i: x for i, x in enumerate(own) if isinstance(x, Tensor) and x.device == device}
        versions = {i: x._version for i, x in tensors.items() if not x.is_inference()}
        self._graph, self.pool, results = recording.record(
            lambda: run(*own), device, effects.has_custom_operators
        )
        self.device, self.stand_in_bytes = device, sum(span_bytes(own[i]) for i in copied)

        # A replay advances the version counters that the call advances, and no others.
        self._versioned = [i for i, before in versions.items() if own[i]._version != before]
        written = effects.written.union(self._versioned)
        self._stand_ins = {i: _distinct(own[i].detach()) for i in copied}
        self._copied_back = [i for i in copied if i in written]
        # The memory that a copied argument must not share. These tensors are used where they lie.
        exposed = (tensors.keys() if self._copied_back else written) - set(copied)
        self._exposed = {_address(args[i]) for i in exposed}
        self._memories: list[Tensor] = []
        self._results = [
            self._described(x, tensors) if isinstance(x, Tensor) else x for x in results
        ]

    def can_take(self, args: Sequence[Any]) -> bool:
        """Not if it writes, and a tensor that is copied shares its memory with another."""
        copied = {_address(args[i]) for i in self._stand_ins}
        are_apart = len(copied) == len(self._stand_ins) or not self._copied_back
        return are_apart and copied.isdisjoint(self._exposed)

    def allocate_results(self) -> list[Tensor]:
        """A step of its own, so that memory runs out before a replay has changed anything."""
        return [torch.empty_like(x) for x in self._memories]

    @torch.no_grad()
    def replay(self, args: Sequence[Any], memories: list[Tensor]) -> tuple[Any, ...]:
        for i, stand_in in self._stand_ins.items():
            stand_in.copy_(_distinct(args[i]))
        if isinstance(self._graph, PlainGraph):
            for x in (*args, *self._stand_ins.values()):
                if isinstance(x, Tensor):
                    x.data_ptr()  # This makes `fuse` finish its deferred work on the tensor.
        self._graph.replay()
        for i in self._copied_back:
            with torch.inference_mode():  # The argument may be an inference tensor.
                _distinct(args[i].data).copy_(self._stand_ins[i])
        torch.autograd.graph.increment_version([args[i] for i in self._versioned])
        for memory, own in zip(memories, self._memories, strict=True):
            # Asking for the address keeps an enclosing fused call from deferring the copy.
            memory.copy_(own).data_ptr()
        return tuple(self._rebuilt(x, args, memories) for x in self._results)

    def _described(self, result: Tensor, arguments: dict[int, Tensor]) -> _Argument | _View:
        for i, argument in arguments.items():
            if result is argument:
                return _Argument(i)
        if type(result) is not Tensor:
            raise RuntimeError("a result is not a plain tensor")
        bits = result.is_conj(), result.is_neg()
        layout = result.dtype, result.shape, result.stride(), bits, result.requires_grad
        address = _address(result)
        for i, argument in arguments.items():
            if address and _address(argument) == address:
                return _View(i, -1, _start(result) - _start(argument), *layout)
        known = [_address(x) for x in self._memories]
        if address not in known:
            self._memories.append(_bytes_of(result))
        return _View(None, [*known, address].index(address), _start(result), *layout)

    @staticmethod
    def _rebuilt(view: Any, args: Sequence[Any], memories: list[Tensor]) -> Any:
        if not isinstance(view, _View):
            return args[view.position] if isinstance(view, _Argument) else view
        base = memories[view.memory] if view.argument is None else args[view.argument]
        offset = (_start(base) + view.start) // view.dtype.itemsize
        if view.argument is not None and base.dtype == view.dtype:
            result = base.as_strided(view.shape, view.strides, offset)
        else:
            result = torch.empty(0, dtype=view.dtype, device=base.device)
            result.set_(base.untyped_storage(), offset, view.shape, view.strides)
        result = _with_bits(result, *view.bits)
        if result.requires_grad != view.requires_grad:
            result = result.detach().requires_grad_(view.requires_grad)
        return result


def _start(x: Tensor) -> int:
    return int(x.storage_offset()) * x.itemsize


def _bytes_of(x: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
