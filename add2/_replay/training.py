"""A captured call that needs gradients, and the one autograd node that stands for its operators.

The tensors that the call saves stay in the graph's pool. A capture keeps them allocated only until
its first backward pass, and later captures reuse that memory. So a model's graphs take about as much
as one eager step, for any number of shapes. In return, a graph may be replayed only while all calls
that await a backward pass are of captures that kept their memory when it was captured.
"""

import functools
import itertools
import logging
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._extension import C
from . import backward, casts, engine, recording
from .backward import BackwardGraph, Found, Given
from .buffers import Result, address
from .capture import Capture
from .counters import Counts, NotReplayable, Reason
from .inner import InnerGraph, SavedTensors
from .recording import Pool, Purpose
from .second_order import FirstOrder
from .traced import TracedGraph

NEEDS_CREATE_GRAPH = Reason("its backward pass is run with create_graph=True")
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
        self._spared = frozenset(pool.allocated)
        self._backward_graphs: dict[Hashable, BackwardGraph | None] = {}
        self._leaves: list[Tensor] = []
        super().__init__(traced, args, copied, pool)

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
        self._blanks = [x.detach().new_empty(()).expand(x.shape) for x in handled]
        self._placement = C.placement([own[i] for i in self.saved_in_place], 0)
        self._owners = self.saved.let_go(in_place, self.device)
        self.pool.allocated.add(self._number)
        weakref.finalize(self, self.pool.allocated.discard, self._number).atexit = False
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
        call = _Call(self, args, memories)
        token = _Replay.apply(call, *[args[i] for i in self.inputs])[-1]
        node = token.grad_fn
        for saved, blank in zip(
            reversed(node._raw_saved_tensors), reversed(self._blanks), strict=False
        ):
            saved.register_hooks(lambda _, blank=blank: blank, lambda x: x)
        if call.block:
            call.block.add_replay(node, [(args[i], dtype) for i, dtype in self.casts])
        return call.take_results()

    def begin_call(self) -> None:
        self.pool.pending.add(self._number)

    def end_call(self) -> None:
        self.pool.allocated.discard(self._number)
        self._owners = []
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
        try:
            if key not in self._traced.rehearsed:  # As for the forward pass.
                backward.run(self.graph, self.roots(given), apart, self.device)
                self._traced.rehearsed.add(key)
            return BackwardGraph(self.graph, given, apart, self.device)
        except torch.OutOfMemoryError:
            self._free_memory()
        except Exception as error:
            self.refusal = Reason(
                f"the capture of its backward pass failed: {error}".split("\n")[0]
            )
        return None

    def roots(self, given: Given) -> list[tuple[Any, Tensor]]:
        return [(root, x) for root, x in zip(self.graph.roots, given, strict=True) if x is not None]


