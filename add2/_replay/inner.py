"""The autograd graph that a capture made. It is kept, with the saved tensors in the graph's memory.

The program's own graph has one node in its place. That node captures or runs this graph.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from . import casts, engine, recording
from .buffers import View, borrowed, owner_of
from .counters import NotReplayable
from .engine import Edge, Use

_SPARSE_GRADIENT_FLAGS = "_saved_sparse", "_saved_sparse_grad"  # Of `embedding` and `gather`.


@dataclass
class _Saved:
    tensor: Tensor | None
    alias: Tensor | None = None  # It takes over when the tensor's memory is released.
    place: tuple[int, View] | None = None  # In an argument that is used where it lies.


def _is_read_by_host(x: Tensor) -> bool:
    """Memory-efficient attention saves its dropout seed on the GPU only during a capture.

    Its backward pass decides in the same way where to read the seed, and would crash if it ran
    outside a capture with the GPU's address.
    """
    if x.dim() or x.dtype != torch.int64 or recording.is_capturing():
        return False
    node = torch._C._current_autograd_node()
    return node is not None and "EfficientAttention" in node.name()


class SavedTensors:
    """Saved-tensor hooks, through which the graph holds neither the pool's memory nor weights."""

    def __init__(self) -> None:
        self._all: list[_Saved] = []
        self._allocated: list[_Saved] = []
        self.arguments: Mapping[int, Tensor] = {}  # Set while the graph runs.

    def pack(self, x: Tensor) -> _Saved:
        self._all.append(saved := _Saved(x.detach()))
        return saved

    def unpack(self, saved: _Saved) -> Any:
        if saved.place is not None:
            return saved.place[1].on(self.arguments[saved.place[0]])
        x: Any = saved.tensor
        return x.cpu() if _is_read_by_host(x) else x

    def tensors(self) -> list[Tensor]:
        return [x.tensor for x in self._all if x.tensor is not None]

    def place(self, in_place: Mapping[int, Tensor], device: torch.device) -> None:
        """After the capture, when each tensor has its memory."""
        for saved in self._all:
            if (x := saved.tensor) is None or x.device != device:
                continue
            if (owner := owner_of(x, in_place)) is None:
                saved.alias = borrowed(x)
                self._allocated.append(saved)
            else:
                saved.tensor, saved.place = None, (owner, View.of(x, in_place[owner]))

    def release(self) -> None:
        """Not before the backward pass is captured: `fuse` defers no read of borrowed memory."""
        for saved in self._allocated:
            saved.tensor = saved.alias
        self._allocated = []


@dataclass(frozen=True)
class Source:
    """An argument that gets a gradient."""

    position: int
    edge: Edge
    uses: list[Use]  # In the order in which the engine adds up their gradients.
    cast: torch.dtype | None  # If set, the edge is that of autocast's cached cast to this dtype.


class InnerGraph:
    def __init__(self, own: Mapping[int, Tensor], outputs: Sequence[Tensor]) -> None:
        self.roots: list[GradientEdge] = [get_gradient_edge(x) for x in outputs]
        self.nodes = engine.nodes_behind(x.node for x in self.roots)
        if any(getattr(x, name, False) for x in self.nodes for name in _SPARSE_GRADIENT_FLAGS):
            raise NotReplayable("it has a sparse gradient")
        uses = engine.uses_by_edge(self.nodes)
        # A hook on such an output, or `autograd.grad` for it, would miss the uses inside.
        if any((x.node, x.output_nr) in uses for x in self.roots):
            raise NotReplayable("one of its results is computed from another")
        self.sources = [
            source
            for i, x in own.items()
            if x.requires_grad and (source := _source_of(i, x, uses)) is not None
        ]
        # The one node would make the engine run, and free, the graph of an unrelated argument.
        interior = {x.edge[0] for x in self.sources if not own[x.position].is_leaf}
        if not all(interior.issubset(engine.nodes_behind([x.node])) for x in self.roots):
            raise NotReplayable("its results are not all computed from the same arguments")

    def are_apart(self, these: Set[int], those: Set[int]) -> bool:
        """Whether a pass from some outputs frees no saved tensor that one from the others needs."""
        first, second = (engine.nodes_behind(self.roots[i].node for i in x) for x in (these, those))
        names = (name for node in set(first).intersection(second) for name in dir(node))
        return these.isdisjoint(those) and not any(x.startswith("_raw_saved_") for x in names)

    def gradients(
        self,
        roots: Sequence[tuple[Any, Tensor]],
        apart: Sequence[bool],
        on_tap: engine.OnTap | None = None,
    ) -> list[list[Tensor]]:
        """For each source its gradient, or if it is `apart`, the gradient of each of its uses."""
        tapped = [
            use
            for x, is_apart in zip(self.sources, apart, strict=True)
            if is_apart
            for use in x.uses
        ]
        sums, taken = engine.differentiate(roots, [x.edge for x in self.sources], tapped, on_tap)
        found = []
        for source, total in zip(self.sources, sums, strict=True):
            parts = [taken[use] for use in source.uses if use in taken]
            if total is not None:  # Beside parts, this came from a root.
                parts[:1] = [total + parts[0] if parts else total]
            found.append(parts)
        return found


def _source_of(position: int, x: Tensor, uses: dict[Edge, list[Use]]) -> Source | None:
    edge = get_gradient_edge(x)[:2]
    if edge not in uses:
        return None
    is_cached = casts.may_be_cached(x) and casts.Block.current(x.device)
    for node, _ in uses[edge] if is_cached else ():
        dtype = node._input_metadata[0].dtype if engine.is_cast(node) else None
        if dtype in (torch.float16, torch.bfloat16) and casts.cached_cast(x, dtype) is node:
            if len(uses[edge]) > 1:
                raise NotReplayable("it uses a weight both with autocast's cast and without")
            return Source(position, (node, 0), uses[node, 0], dtype)
    return Source(position, edge, uses[edge], None)
