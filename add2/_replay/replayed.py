"""Calls of one of Dynamo's graphs: each is replayed, or runs fused."""

import logging
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._logging._internal import getArtifactLogger

from .._extension import C
from . import cache, casts, engine, recording, training
from .buffers import are_equal, can_copy, checksum, layout, span_bytes
from .capture import Capture, can_rehearse
from .counters import WARMING_UP, Counts, NotReplayable, Reason
from .flags import Contexts, kernel_flags
from .node import IS_PARTLY_USED, NEEDS_CREATE_GRAPH
from .recording import Purpose
from .traced import TracedGraph
from .training import TrainingCapture

_hints = getArtifactLogger("torch._dynamo.backends.add2", "perf_hints")

_INTERCEPTED = Reason("a dispatch mode, a transform, anomaly mode or a capture is watching it")
_HAS_HOOKS = Reason("it runs under saved-tensor hooks, as in a non-reentrant checkpoint")
_HAS_GRADIENT_HOOKS = Reason("one of its weights has a hook on its gradient")
_NO_BACKWARD = Reason("it runs with gradients on, but no backward pass has been seen")
_IS_WRITTEN = Reason("an input or a result is changed through `.data` before the backward pass")
_SEVERAL_PASSES = Reason("it has several backward passes, each for some of the weights")
_MOVES = Reason("a weight or a buffer has a new address at each call")
_CAST_EARLIER = Reason("an earlier call in this autocast block has cast a weight or an input of it")
_LEAF_INPUT = Reason("autocast may keep the cast of an input that needs a gradient")
_IN_USE = Reason("the memory of its graphs is in use")
NO_ROOM = Reason("its graphs would exceed the limit on memory")
_MAX_DOUBTS = 3


def find_interception(create_graph: engine.CreateGraphWatch) -> Reason | None:
    """Why no call can be replayed just now."""
    if recording.is_intercepted():
        return _INTERCEPTED
    if not torch.is_grad_enabled():
        return None
    if torch._C._autograd._top_saved_tensors_default_hooks(True):
        return _HAS_HOOKS
    return NEEDS_CREATE_GRAPH if create_graph.is_recent() else None


def _has_hooks(args: Sequence[Any], positions: Sequence[int]) -> bool:
    """One node for the whole call would run the leaves' hooks in another order than eager."""
    for i in positions:
        if ((x := args[i])._backward_hooks or x._post_accumulate_grad_hooks) and x.is_leaf:
            return True
    return False


def hint(counts: Counts, reason: Reason, level: int = logging.INFO) -> None:
    where = reason.line or counts.line
    _hints.log(level, "add2 does not replay %s (%s): %s", counts.name, where, reason.text)


