"""The tensors at a CUDA graph's fixed addresses, and the copies into and out of them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]
from torch._prims_common import is_non_overlapping_and_dense_or_false

from . import recording

# Kernels, and with them the order of sums, are chosen by an address's remainder.
ALIGNMENT = 256
_MAX_GAP_BYTES = 1 << 20
_MAX_BATCHED_BYTES = 1 << 20  # A larger tensor is copied faster by a launch of its own.


def address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def is_plain(x: Tensor) -> bool:
    """Not sparse, batched or otherwise without memory of its own."""
    return (
        type(x) is Tensor
        and x.layout == torch.strided
        and not (x._is_zerotensor() or torch._C._functorch.is_legacy_batchedtensor(x))
    )


def checksum(x: Tensor) -> Tensor:
    """Of its storage. It shows a write through `.data`, which changes no version counter."""
    with recording.unrecorded():
        memory = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
        is_in_words = len(memory) > 0 and len(memory) % 4 == 0
        return (memory.view(torch.int32) if is_in_words else memory).sum(dtype=torch.int32)


def are_equal(a: Tensor, b: Tensor) -> bool:
    """For checksums. The program may have made it an error to wait for the GPU."""
    if not a.is_cuda or not (mode := torch.cuda.get_sync_debug_mode()):
        return torch.equal(a, b)
    torch.cuda.set_sync_debug_mode(0)
    try:
        return torch.equal(a, b)
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def layout(x: Tensor) -> tuple[Any, ...]:
    """All that a stand-in has to match. `data_ptr` also makes `fuse` finish its work on `x`."""
    return x.data_ptr() % ALIGNMENT, x.shape, x.stride()


def span_bytes(x: Tensor) -> int:
    """From the first element to the end of the last, which is what a stand-in takes."""
    steps = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return (steps + 1) * x.itemsize if x.numel() else 0


def _fills_its_storage(x: Tensor) -> bool:
    is_dense = x.is_contiguous() or is_non_overlapping_and_dense_or_false(x)
    return is_dense and x.nbytes == x.untyped_storage().nbytes()


def can_copy(x: Tensor, is_addressed: bool) -> bool:
    """Whether a stand-in would hold all that the graph can reach, and not much more."""
    if is_addressed:
        return x.data_ptr() % ALIGNMENT == 0 and _fills_its_storage(x)
    return x.is_contiguous() or span_bytes(x) <= 2 * x.nbytes + _MAX_GAP_BYTES


def _with_bits(x: Tensor, is_conj: bool, is_neg: bool) -> Tensor:
    if x.is_conj() != is_conj:
        x = x.conj()
    return x if x.is_neg() == is_neg else x._neg_view()


def unwritten(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, for use in a capture. The caller holds `recording.lock`.

    With deterministic algorithms, torch fills new tensors with NaN. A CUDA graph would repeat that
    at each replay, after its inputs have been copied to this memory.
    """
    settings: Any = torch.utils.deterministic
    fills = settings.fill_uninitialized_memory
    settings.fill_uninitialized_memory = fills and not torch.are_deterministic_algorithms_enabled()
    try:
        return torch.empty(count, dtype=dtype, device=device)
    finally:
        settings.fill_uninitialized_memory = fills


def stand_in(x: Tensor) -> Tensor:
    """New memory with the layout of `x`. Even in inference mode it has a version counter."""
    skew = x.data_ptr() % ALIGNMENT // x.itemsize
    with torch.inference_mode(False), torch.no_grad():
        memory = unwritten(skew + span_bytes(x) // x.itemsize, x.dtype, x.device)
        own = memory.as_strided(x.shape, x.stride(), skew)
        return _with_bits(own, x.is_conj(), x.is_neg()).detach()


def distinct(x: Tensor) -> Tensor:
    """Without the repeats of an expanded tensor, which cannot be written."""
    if 0 not in x.stride():
        return x
    return x[tuple(slice(None if step else 1) for step in x.stride())]


def borrowed(x: Tensor) -> Tensor:
    """An alias that does not keep the memory allocated, so that later captures can use it too.

    A graph's pool keeps the memory valid for as long as the graph exists.
    """
    size = x.untyped_storage().nbytes()
    storage = torch._C._construct_storage_from_data_pointer(address(x), x.device, size)
    with torch.inference_mode(False), torch.no_grad():
        alias = torch.empty(0, dtype=x.dtype, device=x.device)
        alias.set_(storage, x.storage_offset(), x.shape, x.stride())
        return _with_bits(alias, x.is_conj(), x.is_neg())


class Allocations:
    """`empty_like` for a list. A block has dozens of gradients, so each call counts."""

    def __init__(self, models: Sequence[Tensor], dtype: torch.dtype | None = None) -> None:
        likes = (torch.empty_like(x, dtype=dtype) for x in models)
        self._layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in likes]
        self._device = models[0].device if models else None

    def make(self) -> list[Tensor]:
        device = self._device
        if device and device.index is not None and device.index == torch._C._cuda_getDevice():
            return [*itertools.starmap(_empty_strided_cuda, self._layouts)]  # Inductor's shortcut.
        return [torch.empty_strided(*x[:2], dtype=x[2], device=device) for x in self._layouts]