class _Call:
    """One replay, from its forward pass until its saved tensors are no longer needed."""

    _is_pending = False

    def __init__(
        self, capture: TrainingCapture, args: Sequence[Any], memories: list[Tensor]
    ) -> None:
        self._capture, self._args, self._memories = capture, args, memories
        self.block = casts.Block.current(capture.device) if capture.casts else None
        self._weights = {i: id(args[i]) for i, _ in capture.casts}
        self._is_differentiated_twice = False
        self._more_roots: dict[int, list[tuple[GradientEdge, Tensor]]] = {}  # By backward pass.

    def __del__(self) -> None:
        self._end()

    def _end(self) -> None:
        if self._is_pending:
            self._is_pending = False
            self._capture.end_call()

    def forward(self, ctx: Any) -> tuple[Tensor, ...]:
        capture, args = self._capture, self._args
        capture.begin_call()
        self._is_pending = True
        self._results = capture.launch(args, self._memories)
        # The graph has copies of these. To hold them too would double their memory.
        watched = [args[i] for i in capture.saved_copies]
        watched += [self._results[i] for i in capture.saved_results]
        bases = [x if x._base is None else x._base for x in watched if not x.is_inference()]
        self._versions = [(weakref.ref(x), x._version) for x in bases]
        token = torch.empty(0, dtype=torch.float32, device=capture.device)
        ctx.save_for_backward(
            token,
            *[args[i] for i in capture.saved_in_place],
            *[args[i] for i in capture.handled_copies],
            *[self._results[i] for i in capture.handled_results],
        )
        return *[self._results[i] for i in capture.outputs], token

    def take_results(self) -> list[Any]:
        results = self._results
        del self._results, self._args, self._memories
        return results

    def backward(self, ctx: Any, given: Given) -> list[Tensor | None]:
        capture = self._capture
        token, *tensors = ctx.saved_tensors  # This raises as eager would for the weights.
        saved = tensors[: len(capture.saved_in_place)]
        self._check_versions()
        more_roots = self._more_roots.pop(torch._C._current_graph_task_id(), [])
        if torch.is_grad_enabled():
            found = self._differentiable_gradients(ctx, given, more_roots, token, tensors)
        else:
            apart = self._sources_kept_apart(ctx)
            with self._running(saved):
                replayed = None if more_roots else capture.replay_backward(given, apart, saved)
                found = replayed or backward.run(
                    capture.graph, [*more_roots, *capture.roots(given)], apart, capture.device
                )
        keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        if not keeps_graph and not self._is_differentiated_twice:
            self._end()
        return self._by_input(ctx, found)

    @contextmanager
    def _running(self, saved: list[Tensor]) -> Iterator[None]:
        capture = self._capture
        with recording.lock:
            capture.saved.arguments = dict(zip(capture.saved_in_place, saved, strict=True))
            try:
                yield
            finally:
                capture.saved.arguments = {}

    def _check_versions(self) -> None:
        for reference, version in self._versions:
            if (x := reference()) is not None and x._version != version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: [{x.type()} {list(x.shape)}] is at version {x._version}; "
                    f"expected version {version} instead."
                )

    def _sources_kept_apart(self, ctx: Any) -> list[bool]:
        """The graph may add up the gradients of an argument's uses if no other node adds to them."""
        shares_casts = self.block is not None and self.block.is_shared
        apart, first, edges = [], 0, ctx.next_functions
        for source, width in zip(self._capture.graph.sources, self._capture.widths, strict=True):
            if source.cast:
                apart.append(shares_casts)
            elif width == 1:
                apart.append(False)
            else:
                running = engine.Pass.through(ctx)
                apart.append(running is None or not running.has_only(edges[first], width))
            first += width
        return apart

    def _by_input(self, ctx: Any, found: Found) -> list[Tensor | None]:
        capture, gradients = self._capture, list[Tensor | None]()
        for source, width, parts in zip(capture.graph.sources, capture.widths, found, strict=True):
            if source.cast and not (parts and parts[0].dtype == torch.float32):
                assert self.block is not None
                total = self.block.hand_on(self._weights[source.position], ctx, parts)
                parts = [] if total is None else [total.float()]
            gradients += parts
            gradients += [None] * (width - len(parts))
        return gradients

    def _differentiable_gradients(
        self, ctx: Any, given: Given, more_roots: list[Any], token: Tensor, tensors: list[Tensor]
    ) -> Found:
        capture = self._capture
        _warn_of_order(capture.counts.name)
        capture.refusal, self._is_differentiated_twice = NEEDS_CREATE_GRAPH, True
        graph, positions = capture.graph, capture.saved_in_place + capture.handled_copies
        saved, arguments = (
            tensors[: len(capture.saved_in_place)],
            dict(zip(positions, tensors, strict=False)),
        )
        handles = {
            x.edge: arguments[x.position]
            for x in graph.sources
            if x.position in arguments and not x.cast
        }
        for i, x in zip(capture.handled_results, tensors[len(positions) :], strict=True):
            handles[graph.roots[capture.outputs.index(i)][:2]] = x
        running, firsts = (
            engine.Pass.through(ctx),
            itertools.accumulate(capture.widths[:-1], initial=0),
        )
        are_first = [
            bool(x.cast) or not running or running.is_first_at(ctx.next_functions[first], ctx)
            for x, first in zip(graph.sources, firsts, strict=False)
        ]

        def keep(edge: GradientEdge, gradient: Tensor) -> None:
            task = torch._C._current_graph_task_id()
            self._more_roots.setdefault(task, []).append((edge, gradient))

        first_order = FirstOrder(capture.graph, capture.device, lambda: self._running(saved), keep)
        return first_order.gradients(given, more_roots, token, handles, are_first)


@functools.cache
def _warn_of_order(name: str) -> None:
    logging.getLogger("add2").warning(
        "add2: create_graph=True reached a replayed call of %s. The second derivatives of this "
        "step may be summed in another order than in eager mode. Later calls run fused.",
        name,
    )


class _Replay(torch.autograd.Function):
    """Its last output is an empty token, through which a second derivative can reach this node."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return call.forward(ctx)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Any, ...]:
        return None, *ctx.call.backward(ctx, given[:-1])
