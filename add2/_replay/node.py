"""The one autograd node that stands for all the operators of a replayed call."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from . import backward, casts, engine, recording
from .backward import Found, Given
from .counters import Reason
from .engine import Edge
from .second_order import FirstOrder

if TYPE_CHECKING:
    from .training import TrainingCapture

NEEDS_CREATE_GRAPH = Reason("the program runs a backward pass with create_graph=True")
IS_PARTLY_USED = Reason("a backward pass reaches only some of its results")


def replay_with_node(
    capture: "TrainingCapture", args: Sequence[Any], memories: list[Tensor]
) -> list[Any]:
    call = _Call(capture, args, memories)
    node = _apply(call, *[args[i] for i in capture.inputs])[-1].grad_fn
    # The last saved tensors are handles, which keep their nodes but give up their memory.
    for saved, blank in zip(node._raw_saved_tensors[::-1], capture.blanks[::-1], strict=False):
        saved.register_hooks(lambda _, blank=blank: blank, lambda x: x)
    if call.block:
        call.block.add_replay(node, [*call.weights.values()], capture.casts[0][1])
        for i, dtype in capture.input_casts:
            call.block.cache_input(args[i], dtype)
    return call.take_results()


class _Replay(torch.autograd.Function):
    """Its last output is an empty token, through which a second derivative can reach this node."""

    @staticmethod
    def forward(ctx: Any, call: "_Call", *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return call.forward(ctx)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Any, ...]:
        return None, *ctx.call.backward(ctx, given[:-1])


_apply = super(torch.autograd.Function, _Replay).apply  # Without the slow checks for torch.func.


class _Call:
    """One replay, from its forward pass until its saved tensors are no longer needed."""

    _is_pending = False

    def __init__(
        self, capture: "TrainingCapture", args: Sequence[Any], memories: list[Tensor]
    ) -> None:
        self._capture, self._args, self._memories = capture, args, memories
        self.block = casts.Block.current(capture.device) if capture.casts else None
        self.weights = {i: id(args[i]) for i, _ in capture.casts}
        self._is_differentiated_twice = False
        self._more_roots: dict[int, list[tuple[GradientEdge, Tensor]]] = {}  # By backward pass.
        # After a pass through only some outputs, which frees the node's own saved tensors.
        self._finished_outputs: set[int] = set()
        self._still_saved: list[Tensor] = []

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
        with recording.unrecorded():
            self._results = results = capture.launch(args, self._memories)
        # The graph has copies of these. To hold them too would double their memory.
        self._versions: list[tuple[weakref.ref[Tensor], int]] = []
        self._watch([args[i] for i in capture.saved_copies])
        self._watch([results[i] for i in capture.saved_results])
        token = torch.empty(0, dtype=torch.float32, device=capture.device)
        ctx.save_for_backward(
            token,
            *[args[i] for i in capture.saved_in_place],
            *[args[i] for i in capture.handled_copies],
            *[results[i] for i in capture.handled_results],
        )
        return *[results[i] for i in capture.outputs], token

    def take_results(self) -> list[Any]:
        results = self._results
        del self._results, self._args, self._memories
        return results

    def backward(self, ctx: Any, given: Given) -> list[Tensor | None]:
        capture = self._capture
        reached = {i for i, x in enumerate(given) if x is not None}
        more_roots = self._more_roots.pop(torch._C._current_graph_task_id(), [])
        self._check_versions()
        self._check_casts(ctx)
        if torch.is_grad_enabled():
            return self._by_input(ctx, self._differentiable_gradients(ctx, given, more_roots))
        if self._finished_outputs and capture.graph.are_apart(self._finished_outputs, reached):
            saved = self._still_saved
        else:  # This raises as eager would: for a second pass, or a weight that was overwritten.
            saved = [*ctx.saved_tensors[1 : 1 + len(capture.saved_in_place)]]
        apart = self._sources_kept_apart(ctx)
        with self._running(saved):
            is_ordinary = reached and not more_roots
            replayed = capture.replay_backward(given, apart, saved) if is_ordinary else None
            found = replayed or backward.run(
                capture.graph, [*more_roots, *capture.roots(given)], apart, capture.device
            )
        if 0 < len(reached) < len(given):
            capture.refusal = IS_PARTLY_USED
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self._finish(reached, len(given), saved)
        return self._by_input(ctx, found)

    def _finish(self, reached: set[int], outputs: int, saved: list[Tensor]) -> None:
        self._finished_outputs |= reached
        if 0 < len(self._finished_outputs) < outputs:
            self._still_saved = saved
            self._watch(saved)
        elif not self._is_differentiated_twice:
            self._finished_outputs, self._still_saved = set(), []
            self._end()

    @contextmanager
    def _running(self, saved: Sequence[Tensor]) -> Iterator[None]:
        capture = self._capture
        with recording.lock:
            capture.saved.arguments = dict(zip(capture.saved_in_place, saved, strict=False))
            try:
                yield
            finally:
                capture.saved.arguments = {}

    def _watch(self, tensors: list[Tensor]) -> None:
        bases = [x if x._base is None else x._base for x in tensors if not x.is_inference()]
        self._versions += [(weakref.ref(x), x._version) for x in bases]

    def _check_versions(self) -> None:
        for reference, version in self._versions:
            if (x := reference()) is not None and x._version != version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: [{x.type()} {list(x.shape)}] is at version {x._version}; "
                    f"expected version {version} instead."
                )

    def _check_casts(self, ctx: Any) -> None:
        running = engine.Pass.through(ctx) if self.block else None
        if running and casts.is_cast_outside(running, self.weights.values()):
            self._capture.refusal = casts.IS_CAST_OUTSIDE
            raise RuntimeError(
                f"add2: code outside {self._capture.counts.name} has cast one of its weights, in a "
                "step in which it was replayed. Eager mode may share that cast, and sum the "
                "gradients in another way. Use torch.autocast(..., cache_enabled=False), or fuse "
                "the model without replay=True."
            )

    def _outer_edges(self, ctx: Any) -> list[Edge]:
        """For each source, the edge that it has in the program's graph."""
        edges, widths = ctx.next_functions, self._capture.widths
        return [edges[end - 1] for end in itertools.accumulate(widths)]

    def _sources_kept_apart(self, ctx: Any) -> list[bool]:
        """The graph may add up the gradients of an argument's uses if no other node adds more."""
        capture, shares_casts = self._capture, self.block is not None and self.block.is_shared
        apart = [shares_casts and x.cast is not None for x in capture.graph.sources]
        if len(capture.inputs) > len(apart):
            running, edges = engine.Pass.through(ctx), self._outer_edges(ctx)
            for i, width in enumerate(capture.widths):
                if width > 1:
                    apart[i] = running is None or not running.has_only(edges[i], width)
        return apart

    def _by_input(self, ctx: Any, found: Found) -> list[Tensor | None]:
        capture, gradients = self._capture, list[Tensor | None]()
        for source, width, parts in zip(capture.graph.sources, capture.widths, found, strict=True):
            if source.cast and not (parts and parts[0].dtype == torch.float32):
                assert self.block is not None
                total = self.block.hand_on(self.weights[source.position], ctx, parts)
                parts = [] if total is None else [total.float()]
            gradients += parts
            gradients += [None] * (width - len(parts))
        return gradients

    def _differentiable_gradients(self, ctx: Any, given: Given, more_roots: list[Any]) -> Found:
        capture, graph = self._capture, self._capture.graph
        token, *tensors = ctx.saved_tensors
        capture.refusal, self._is_differentiated_twice = NEEDS_CREATE_GRAPH, True

        positions = capture.saved_in_place + capture.handled_copies
        arguments = dict(zip(positions, tensors, strict=False))
        uncast = (x for x in graph.sources if x.position in arguments and not x.cast)
        handles = {x.edge: arguments[x.position] for x in uncast}
        for i, x in zip(capture.handled_results, tensors[len(positions) :], strict=True):
            handles[graph.roots[capture.outputs.index(i)][:2]] = x
        running = engine.Pass.through(ctx)
        are_first = [
            source.cast is not None or running is None or running.is_first_at(edge, ctx)
            for source, edge in zip(graph.sources, self._outer_edges(ctx), strict=True)
        ]
        first_order = FirstOrder(graph, capture.device, partial(self._running, tensors), self._keep)
        return first_order.gradients(given, more_roots, token, handles, are_first)

    def _keep(self, edge: GradientEdge, gradient: Tensor) -> None:
        self._more_roots.setdefault(torch._C._current_graph_task_id(), []).append((edge, gradient))