def _start(x: Tensor) -> int:
    return int(x.storage_offset()) * x.itemsize


@dataclass(frozen=True)
class View:
    """Where a tensor lies in the storage of another, its base."""

    start: int  # In bytes, from the base's first element.
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    bits: tuple[bool, bool]  # The conjugate and the negative bit.

    @classmethod
    def of(cls, x: Tensor, base: Tensor) -> "View":
        bits = x.is_conj(), x.is_neg()
        return cls(_start(x) - _start(base), x.dtype, x.shape, x.stride(), bits)

    def on(self, base: Tensor, is_tracked: bool = False) -> Tensor:
        """With `is_tracked`, autograd knows the result as a view, where the dtypes allow that."""
        offset = (_start(base) + self.start) // self.dtype.itemsize
        if is_tracked and base.dtype == self.dtype:
            result = base.as_strided(self.shape, self.strides, offset)
        else:
            result = torch.empty(0, dtype=self.dtype, device=base.device)
            result.set_(base.untyped_storage(), offset, self.shape, self.strides)
        return _with_bits(result, *self.bits)


def owner_of(x: Tensor, candidates: Mapping[int, Tensor]) -> int | None:
    """The key of a candidate that shares its storage with `x`."""
    found = address(x)
    return next((i for i, other in candidates.items() if found and address(other) == found), None)


@dataclass(frozen=True)
class Result:
    is_in_argument: bool  # Otherwise it is in one of the memories that are copied out.
    base: int
    view: View | None  # None if it is the base itself.
    requires_grad: bool


class Results:
    """A graph's results. Each storage is copied out once, so results that share memory still do."""

    def __init__(self, results: Sequence[Any], arguments: Mapping[int, Tensor]) -> None:
        self._memories: list[Tensor] = []
        self.items = [
            self._described(x, arguments) if isinstance(x, Tensor) else x for x in results
        ]
        # Autograd takes a gradient over as `.grad` unless another reference or a view holds it.
        first: dict[int, int] = {}
        tensors = {i: x for i, x in enumerate(results) if isinstance(x, Tensor)}
        self._repeats = [
            (i, j) for i, x in tensors.items() if (j := first.setdefault(id(x), i)) != i
        ]
        self._views = [
            (i, first[id(base)], View.of(x, base))
            for i, x in tensors.items()
            if (base := x._base) is not None
            and id(base) in first
            and not base.requires_grad
            and not (x.requires_grad or base.is_conj() or base.is_neg())
        ]
        self._allocations = Allocations(self._memories)
        small = [i for i, x in enumerate(self._memories) if x.nbytes <= _MAX_BATCHED_BYTES]
        dtypes = {self._memories[i].dtype for i in small}
        self._batches = [[i for i in small if self._memories[i].dtype == x] for x in dtypes]
        self._batches += [[i] for i in range(len(self._memories)) if i not in small]

    def _described(self, x: Tensor, arguments: Mapping[int, Tensor]) -> Result:
        requires_grad = x.requires_grad and x.grad_fn is None
        for i, argument in arguments.items():
            if x is argument:
                return Result(True, i, None, requires_grad)
        if type(x) is not Tensor or x.layout != torch.strided:
            raise RuntimeError("a result is not a plain tensor")
        if (owner := owner_of(x, arguments)) is not None:
            return Result(True, owner, View.of(x, arguments[owner]), requires_grad)
        if (owner := owner_of(x, dict(enumerate(self._memories)))) is None:
            owner = len(self._memories)
            if _fills_its_storage(x) and not (x.is_conj() or x.is_neg() or requires_grad):
                self._memories.append(borrowed(x))
                return Result(False, owner, None, False)
            as_bytes = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
            self._memories.append(borrowed(as_bytes))
        return Result(False, owner, View.of(x, self._memories[owner]), requires_grad)

    def allocate(self) -> list[Tensor]:
        """A step of its own, so that memory runs out before a replay has changed anything."""
        return self._allocations.make()

    def copy_into(self, memories: list[Tensor], arguments: Any) -> list[Any]:
        """Returns the results. The copy runs at once, as any read of borrowed memory does."""
        for batch in self._batches:
            if len(batch) == 1:
                memories[batch[0]].copy_(self._memories[batch[0]])
            else:
                sources = [self._memories[i] for i in batch]
                torch._foreach_copy_([memories[i] for i in batch], sources)
        results: list[Any] = [
            _rebuilt(x, arguments if x.is_in_argument else memories) if type(x) is Result else x
            for x in self.items
        ]
        for i, base, view in self._views:
            results[i] = view.on(results[base], is_tracked=True)
        for i, original in self._repeats:
            results[i] = results[original]
        return results


def _rebuilt(result: Result, bases: Any) -> Tensor:
    if result.view is None:
        return bases[result.base]
    x = result.view.on(bases[result.base], is_tracked=result.is_in_argument)
    if x.requires_grad != result.requires_grad:
        x = x.detach().requires_grad_(result.requires_grad)
    return x
