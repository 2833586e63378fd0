"""Questions to autograd's engine, and ways to walk and run a part of an autograd graph."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._fused import never_compile

Node: TypeAlias = Any
Edge: TypeAlias = tuple[Node, int]  # An item of `next_functions`.
Use: TypeAlias = tuple[Node, int]  # A node, and a position in its `next_functions`.
OnTap: TypeAlias = Callable[[Use, dict[Use, Tensor]], None]

_CALLS_AFTER_CREATE_GRAPH = 256
_ENGINE_OPTIONS = "grad_tensors", "keep_graph", "create_graph", "inputs"


def is_cast(node: Node) -> bool:
    return type(node).__name__ == "ToCopyBackward0"


def nodes_behind(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """In the order in which the engine runs them: the latest first."""
    found, pending = {}, list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in found and node not in stop:
            found[node] = node._sequence_nr()
            pending += (x for x, _ in node.next_functions)
    return sorted(found, key=found.__getitem__, reverse=True)


def uses_by_edge(nodes: Iterable[Node]) -> dict[Edge, list[Use]]:
    uses: dict[Edge, list[Use]] = {}
    for node in nodes:
        for position, edge in enumerate(node.next_functions):
            uses.setdefault(edge, []).append((node, position))
    return uses


def differentiate(
    roots: Sequence[tuple[Any, Tensor]],
    targets: Sequence[Edge],
    tapped: Iterable[Use],
    on_tap: OnTap | None = None,
) -> tuple[Sequence[Tensor | None], dict[Use, Tensor]]:
    """From pairs of a root and its gradient, the targets' gradients. The graph is retained.

    What the `tapped` uses yield is not passed on. It is returned apart, in the engine's order.
    """
    taken: dict[Use, Tensor] = {}

    def take(use: Use, gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        position = use[1]
        if gradients[position] is not None:
            taken[use] = gradients[position]
            if on_tap:
                on_tap(use, taken)
        return *gradients[:position], None, *gradients[position + 1 :]

    if not roots or not targets:
        return [None] * len(targets), taken
    with ExitStack() as hooks:
        for use in tapped:
            hooks.enter_context(use[0].register_hook(functools.partial(take, use)))
        sums = torch.autograd.grad(
            [root for root, _ in roots],
            [GradientEdge(*x) for x in targets],
            [gradient for _, gradient in roots],
            retain_graph=True,
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
    return sums, taken


class Pass:
    """A backward pass that is running. Its graph is walked only if a replay asks about it."""

    _running: ClassVar[list["Pass"]] = []
    differentiable: ClassVar[int] = 0  # How many passes have had `create_graph=True`.

    def __init__(self, roots: Sequence[Any], is_one_of_several: bool) -> None:
        self._roots = roots
        self.is_one_of_several = is_one_of_several  # It has `inputs`, and retains the graph.

    @classmethod
    def through(cls, node: Node) -> "Pass | None":
        """None if the pass was started in a way that add2 does not hear of, as from C++."""
        return next((x for x in cls._running[::-1] if node in x.edges), None)

    @functools.cached_property
    def edges(self) -> dict[Node, Sequence[Edge]]:
        """Each node's `next_functions`. Those of None are the roots."""
        roots: list[Edge] = [
            (x.grad_fn, x.output_nr) if isinstance(x, Tensor) else x[:2] for x in self._roots
        ]
        found: dict[Node, Sequence[Edge]] = {None: roots}
        pending = roots.copy()
        for node, _ in pending:
            if node not in found:
                found[node] = edges = node.next_functions
                pending += edges
        return found

    @functools.cached_property
    def uses(self) -> dict[Edge, list[Use]]:
        return uses_by_edge(filter(None, self.edges))

    @functools.cached_property
    def _use_counts(self) -> Counter[Edge]:
        return Counter(itertools.chain.from_iterable(self.edges.values()))

    @functools.cached_property
    def casts_of_leaves(self) -> dict[int, list[Node]]:
        """By the id of the leaf, the nodes of its casts to 16 bits."""
        found: dict[int, list[Node]] = {}
        for node in filter(is_cast, self.edges):
            leaf = getattr(self.edges[node][0][0], "variable", None)
            if leaf is not None and node._input_metadata[0].dtype.itemsize == 2:
                found.setdefault(id(leaf), []).append(node)
        return found

    def has_only(self, edge: Edge, uses: int) -> bool:
        """Whether so many uses yield the edge's whole gradient. A leaf as a root could be any."""
        return self._use_counts[edge] == uses and all(node for node, _ in self.edges[None])

    def reaches(self, edges: set[tuple[int, int]]) -> bool:
        """Whether each gets a gradient. They are given by the sequence numbers of their nodes."""
        return edges <= {(node._sequence_nr(), i) for node, i in self._use_counts if node}

    def is_first_at(self, edge: Edge, node: Node) -> bool:
        """Whether the node is the first to give the edge a gradient."""
        latest = max(user._sequence_nr() for user, _ in self.uses[edge])
        return latest == node._sequence_nr() and edge not in self.edges[None]

    def is_held_back(self, edges: Iterable[Edge], node: Node) -> bool:
        """Whether the edges still await gradients when `node` runs.

        Of the nodes that are ready, the engine runs the one with the highest number first.
        """
        number = node._sequence_nr()
        later = nodes_behind(x for x in self.edges if x and x._sequence_nr() < number)
        awaited = uses_by_edge(x for x in later if x is not node)
        return all(x in awaited or x[0]._sequence_nr() < number for x in edges)


class CreateGraphWatch:
    """Tells whether the program has lately run a backward pass with `create_graph=True`.

    The order of a second derivative's sums depends on how many autograd nodes each thread has made
    so far. A replay makes fewer than eager, so it could change the result even from elsewhere.
    """

    def __init__(self) -> None:
        _watch_passes()
        self._seen, self._calls_left = Pass.differentiable, 0

    def is_recent(self) -> bool:
        if self._seen != Pass.differentiable:
            self._seen, self._calls_left = Pass.differentiable, _CALLS_AFTER_CREATE_GRAPH
        self._calls_left -= 1
        return self._calls_left >= 0


@functools.cache
def _watch_passes() -> None:
    """The engine does not tell a node where its pass began, so `backward` and `grad` have to."""
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run_watched(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        options = dict(zip(_ENGINE_OPTIONS, args, strict=False)) | kwargs
        Pass.differentiable += bool(options.get("create_graph"))
        is_one_of_several = bool(options.get("keep_graph") and options.get("inputs"))
        Pass._running.append(started := Pass(roots, is_one_of_several))
        try:
            return run(roots, *args, **kwargs)
        finally:
            Pass._running.remove(started)

    never_compile(run_watched)
    torch.autograd._engine_run_backward = run_watched  # type: ignore[attr-defined,assignment]
