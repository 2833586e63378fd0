"""The backward pass of a captured call: replayed as a CUDA graph where it can be, and else run."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from . import recording
from .buffers import (
    Allocations,
    Results,
    borrowed,
    can_copy,
    distinct,
    is_plain,
    layout,
    stand_in,
    unwritten,
)
from .cudart import PlainGraph
from .flags import kernel_flags
from .inner import InnerGraph
from .recording import Pool, Purpose

Given: TypeAlias = Sequence[Tensor | None]  # The gradient of each output.
Found: TypeAlias = list[list[Tensor]]  # For each source, its gradient or those of its uses.

_FIRST_SEGMENT_TENSORS = 3  # A gradient, the one that is made from it, and one that waits.


def regrouped(flat: Sequence[Tensor], lengths: Sequence[int]) -> Found:
    items = iter(flat)
    return [list(itertools.islice(items, n)) for n in lengths]


def copied_out(tensors: Sequence[Any], given: Mapping[int, Tensor]) -> list[Any]:
    """Copies on the current stream, of tensors that were allocated on the side stream."""
    if not all(is_plain(x) for x in (*tensors, *given.values()) if x is not None):
        return [x if x is None else x.clone() for x in tensors]
    results = Results(tensors, given)
    return results.copy_into(results.allocate(), given)


def run(
    graph: InnerGraph,
    roots: Sequence[tuple[Any, Tensor]],
    apart: Sequence[bool],
    device: torch.device,
) -> Found:
    """Without a CUDA graph. The engine runs each node on the stream that made it."""
    with recording.on_side_stream(device):
        found = graph.gradients(roots, apart)
    flat = copied_out([*itertools.chain(*found)], dict(enumerate(x for _, x in roots)))
    return regrouped(flat, [len(x) for x in found])


def key_of(given: Given, apart: Sequence[bool]) -> Hashable | None:
    """None if the gradients cannot be copied in. Their layouts pick kernels, as arguments' do."""
    layouts: list[Any] = []
    for x in given:
        if x is not None and not (is_plain(x) and can_copy(x, is_addressed=False)):
            return None
        layouts.append(x if x is None else (layout(x), x.is_conj(), x.is_neg()))
    return tuple(layouts), tuple(apart), kernel_flags()


class BackwardGraph:
    """It only reads the saved tensors, so it can be replayed at any time, and more than once."""

    def __init__(
        self,
        graph: InnerGraph,
        given: Given,
        apart: Sequence[bool],
        forward_pool: Pool,
        has_custom_operators: bool,
    ) -> None:
        def call() -> tuple[dict[int, Tensor], Found]:
            if not self.pool.bytes:
                # The last layers come first, and in a CNN have the smallest tensors. The allocator
                # can split one large segment for them, but could not join theirs for the others.
                size = _FIRST_SEGMENT_TENSORS * forward_pool.largest_saved_bytes
                unwritten(size, torch.uint8, self.pool.device)
            seeds = {i: stand_in(x) for i, x in enumerate(given) if x is not None}
            return seeds, graph.gradients([(graph.roots[i], x) for i, x in seeds.items()], apart)

        self.pool: Pool = recording.pool_for(Purpose.BACKWARD, forward_pool.device)
        self._graph, (seeds, found) = recording.record(call, self.pool, has_custom_operators)
        self._seeds = {i: distinct(borrowed(x)) for i, x in seeds.items()}
        # The gradient of a cast weight is widened on its way out, which saves a pass over it.
        self._narrow = {
            i: borrowed(found[i].pop())
            for i, source in enumerate(graph.sources)
            if source.cast and not apart[i] and found[i]
        }
        self._wide = Allocations([*self._narrow.values()], torch.float32)
        self._lengths = [len(x) for x in found]
        self._results = Results([*itertools.chain(*found)], seeds)

    def replay(self, given: Given, saved_arguments: Sequence[Tensor]) -> Found:
        """It changes nothing before it has allocated all that it needs."""
        wide, memories = self._wide.make(), self._results.allocate()
        for i, seed in self._seeds.items():
            seed.copy_(distinct(given[i]))
        for x in saved_arguments if isinstance(self._graph, PlainGraph) else ():
            x.data_ptr()  # This makes `fuse` finish its deferred work on the tensor.
        self._graph.replay()
        if wide:
            torch._foreach_copy_(wide, [*self._narrow.values()])
        found = regrouped(self._results.copy_into(memories, given), self._lengths)
        for i, x in zip(self._narrow, wide, strict=True):
            found[i].append(x)
        return found
