"""A backward pass with `create_graph=True`, through a call that has already been replayed.

The gradients are computed by the capture's own autograd graph, whose nodes the program's graph
cannot reach. So one node stands for that computation. What its backward pass sends into the
forward nodes is kept for the replay's node, which runs later and passes it on.

The sums of a second derivative then have eager's order, provided that eager too would run all
nodes that the first pass made for the call before any of the call's own. On a GPU the first pass
numbers its nodes apart, and they run as late as they can. The order then holds only if the call's
results still await a gradient, as they do wherever a nonlinear function follows. Any other case is
an error.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import GradientEdge, get_gradient_edge

from . import engine, recording
from .backward import Found, Given, copied_out, regrouped
from .engine import Edge, Use
from .inner import InnerGraph


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: "FirstOrder", *inputs: Any) -> tuple[Tensor, ...]:
        ctx.first = first
        ctx.set_materialize_grads(False)
        outputs = copied_out([x.detach() for x in first.flat], {})
        pairs = zip(outputs, first.flat, strict=True)
        ctx.mark_non_differentiable(*(x for x, inner in pairs if not inner.requires_grad))
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Any, ...]:
        running, replay = engine.Pass.through(ctx), ctx.next_functions[0][0]
        outputs = [(replay, i) for i in range(ctx.first.outputs)]
        if running is None or not running.is_held_back(outputs, ctx):
            raise RuntimeError(
                "add2: this second derivative leads through a call that was replayed, and its sums "
                "would not have the order of eager mode. Fuse the model without replay=True. A "
                "loop that uses create_graph=True from its first steps on is not replayed."
            )
        return None, *ctx.first.backward(given)


class FirstOrder:
    """`running` lends the saved tensors. `keep` takes what is due to the forward nodes."""

    def __init__(
        self,
        graph: InnerGraph,
        device: torch.device,
        running: Callable[[], AbstractContextManager[None]],
        keep: Callable[[GradientEdge, Tensor], None],
    ) -> None:
        self._graph, self._device, self._running, self._keep = graph, device, running, keep
        self.outputs = len(graph.roots)

    def gradients(
        self,
        given: Given,
        more_roots: Sequence[tuple[Any, Tensor]],
        token: Tensor,
        handles: dict[Edge, Tensor],
        are_first: Sequence[bool],
    ) -> Found:
        """`token` is an output of the replay's node.

        `handles` lead to the program's own nodes for the inner edges of arguments and outputs.
        `are_first` tells for each source whether it has no gradient yet.
        """
        graph, present = self._graph, {i: x for i, x in enumerate(given) if x is not None}
        seeds = {i: x.detach().requires_grad_(x.requires_grad) for i, x in present.items()}
        roots = [*more_roots, *((graph.roots[i], x) for i, x in seeds.items())]
        with self._running(), recording.on_side_stream(self._device):
            self._seeds = [get_gradient_edge(x)[:2] for x in seeds.values() if x.requires_grad]
            found = graph.gradients(roots, [True] * len(graph.sources), self._marker(are_first))
        self.flat = [*itertools.chain(*found)]

        forward_nodes = set(graph.nodes)
        nodes = engine.nodes_behind((x.grad_fn for x in self.flat), stop=forward_nodes)
        self._crossings = {
            use: edge
            for edge, uses in engine.uses_by_edge(nodes).items()
            if edge[0] in forward_nodes
            for use in uses
        }
        self._handled = [use for use, edge in self._crossings.items() if edge in handles]
        inputs = [x for x in present.values() if x.requires_grad]
        inputs += [handles[self._crossings[use]] for use in self._handled]
        flat = _Gradients.apply(self, token, *inputs) if self.flat else ()
        return regrouped(flat, [len(x) for x in found])

    def _marker(self, are_first: Sequence[bool]) -> engine.OnTap:
        """Makes a node wherever eager makes one to add a gradient to those before it.

        The real additions come later, outside. These nodes give the terms that they send back
        their place in the order.
        """
        waiting: dict[Edge, list[Use]] = {x.edge: [] for x in self._graph.sources}
        are_empty = {
            x.edge for x, is_first in zip(self._graph.sources, are_first, strict=True) if is_first
        }

        def mark(use: Use, taken: dict[Use, Tensor]) -> None:
            edge = use[0].next_functions[use[1]]
            waiting[edge].append(use)
            if edge in are_empty:
                are_empty.remove(edge)
                return
            while waiting[edge]:
                added = waiting[edge].pop()
                taken[added] = torch.ops.aten.alias(taken[added])

        return mark

    def backward(self, given: Given) -> list[Tensor | None]:
        pairs = zip(self.flat, given, strict=True)
        roots = [(x, gradient) for x, gradient in pairs if gradient is not None and x.requires_grad]
        targets = [*self._seeds, *dict.fromkeys(self._crossings.values())]
        with self._running():
            with recording.on_side_stream(self._device):
                sums, taken = engine.differentiate(roots, targets, self._crossings)
            copies = copied_out([*sums[: len(self._seeds)], *taken.values()], {})
        taken = dict(zip(taken, copies[len(self._seeds) :], strict=True))
        for_handles = [taken.pop(use, None) for use in self._handled]
        for use, gradient in taken.items():
            self._keep(GradientEdge(*self._crossings[use]), gradient)
        # The token's gradient makes the engine run the replay's node on this device's thread.
        for_token = torch.empty(0, dtype=torch.float32, device=self._device)
        return [for_token, *copies[: len(self._seeds)], *for_handles]
