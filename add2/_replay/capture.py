"""One CUDA graph of a call, with the copies that make it behave as the call does.

A graph's kernels use fixed addresses. An argument is either used where it lies, or copied into a
stand-in with the same strides and alignment. Results are copied out of the graph's memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import recording
from .buffers import Results, address, borrowed, distinct, stand_in
from .cudart import PlainGraph
from .flags import Contexts
from .recording import Pool
from .traced import TracedGraph

_MAX_REHEARSED_WRITE_BYTES = 16 << 20


def can_rehearse(traced: TracedGraph, args: Sequence[Any]) -> bool:
    """Whether the call can run on copies of what it writes, and leave no trace."""
    effects = traced.effects
    return (
        not effects.has_custom_operators  # They may have a state of their own.
        and effects.written.isdisjoint(effects.addressed)
        and sum(args[i].nbytes for i in effects.written) <= _MAX_REHEARSED_WRITE_BYTES
        and recording.is_only_thread()  # The generator is to be rewound.
    )


class Capture:
    """Of a call that makes no autograd graph. Between replays it keeps nothing in its pool."""

    trains = False

    def __init__(
        self, traced: TracedGraph, args: Sequence[Any], copied: Sequence[int], pool: Pool
    ) -> None:
        """Capturing changes no tensor of the program's. If it raises, the process is as it was."""
        self.pool, self.device, self._traced = pool, pool.device, traced
        effects = traced.effects
        shapes = self.trains, *(args[i].shape for i in traced.transient)
        if shapes not in traced.rehearsed and can_rehearse(traced, args):
            self._rehearse(args, copied)
            traced.rehearsed.add(shapes)

        def call() -> tuple[list[Any], Any]:
            own = self._arguments(args, copied)
            versions.update((i, x._version) for i, x in self._versioned_of(own).items())
            return own, self._run(own)

        versions: dict[int, int] = {}
        self._graph, (own, results) = recording.record(call, pool, effects.has_custom_operators)
        tensors = {i: own[i] for i in traced.tensors}
        # A replay advances the version counters that the call advances, and no others.
        self._versioned = [i for i, before in versions.items() if own[i]._version != before]
        written = effects.written.union(self._versioned)
        self._stand_ins = {i: distinct(borrowed(own[i])) for i in copied}
        self._copied_back = [i for i in copied if i in written]
        # The memory that a copied argument must not share. These tensors are used where they lie.
        exposed = (tensors.keys() if self._copied_back else written) - set(copied)
        self._exposed = {address(args[i]) for i in exposed}
        self.results = Results(results, tensors)
        self._finish(tensors, results)

    def _arguments(self, args: Sequence[Any], copied: Sequence[int]) -> list[Any]:
        """The program's own tensors have hooks, version counters and another stream's nodes."""
        own = list(args)
        for i in self._traced.tensors:
            x = args[i]
            if i in copied or not x.is_inference():
                with torch.inference_mode(False):
                    own[i] = stand_in(x) if i in copied else x.data
                    # Even without gradients, `requires_grad` decides how matmul folds a batch.
                    own[i] = self._like(own[i].requires_grad_(x.requires_grad), x)
        return own

    def _versioned_of(self, own: Sequence[Any]) -> dict[int, Tensor]:
        return {i: own[i] for i in self._traced.tensors if not own[i].is_inference()}

    # A capture that trains overrides the next six.

    def _rehearse(self, args: Sequence[Any], copied: Sequence[int]) -> None:
        """Runs the call on copies, just as it will be captured."""
        copies = sorted(self._traced.effects.written.union(copied))

        def call() -> None:
            own = self._arguments(args, copies)
            for i in copies:
                distinct(own[i].data).copy_(distinct(args[i].detach()))
            self._run(own)

        random_state = recording.random_state(self.device)
        try:
            with recording.on_side_stream(self.device):
                recording.rehearse(call)
        finally:
            recording.set_random_state(self.device, random_state)

    def _like(self, own: Tensor, original: Tensor) -> Tensor:
        return own

    def _run(self, own: list[Any]) -> Any:
        with Contexts():
            return recording.run_alone(self._traced.run, own)

    def _finish(self, own: dict[int, Tensor], results: Sequence[Any]) -> None:
        pass

    def pools(self) -> set[Pool]:
        return {self.pool}

    def is_free(self) -> bool:
        return True

    def can_take(self, args: Sequence[Any]) -> bool:
        """Not if it writes, and a tensor that is copied shares its memory with another."""
        if not self._exposed and not self._copied_back:
            return True
        copied = {address(args[i]) for i in self._stand_ins}
        are_apart = len(copied) == len(self._stand_ins) or not self._copied_back
        return are_apart and copied.isdisjoint(self._exposed)

    def replay(self, args: Sequence[Any], memories: list[Tensor]) -> Sequence[Any]:
        with torch.no_grad(), recording.unrecorded():
            return self.launch(args, memories)

    def launch(self, args: Sequence[Any], memories: list[Tensor]) -> list[Any]:
        """Gradients must be off."""
        for i, own in self._stand_ins.items():
            own.copy_(distinct(args[i]))
        if isinstance(self._graph, PlainGraph):
            for i in self._traced.tensors:
                args[i].data_ptr()  # This makes `fuse` finish its deferred work on the tensor.
        self._graph.replay()
        for i in self._copied_back:
            with torch.inference_mode():  # The argument may be an inference tensor.
                distinct(args[i].data).copy_(self._stand_ins[i])
        if self._versioned:
            torch.autograd.graph.increment_version([args[i] for i in self._versioned])
        return self.results.copy_into(memories, args)