class Replayed:
    """A call runs fused when it is first seen, is captured at the second time, and then replayed.

    A call that needs gradients is not captured before its backward pass has been seen too.
    """

    def __init__(
        self,
        traced: TracedGraph,
        counts: Counts,
        log_level: int = logging.INFO,
        create_graph: engine.CreateGraphWatch | None = None,
    ) -> None:
        self._log_level, self._create_graph = log_level, create_graph or engine.CreateGraphWatch()
        self._calls = 0
        self.traced, self._counts, self._cache = traced, counts, cache.GraphCache()
        self.refusal: Reason | None = None  # Why no more calls are replayed.
        self.lacks_room = False  # Whether the last call went without a graph for lack of memory.

    def __call__(self, *args: Any) -> Any:
        traced = self.traced
        block = casts.Block.current(args[traced.castable[0]].device) if traced.castable else None
        self._calls += 1
        is_early = self._calls <= casts.CALLS_WATCHED
        if block and block.has_old_casts([args[i] for i in traced.weights], is_early):
            self._give_up(casts.HAS_OLD_CASTS)
        if reason := self._find_reason(args):
            self._counts.not_replayed[reason] += 1
            return self._run_unobserved(args, block)

        addressed = traced.effects.addressed
        copied = [i for i in traced.transient if can_copy(args[i], i in addressed)]
        in_place = traced.resident + [i for i in traced.transient if i not in copied]
        key = self._key(args, copied, in_place), block is None
        with recording.lock:
            record = self._cache.records.get(key)
            if record is None:
                record = self._cache.add(key, (args[i].untyped_storage() for i in in_place))
            outcome = self._replay(record, args, copied, block)
        self.lacks_room = outcome is NO_ROOM
        if not isinstance(outcome, Reason):
            self._counts.replayed += 1
            return outcome
        self._counts.not_replayed[outcome] += 1
        results = self._run_observed(record, args, block)
        if self._key(args, copied, in_place) != key[0]:
            self._give_up(Reason("it changes the gradient mode, autocast or an argument's layout"))
        return results

    def _find_reason(self, args: Sequence[Any]) -> Reason | None:
        """Why this call is not even looked up."""
        if reason := self.refusal or find_interception(self._create_graph):
            return reason
        if torch.is_grad_enabled() and _has_hooks(args, self.traced.differentiable):
            return _HAS_GRADIENT_HOOKS
        if self._cache.skips_call():
            return _MOVES
        if not self.traced.obstacle and not self.traced.is_analyzed:
            self.traced.analyze(args)
        return self.traced.obstacle and self._give_up(self.traced.obstacle)

    def _key(self, args: Sequence[Any], copied: list[int], in_place: list[int]) -> Hashable:
        """What a CUDA graph depends on, beyond Dynamo's guards."""
        traced = self.traced
        return (
            recording.current_stream(traced.device),
            kernel_flags(),
            tuple(copied),
            *[(layout(args[i]), casts.may_be_cached(args[i])) for i in traced.transient],
            C.placement([args[i] for i in in_place], 0),
            # As text, since -0.0 equals 0.0 and NaN nothing.
            *[repr(x.item() if isinstance(x := args[i], Tensor) else x) for i in traced.numbers],
        )

    def _cached(self, args: Sequence[Any]) -> list[Tensor]:
        """The arguments whose casts autocast would keep."""
        return [args[i] for i in self.traced.castable if casts.is_cacheable(args[i])]

    def _cached_inputs(self, args: Sequence[Any]) -> list[Tensor]:
        return [args[i] for i in self.traced.transient if casts.may_be_cached(args[i])]

    def _replay(
        self,
        record: cache.Record,
        args: Sequence[Any],
        copied: list[int],
        block: casts.Block | None,
    ) -> Any:
        """The results, or the reason why there are none."""
        # Without a backward graph, a capture does not know which inputs autocast has cast.
        if block and record.calls and not record.trains and self._cached_inputs(args):
            return _LEAF_INPUT
        used = block.not_to_replay if block and record.trains else None
        if used and not used.isdisjoint(map(id, self._cached(args))):
            return _CAST_EARLIER
        for x in record.captures:
            if isinstance(x, TrainingCapture) and x.refusal:
                return self._give_up(x.refusal)
        capture = record.free_capture() or self._capture(record, args, copied)
        if capture is None or not capture.can_take(args):
            return self.refusal or _why_no_graph(record)
        try:
            memories = capture.results.allocate()
        except torch.OutOfMemoryError:
            record.overflows += 1
            cache.run_out_of_memory(self.traced.device)
            return NO_ROOM
        record.count_replay()
        return tuple(capture.replay(args, memories))

    def _capture(
        self, record: cache.Record, args: Sequence[Any], copied: list[int]
    ) -> Capture | None:
        traced, device = self.traced, self.traced.device
        if not self._cache.is_due(record) or not (record.has_kernels or can_rehearse(traced, args)):
            return None
        # Dynamo has no guard against weights that are tied after its trace, or only in some blocks.
        if len({id(args[i]) for i in traced.differentiable}) < len(traced.differentiable):
            self._give_up(Reason("two of its weights have been tied since it was traced"))
            return None

        def capture() -> Capture:
            if not record.trains:
                return Capture(traced, args, copied, recording.pool_for(Purpose.INFERENCE, device))
            pool = training.pool_for(record.captures, device)
            if not pool.pending:  # The eager steps have left as much in the allocator's cache.
                recording.release_cached_memory()
            free_memory = partial(cache.run_out_of_memory, device)
            return TrainingCapture(traced, args, copied, pool, self._counts, free_memory)

        try:
            return self._cache.fill(
                record, capture, sum(span_bytes(args[i]) for i in copied), device
            )
        except NotReplayable as error:
            traced.obstacle = self._give_up(error.reason)
        except Exception as error:
            traced.obstacle = self._give_up(Reason(f"the capture failed: {error}".split("\n")[0]))
        return None

    def _run_unobserved(self, args: Sequence[Any], block: casts.Block | None) -> Any:
        if block is None:
            return self.traced.run(*args)
        block.not_to_replay.update(map(id, self._cached_inputs(args)))
        with block.real_call(self._cached(args)):
            return self.traced.run(*args)

    def _run_observed(
        self, record: cache.Record, args: Sequence[Any], block: casts.Block | None
    ) -> Any:
        """Learns what the call needs: how much memory, and which kind of backward pass."""
        traced, device = self.traced, self.traced.device
        is_measured = traced.differentiable and not record.has_backward and torch.is_grad_enabled()
        before = recording.allocated_bytes(device) if is_measured else 0
        compilations = recording.compilations()
        run = partial(self._run_unobserved, args, block)
        results = _retried(run, not traced.effects.written, device)
        record.has_kernels = recording.compilations() == compilations
        made = [x for x in results if isinstance(x, Tensor) and all(x is not y for y in args)]
        record.trains = any(x.requires_grad and x.grad_fn for x in made)
        record.count_call()
        if not record.trains:
            record.needed_bytes = _new_bytes(made, args)
        elif not torch.is_grad_enabled():
            self._give_up(Reason("it turns gradients on"))
        elif traced.has_subgraphs:
            traced.obstacle = self._give_up(Reason("it trains through a higher-order operator"))
        elif not record.captures:
            if is_measured:
                record.needed_bytes = max(recording.allocated_bytes(device) - before, 0)
            watched = [*made, *(args[i] for i in traced.transient)]
            writes = _WriteWatch(watched if record.calls <= casts.CALLS_WATCHED else [])
            self._observe_backward(record, made, self._cached(args) if block else [], writes)
        return results

    def _observe_backward(
        self, record: cache.Record, made: list[Tensor], cached: list[Tensor], writes: "_WriteWatch"
    ) -> None:
        """The hook holds no node, which would keep the autograd graph alive."""
        # After an in-place change of a view, autograd bypasses the view's own node.
        bases = (
            x._base if x._base is not None and x._base.grad_fn else x for x in made if x.grad_fn
        )
        outputs = [(x.grad_fn, x.output_nr) for x in bases if x.grad_fn]
        edges = {(node._sequence_nr(), number) for node, number in outputs}
        weights = set(map(id, cached))
        references = weakref.ref(self), weakref.ref(record)

        def see_backward(_: object) -> None:
            owner, seen = references[0](), references[1]()
            if owner is None or seen is None:
                return
            running = engine.Pass.through(torch._C._current_autograd_node())
            if torch.is_grad_enabled():
                owner._give_up(NEEDS_CREATE_GRAPH)
            elif writes.has_seen_write():
                owner._give_up(_IS_WRITTEN)
            elif running and running.is_one_of_several:
                owner._give_up(_SEVERAL_PASSES)
            elif seen.has_backward or running is None:
                return
            elif len(edges) > 1 and not running.reaches(edges):
                owner._give_up(IS_PARTLY_USED)
            elif weights and casts.is_cast_outside(running, weights):
                # That may be an earlier call of the same region, from before it was watched.
                seen.doubts.add(torch._C._current_graph_task_id())
                if len(seen.doubts) < _MAX_DOUBTS:
                    return
                owner._give_up(casts.IS_CAST_OUTSIDE)
            seen.has_backward = True

        for node, _ in outputs:
            node.register_prehook(see_backward)

    def _give_up(self, reason: Reason) -> Reason:
        if not self.refusal:
            hint(self._counts, reason, self._log_level)
        self.refusal = reason
        self._cache.records.clear()
        return reason


