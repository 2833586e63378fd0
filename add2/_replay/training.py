"""The capture of a call that needs gradients, and of its backward pass.

The tensors that the call saves stay in the graph's pool. A capture keeps them allocated only until
its first backward pass, and later captures reuse that memory. So a model's graphs take about as
much as one eager step, for any number of shapes. In return, a graph may be replayed only while all
calls that await a backward pass are of captures that kept their memory when it was captured.
"""

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._extension import C
from . import backward, casts, recording
from .backward import BackwardGraph, Found, Given
from .buffers import Result, address
from .capture import Capture
from .counters import Counts, NotReplayable, Reason
from .inner import InnerGraph, SavedTensors
from .node import replay_with_node
from .recording import Pool, Purpose
from .traced import TracedGraph

_MAX_BACKWARD_GRAPHS = 4
_numbers = itertools.count()


def pool_for(siblings: Sequence[Capture], device: torch.device) -> Pool:
    """For a new capture. `siblings` are the others of the same call.

    A call that is made again before its backward pass goes to another pool. Then each of the two
    can be replayed while the other awaits its backward pass.
    """
    busy = {x.pool for x in siblings if isinstance(x, TrainingCapture) and x.is_pending()}
    return recording.pool_for(
        Purpose.FORWARD, device, lambda pool: pool not in busy and pool.pending <= pool.allocated
    )


