"""One of Dynamo's graphs in the mode "reduce-overhead": each call is replayed, or runs fused."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._logging._internal import getArtifactLogger
from torch.autograd import forward_ad
from torch.fx import GraphModule

from .._extension import C
from . import cache, recording
from .capture import ALIGNMENT, Capture, can_copy, span_bytes
from .effects import Effects, find_effects
from .flags import Contexts, kernel_flags
from .obstacles import devices_of, find_obstacle, is_number

_hints = getArtifactLogger("torch._dynamo.backends.add2", "perf_hints")


def _is_intercepted() -> bool:
    """Whether something needs to see each operator of the call, which a replay would hide."""
    return bool(
        forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.cuda.is_current_stream_capturing()
    )


class Replayed:
    """A call runs fused when it is first seen, is captured at the second time, and then replayed.

    Parameters, buffers and static caches are resident: they are used where they lie. Other
    tensors are copied in, unless `can_copy` says that they too must stay in place.
    """

    def __init__(self, graph: GraphModule, inputs: Sequence[Any], run: Callable[..., Any]) -> None:
        self._graph, self._run, self._cache = graph, run, cache.GraphCache()
        self._numbers = [i for i, x in enumerate(inputs) if is_number(x)]
        tensors = {i: x for i, x in enumerate(inputs) if not is_number(x)}
        placeholders = list(graph.graph.find_nodes(op="placeholder"))
        self._resident = [
            i
            for i, x in tensors.items()
            if isinstance(x, nn.Parameter)
            or placeholders[i].meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
            or getattr(x, "_dynamo_static_input_type", None)
        ]
        self._transient = sorted(tensors.keys() - self._resident)
        self._needs_gradients = any(x.requires_grad for x in tensors.values())
        self._effects: Effects | None = None
        self._is_possible = True
        if obstacle := find_obstacle(graph, inputs):
            self._give_up(obstacle)
        else:
            (self._device,) = devices_of(graph)

    def __call__(self, *args: Any) -> Any:
        if not self._is_possible or self._cache.skips_call() or _is_intercepted():
            return self._run(*args)
        if self._needs_gradients and torch.is_grad_enabled():
            self._give_up("it needs gradients")
            return self._run(*args)
        effects = self._effects or self._find_effects(args)
        if effects is None:
            return self._run(*args)
        copied = [i for i in self._transient if can_copy(args[i], i in effects.addressed)]
        in_place = self._resident + [i for i in self._transient if i not in copied]
        key = self._key(args, copied, in_place)
        with recording.lock:
            record = self._cache.records.get(key)
            if record is None:
                record = self._cache.add(key, (args[i].untyped_storage() for i in in_place))
            elif not record.capture and self._cache.is_due(record):
                self._capture(record, args, copied, effects)
            if (results := self._replay(record, args)) is not None:
                return results
        results = self._run_fused(args, effects)
        if self._key(args, copied, in_place) != key:
            self._give_up("it changes the gradient mode, autocast or an argument's layout")
        elif any(isinstance(x, Tensor) and x.requires_grad and x.grad_fn for x in results):
            self._give_up("it needs gradients")
        record.count_call(_new_bytes(results, args))
        return results

    def _key(self, args: Sequence[Any], copied: list[int], in_place: list[int]) -> Hashable:
        """What a CUDA graph depends on, beyond Dynamo's guards."""
        return (
            torch._C._cuda_getCurrentRawStream(self._device.index),
            kernel_flags(),
            tuple(copied),
            C.placement([args[i] for i in in_place], 0),
            C.placement([args[i] for i in copied], ALIGNMENT),
            # As text, since -0.0 equals 0.0 and NaN nothing.
            *[repr(x.item() if isinstance(x := args[i], Tensor) else x) for i in self._numbers],
        )

    def _find_effects(self, args: Sequence[Any]) -> Effects | None:
        try:
            effects = find_effects(self._graph, args, self._numbers)
        except Exception as error:
            self._give_up(f"it does not run on fake tensors: {error!r}")
            return None
        if not effects.written.isdisjoint(self._numbers):
            self._give_up("it may write a tensor on the CPU")
            return None
        self._effects = effects
        return effects

    def _capture(
        self, record: cache.Record, args: Sequence[Any], copied: list[int], effects: Effects
    ) -> None:
        capture = partial(Capture, self._run, args, copied, effects, self._device)
        stand_ins = sum(span_bytes(args[i]) for i in copied)
        try:
            self._cache.fill(record, capture, stand_ins, self._device)
        except Exception as error:
            self._give_up(f"the capture failed: {error}")

    def _replay(self, record: cache.Record, args: Sequence[Any]) -> tuple[Any, ...] | None:
        capture = record.capture
        if capture is None or not capture.can_take(args):
            return None
        try:
            memories = capture.allocate_results()
        except torch.OutOfMemoryError:
            record.overflows += 1
            cache.drop_graphs(self._device)
            return None
        record.count_replay()
        return capture.replay(args, memories)

    def _run_fused(self, args: Sequence[Any], effects: Effects) -> Any:
        """This also compiles and checks kernels, which cannot be done during a capture.

        If memory runs out, the graphs give theirs up, and a call that wrote nothing starts again.
        """
        generator = torch.cuda.default_generators[self._device.index]
        contexts, offset = Contexts(), generator.get_offset()
        try:
            return self._run(*args)
        except torch.OutOfMemoryError:
            # Rewinding the generator would make another thread draw the same numbers twice.
            can_rewind = generator.get_offset() == offset or recording.is_only_thread()
            if not cache.drop_graphs(self._device) or effects.written or not can_rewind:
                raise
        contexts.restore()
        if generator.get_offset() != offset and recording.is_only_thread():
            generator.set_offset(offset)
        return self._run(*args)

    def _give_up(self, reason: str) -> None:
        self._is_possible = False
        self._cache.records.clear()
        _hints.warning("add2 runs a graph fused, but does not replay it: %s", reason.split("\n")[0])


def _new_bytes(results: Sequence[Any], args: Sequence[Any]) -> int:
    """The size of the results that are not views of arguments."""
    made = {x.untyped_storage() for x in results if isinstance(x, Tensor)}
    given = (x.untyped_storage() for x in args if isinstance(x, Tensor))
    return sum(x.nbytes() for x in made.difference(given))
