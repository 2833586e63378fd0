"""Autocast's cache, which makes all uses of a weight in one autocast block share one cast.

Their gradients are then summed in 16 bits, and the sum is widened once. A replay has casts of its
own, so where several calls use a weight, each hands its sum on and only the earliest widens it.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from . import engine, recording
from .counters import Reason
from .engine import Node
from .flags import Contexts, autocast_depth

HAS_OLD_CASTS = Reason("its weights change inside an autocast block")


def is_cacheable(x: Tensor) -> bool:
    return x.is_leaf and not x._is_view()


def may_be_cached(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.requires_grad and is_cacheable(x)


def _use_under_autocast(x: Tensor, dtype: torch.dtype) -> Node:
    """torch has no way to look into the cache, but `prelu` casts a tensor of any shape."""
    contexts = Contexts()
    try:
        torch.set_autocast_enabled(x.device.type, True)
        torch.set_autocast_dtype(x.device.type, dtype)
        no_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
        with torch.enable_grad(), recording.unfused(), no_hooks:
            return torch.prelu(x, torch.ones(1, dtype=dtype, device=x.device)).grad_fn
    finally:
        contexts.restore()


def cached_cast(x: Tensor, dtype: torch.dtype) -> Node:
    """The node of the cast that the cache has for `x`, or gets now."""
    return _use_under_autocast(x, dtype).next_functions[0][0]


@dataclass
class _Replays:
    """Those that have cast one weight."""

    weight: "weakref.ref[Tensor]"
    dtype: torch.dtype
    nodes: list["weakref.ref[Node]"] = field(default_factory=list)
    is_joined: bool = False  # Whether the cache's own cast hands its gradient on to them.


class Block:
    """The time between two clearings of the cache. Weights are known by their ids."""

    _latest: "Block | None" = None

    def __init__(self) -> None:
        # A cast that only the cache holds tells when the cache is cleared.
        leaf = torch.ones(1, dtype=torch.float32, device="cpu", requires_grad=True)
        cast = _use_under_autocast(leaf, torch.bfloat16)._saved_self
        self._witness = StorageWeakRef(cast.untyped_storage())
        self._replays: dict[int, _Replays] = {}
        self._sums: dict[tuple[int, int], Tensor] = {}  # By backward pass and weight.
        self._versions: dict[int, int] = {}  # By caller, the sum of its weights' versions.
        self.used_for_real: set[int] = set()  # No later call with these may be replayed.
        self.spans: list[range] = []  # The sequence numbers of the nodes of graphs that ran fused.
        self.is_shared = False  # Whether a replay's weight has a second user.

    @classmethod
    def current(cls, device: torch.device) -> "Block | None":
        """None if the cache does not outlive the call, or no gradient depends on it."""
        if not torch.is_grad_enabled() or not torch.is_autocast_cache_enabled():
            return None
        if not torch.is_autocast_enabled(device.type) and not autocast_depth():
            return None
        if cls._latest is None or cls._latest._witness.expired():
            cls._latest = cls()
        return cls._latest

    def has_old_casts(self, caller: object, weights: Iterable[Tensor]) -> bool:
        """Whether a weight has changed since the caller's first call. The cache ignores that."""
        versions = sum([x._version for x in weights])
        return self._versions.setdefault(id(caller), versions) != versions

    def add_replay(self, node: Node, weights: Iterable[tuple[Tensor, torch.dtype]]) -> None:
        reference = weakref.ref(node)
        for weight, dtype in weights:
            replays = self._replays.get(id(weight))
            if replays and replays.weight() is weight:
                self.is_shared = True
                replays.nodes.append(reference)
            else:
                self._replays[id(weight)] = _Replays(weakref.ref(weight), dtype, [reference])

    @contextmanager
    def real_call(self, weights: set[int]) -> Iterator[None]:
        """Around a call that is not replayed, and so uses the cache."""
        for key in weights & self._replays.keys():
            replays = self._replays[key]
            if not replays.is_joined and (weight := replays.weight()) is not None:
                replays.is_joined = self.is_shared = True
                self.used_for_real.add(key)
                cached_cast(weight, replays.dtype).register_prehook(partial(self._divert, key))
        try:
            yield
        finally:
            self.used_for_real |= weights

    def _divert(self, weight: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self.hand_on(weight, None, [x for x in gradients if x is not None]),)

    def hand_on(self, weight: int, node: Node, gradients: list[Tensor]) -> Tensor | None:
        """Adds to the weight's sum. Returns the sum if no replay before `node` is still to run."""
        key = torch._C._current_graph_task_id(), weight
        total = self._sums.pop(key, None)
        for gradient in gradients:
            total = gradient if total is None else total + gradient
        for reference in self._replays[weight].nodes if total is not None else ():
            if (earlier := reference()) is None:
                continue
            if earlier is node:
                break
            if torch._C._will_engine_execute_node(earlier):
                self._sums[key] = total  # type: ignore[assignment]
                return None
        return total

    def is_used_by_others(self, running: engine.Pass, span: range, weights: set[int]) -> bool:
        """Whether unknown code shares a cast of one of the weights with the nodes of that span."""
        for (cast, _), uses in running.uses.items():
            if cast is None or not is_cast(cast):
                continue
            weight = getattr(cast.next_functions[0][0], "variable", None)
            users = [node._sequence_nr() for node, _ in uses] if id(weight) in weights else []
            is_known = all(any(x in other for other in self.spans) for x in users)
            if not is_known and any(x in span for x in users):
                return True
        return False


def is_cast(node: Node) -> bool:
    return node.name() == "ToCopyBackward0"