class TrainingCapture(Capture):
    trains = True

    def __init__(
        self,
        traced: TracedGraph,
        args: Sequence[Any],
        copied: Sequence[int],
        pool: Pool,
        counts: Counts,
        free_memory: Callable[[], object],
    ) -> None:
        self.counts, self._free_memory = counts, free_memory
        self.refusal: Reason | None = None  # Set once it should not be replayed again.
        self._number, self._copied = next(_numbers), copied
        self._backward_graphs: dict[Hashable, BackwardGraph | None] = {}
        self._leaves: list[Tensor] = []
        super().__init__(traced, args, copied, pool)

    def _rehearse(self, args: Sequence[Any], copied: Sequence[int]) -> None:
        super()._rehearse(args, copied)
        del self.saved
        self._release_leaves()

    def _like(self, own: Tensor, original: Tensor) -> Tensor:
        if not own.requires_grad:
            return own
        self._leaves.append(own)
        # Autocast caches the cast of a leaf only, which changes how gradients are summed.
        return own if casts.is_cacheable(original) else torch.ops.aten.alias(own)

    def _run(self, own: list[Any]) -> Any:
        self.saved = SavedTensors()
        with torch.autograd.graph.saved_tensors_hooks(self.saved.pack, self.saved.unpack):
            # Autocast's cache stays on, since it decides how gradients are summed.
            return recording.run_alone(self._traced.run, own)

    def _finish(self, own: dict[int, Tensor], results: Sequence[Any]) -> None:
        self.outputs = self._differentiable_results(own, results)
        self.graph = InnerGraph(own, [results[i] for i in self.outputs])
        # An argument is an input of the node once for each use, so that the engine can add their
        # gradients to those from elsewhere in eager's order. A cached cast is a single use.
        self.widths = [1 if x.cast else len(x.uses) for x in self.graph.sources]
        self.inputs = [
            x.position
            for x, n in zip(self.graph.sources, self.widths, strict=True)
            for _ in range(n)
        ]
        self.casts = [(x.position, x.cast) for x in self.graph.sources if x.cast]
        self.input_casts = [x for x in self.casts if x[0] in self._traced.transient]

        saved = {address(x) for x in self.saved.tensors()} - {0}
        self.saved_copies = [i for i in self._copied if address(own[i]) in saved]
        in_place = {i: x for i, x in own.items() if i not in self._copied}
        self.saved_in_place = [i for i, x in in_place.items() if address(x) in saved]
        self.saved_results = [
            i for i, x in enumerate(results) if isinstance(x, Tensor) and address(x) in saved
        ]
        # A second derivative needs a way to the nodes of these, but not their values.
        self.handled_copies = [i for i in self.saved_copies if i in self.inputs]
        self.handled_results = [i for i in self.saved_results if i in self.outputs]
        handled = [own[i] for i in self.handled_copies] + [results[i] for i in self.handled_results]
        self.blanks = [x.detach().new_empty(()).expand(x.shape) for x in handled]
        self._placement = C.placement([own[i] for i in self.saved_in_place], 0)
        self.saved.place(in_place, self.device)
        sizes = (x.untyped_storage().nbytes() for x in self.saved.tensors())
        self.pool.largest_saved_bytes = max(self.pool.largest_saved_bytes, max(sizes, default=0))
        self._spared = frozenset(self.pool.allocated)  # This graph overwrites nothing of theirs.
        self.pool.allocated.add(self._number)
        weakref.finalize(self, self.pool.allocated.discard, self._number).atexit = False
        self._release_leaves()

    def _release_leaves(self) -> None:
        while self._leaves:  # Their nodes hold them, and would hold their memory.
            leaf = self._leaves.pop()
            leaf.data = leaf.new_empty(0)

    def _differentiable_results(self, own: dict[int, Tensor], results: Sequence[Any]) -> list[int]:
        if any(own[i].requires_grad for i in self._versioned):
            raise NotReplayable("it writes an argument that needs a gradient")
        found, bases = [], set()
        for i, (x, item) in enumerate(zip(results, self.results.items, strict=True)):
            is_argument = type(item) is Result and item.is_in_argument and item.view is None
            if is_argument or not isinstance(x, Tensor) or not x.requires_grad:
                continue
            if item.is_in_argument or item.base in bases or x.grad_fn is None:
                raise NotReplayable("a result that needs a gradient is a leaf, or aliases another")
            found.append(i)
            bases.add(item.base)
        return found

    def pools(self) -> set[Pool]:
        return {self.pool, *(x.pool for x in list(self._backward_graphs.values()) if x)}

    def is_pending(self) -> bool:
        return self._number in self.pool.pending

    def is_free(self) -> bool:
        return self.pool.pending <= self._spared

    def replay(self, args: Sequence[Any], memories: list[Tensor]) -> Sequence[Any]:
        return replay_with_node(self, args, memories)

    def begin_call(self) -> None:
        self.pool.pending.add(self._number)

    def end_call(self) -> None:
        self.pool.allocated.discard(self._number)
        self.saved.release()
        self.pool.pending.discard(self._number)

    def replay_backward(self, given: Given, apart: list[bool], saved: list[Tensor]) -> Found | None:
        """None if the pass has to be run. FSDP, for one, moves weights between the two passes."""
        if recording.is_intercepted() or C.placement(saved, 0) != self._placement:
            return None
        if (key := backward.key_of(given, apart)) is None:
            return None
        if key not in self._backward_graphs and len(self._backward_graphs) < _MAX_BACKWARD_GRAPHS:
            self._backward_graphs[key] = self._capture_backward(given, apart, key)
        if (graph := self._backward_graphs.get(key)) is None:
            return None
        with recording.unrecorded():
            try:
                found = graph.replay(given, saved)
            except torch.OutOfMemoryError:
                self._free_memory()
                found = graph.replay(given, saved)
        self.counts.backward_replayed += 1
        return found

    def _capture_backward(
        self, given: Given, apart: list[bool], key: Hashable
    ) -> BackwardGraph | None:
        traced, has_custom_operators = self._traced, self._traced.effects.has_custom_operators
        try:
            if key not in traced.rehearsed and not has_custom_operators:
                recording.release_cached_memory()  # The side stream could not use it.
                with recording.on_side_stream(self.device):
                    recording.rehearse(partial(self.graph.gradients, self.roots(given), apart))
                traced.rehearsed.add(key)
            return BackwardGraph(self.graph, given, apart, self.pool, has_custom_operators)
        except torch.OutOfMemoryError:
            self._free_memory()
        except Exception as error:
            self.refusal = Reason(
                f"the capture of its backward pass failed: {error}".split("\n")[0]
            )
        return None

    def roots(self, given: Given) -> list[tuple[Any, Tensor]]:
        return [(root, x) for root, x in zip(self.graph.roots, given, strict=True) if x is not None]
