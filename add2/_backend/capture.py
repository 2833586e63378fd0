"""One CUDA graph of a call, with the copies that make it behave as the call does."""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Kernels, and with them the order of sums, are chosen by an address's remainder.
ALIGNMENT = 256


class _Pool:
    """The memory of the graphs that replay on one stream. It goes with the last of them."""

    def __init__(self) -> None:
        self.handle = torch.cuda.graph_pool_handle()


_pools: weakref.WeakValueDictionary[torch.cuda.Stream, _Pool] = weakref.WeakValueDictionary()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _span(x: Tensor) -> int:
    steps = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return steps + 1 if x.numel() else 0


def _stand_in(x: Tensor) -> Tensor:
    """A normal tensor even in inference mode, so that a write to it shows in its version."""
    skew = x.data_ptr() % ALIGNMENT // x.itemsize
    with torch.inference_mode(False), torch.no_grad():
        return x.new_empty(skew + _span(x)).as_strided(x.shape, x.stride(), skew).detach()


def _distinct(x: Tensor) -> Tensor:
    """Without the repeats of an expanded tensor, which cannot be written."""
    if 0 not in x.stride():
        return x
    return x[tuple(slice(None if step else 1) for step in x.stride())]


@dataclass(frozen=True)
class _View:
    """A result, in the memory of an argument or in one of the graph's own."""

    argument: int | None
    memory: int
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    start: int  # In bytes, from the argument's first element or from the start of the memory.


class Capture:
    def __init__(
        self,
        run: Callable[..., Any],
        args: Sequence[Any],
        copied: Sequence[int],
        maybe_written: Collection[int],
        device: torch.device,
    ) -> None:
        """Capturing runs nothing. If it raises RuntimeError, the process is as it was."""
        self.watches: list[Any] = []
        own = [_stand_in(x) if i in copied else x for i, x in enumerate(args)]
        tensors = {i: x for i, x in enumerate(own) if isinstance(x, Tensor) and x.is_cuda}
        versions = {i: x._version for i, x in tensors.items() if not x.is_inference()}
        results = self._capture(lambda: run(*own), device)

        written = {i for i, before in versions.items() if own[i]._version != before}
        self._copied = list(copied)
        self._stand_ins = [_distinct(own[i]) for i in copied]
        self._copied_back = {i: own[i] for i in copied if i in written or i in maybe_written}
        self._written_in_place = sorted(written - set(copied))
        # The memory that a copied argument must not share. These tensors are used where they lie.
        unversioned = tensors.keys() - versions
        exposed = (tensors.keys() if self._copied_back else written | unversioned) - set(copied)
        self._exposed = {_address(args[i]) for i in exposed}
        self._memories: list[Tensor] = []
        self._results = [
            self._described(x, tensors) if isinstance(x, Tensor) else x for x in results
        ]

    def can_take(self, args: Sequence[Any]) -> bool:
        """Not if it writes, and a tensor that is copied shares its memory with another."""
        copied = {_address(args[i]) for i in self._copied}
        are_apart = len(copied) == len(self._copied) or not self._copied_back
        return are_apart and copied.isdisjoint(self._exposed)

    @torch.no_grad()
    def replay(self, args: Sequence[Any]) -> tuple[Any, ...]:
        for stand_in, i in zip(self._stand_ins, self._copied, strict=True):
            stand_in.copy_(_distinct(args[i]))
        self._graph.replay()
        for i, stand_in in self._copied_back.items():
            args[i].copy_(stand_in)
        torch.autograd.graph.increment_version([args[i] for i in self._written_in_place])
        memories = [x.clone() for x in self._memories]
        return tuple(
            self._rebuilt(x, args, memories) if isinstance(x, _View) else x for x in self._results
        )

    def _capture(self, call: Callable[[], Any], device: torch.device) -> Sequence[Any]:
        stream = torch.cuda.current_stream(device)
        self._pool = _pools.setdefault(stream, _Pool())
        self._graph, caches_casts = torch.cuda.CUDAGraph(), torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # Its copies of the weights would not last.
        with torch.cuda.stream(_capture_stream(stream.device)):
            try:
                self._graph.capture_begin(self._pool.handle, capture_error_mode="thread_local")
                try:
                    return call()
                finally:
                    self._graph.capture_end()
            except RuntimeError as error:
                del _pools[stream]
                self._clean_up(stream.device)
                raise error.__context__ or error from None
            finally:
                torch.set_autocast_cache_enabled(caches_casts)

    def _clean_up(self, device: torch.device) -> None:
        """After a failure, torch's allocator and generators believe that the capture goes on."""
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, self._pool.handle)
        whole = torch.cuda.CUDAGraph()
        whole.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=device)
        whole.capture_end()

    def _described(self, result: Tensor, arguments: dict[int, Tensor]) -> _View:
        layout = result.dtype, result.shape, result.stride()
        address = _address(result)
        for i, argument in arguments.items():
            if address and _address(argument) == address:
                return _View(i, -1, *layout, result.data_ptr() - argument.data_ptr())
        known = [_address(x) for x in self._memories]
        if address not in known:
            self._memories.append(
                result.new_empty(0, dtype=torch.uint8).set_(result.untyped_storage())
            )
        start = int(result.storage_offset()) * result.itemsize
        return _View(None, [*known, address].index(address), *layout, start)

    @staticmethod
    def _rebuilt(view: _View, args: Sequence[Any], memories: list[Tensor]) -> Tensor:
        base = memories[view.memory] if view.argument is None else args[view.argument]
        start = base.storage_offset() * base.itemsize + view.start
        if view.argument is not None and base.dtype == view.dtype:
            return base.as_strided(view.shape, view.strides, start // base.itemsize)
        result = base.new_empty(0, dtype=view.dtype)
        return result.set_(
            base.untyped_storage(), start // result.itemsize, view.shape, view.strides
        )