def _why_no_graph(record: cache.Record) -> Reason:
    if record.captures:
        return _IN_USE
    if record.trains and not record.has_backward and record.calls > casts.CALLS_WATCHED:
        return _NO_BACKWARD
    return NO_ROOM if record.lacks_room else WARMING_UP


class _WriteWatch:
    """Eager's backward pass would see a write through `.data`, but a replay saves copies."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        watched = (x.detach() for x in tensors if not x.is_inference())
        self._before = [(x, x._version, checksum(x)) for x in watched]

    def has_seen_write(self) -> bool:
        before, self._before = self._before, []
        return not recording.is_capturing() and any(
            x._version == version and not are_equal(checksum(x), first)
            for x, version, first in before
        )


def _retried(call: Callable[[], Any], writes_nothing: bool, device: torch.device) -> Any:
    """If memory runs out, the graphs give theirs up, and a call that wrote nothing starts again."""
    contexts, random_state = Contexts(), recording.random_state(device)
    try:
        return call()
    except torch.OutOfMemoryError:
        if not cache.run_out_of_memory(device) or not writes_nothing:
            raise
        if recording.random_state(device) != random_state:
            if not recording.is_only_thread():  # Another thread would draw the same numbers twice.
                raise
            recording.set_random_state(device, random_state)
    contexts.restore()
    return call()


def _new_bytes(results: Sequence[Tensor], args: Sequence[Any]) -> int:
    """The size of the results that are not views of arguments."""
    given = (x.untyped_storage() for x in args if isinstance(x, Tensor))
    return sum(x.nbytes() for x in {x.untyped_storage() for x in results}.difference(given))
