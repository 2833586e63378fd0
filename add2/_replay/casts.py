"""Autocast's cache, which makes all uses of a weight in one autocast block share one cast.

Their gradients are then summed in 16 bits, and the sum is widened once. A replay has casts of its
own, so where several calls use a weight, each hands its sum on and only the earliest widens it.

Two uses of the cache cannot be reproduced: a cast that is kept after its weight has changed, and a
cast that is shared with code outside the call. A call that is seen with either is not replayed. If
one first occurs after a replay, it is an error.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from . import engine, recording
from .buffers import are_equal, checksum
from .counters import Reason
from .engine import Node
from .flags import Contexts, autocast_depth

CALLS_WATCHED = 5  # The first calls, at which the values of the weights are compared.
HAS_OLD_CASTS = Reason("its weights change inside an autocast block")
IS_CAST_OUTSIDE = Reason("code outside it uses one of its weights under autocast")

# The latest calls that were not replayed: the sequence numbers of their nodes, and their weights.
_real_calls: deque[tuple[range, set[int]]] = deque(maxlen=4096)
_cast_outside: "weakref.WeakKeyDictionary[engine.Pass, set[int]]" = weakref.WeakKeyDictionary()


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


class _Replay(NamedTuple):
    node: "weakref.ref[Node]"
    dtype: torch.dtype


class Block:
    """The time between two clearings of the cache. Weights are known by their ids."""

    _latest: "Block | None" = None

    def __init__(self) -> None:
        # A cast that only the cache holds tells when the cache is cleared.
        leaf = torch.ones(1, dtype=torch.float32, device="cpu", requires_grad=True)
        cast = _use_under_autocast(leaf, torch.bfloat16)._saved_self
        self._witness = StorageWeakRef(cast.untyped_storage())
        self._versions: dict[int, int] = {}  # Of each weight at its first use.
        self._checksums: dict[int, Tensor] = {}
        self.cached: set[int] = set()  # The weights of calls that went through the cache.
        self._replays: dict[int, tuple[_Replay, ...]] = {}
        self._sums: dict[tuple[int, int], Tensor] = {}  # By backward pass and weight.
        self._used_for_real: set[int] = set()
        self.not_to_replay: set[int] = set()  # Later calls with these must go through the cache.
        self.is_shared = False  # Whether a replay's weight has a second user.

    @classmethod
    def current(cls, device: torch.device) -> "Block | None":
        """None if the cache is off, or does not outlive the call."""
        if not autocast_depth() and not torch.is_autocast_enabled(device.type):
            return None
        if not torch.is_autocast_cache_enabled() or torch.is_inference_mode_enabled():
            return None
        if cls._latest is None or cls._latest._witness.expired():
            cls._latest = cls()
        return cls._latest

    def has_old_casts(self, weights: Sequence[Tensor], reads_values: bool) -> bool:
        """Whether a weight has changed since its first use. The cache ignores that.

        Only the values show a write through `.data`. They take too long to read at every call.
        """
        first = self._versions.setdefault
        changed = [id(x) for x in weights if first(id(x), version := x._version) != version]
        if reads_values and not recording.is_intercepted():
            changed += [id(x) for x in weights if type(x) is nn.Parameter and self._differs(x)]
        if not self.cached.issuperset(changed):
            raise RuntimeError(
                "add2: a weight was changed inside an autocast block, after a replayed call had "
                "used it. Eager mode would go on using its cast of the old weight, which a replay "
                "does not keep. Leave the block before changing weights, or call "
                "torch.clear_autocast_cache() after."
            )
        return bool(changed)

    def _differs(self, weight: Tensor) -> bool:
        first = self._checksums.setdefault(id(weight), now := checksum(weight))
        return first is not now and not are_equal(first, now)

    def add_replay(self, node: Node, weights: Sequence[int], dtype: torch.dtype) -> None:
        replay = (_Replay(weakref.ref(node), dtype),)
        if self._replays.keys().isdisjoint(weights):
            self._replays.update(dict.fromkeys(weights, replay))
        else:
            self.is_shared = True
            self._replays.update({x: self._replays.get(x, ()) + replay for x in weights})

    def cache_input(self, x: Tensor, dtype: torch.dtype) -> None:
        """For a replay's input that is a leaf. A later call uses this cast even if `x` changes."""
        cached_cast(x, dtype)
        self.not_to_replay.add(id(x))

    @contextmanager
    def real_call(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """Around a call that is not replayed, and so uses the cache."""
        keys, first = set(map(id, weights)), torch._C._autograd._get_sequence_nr()
        has_gradients = torch.is_grad_enabled()
        for weight in weights if has_gradients and self._replays else ():
            if (key := id(weight)) in self._replays and key not in self._used_for_real:
                self.is_shared = True
                self._used_for_real.add(key)
                cast = cached_cast(weight, self._replays[key][0].dtype)
                cast.register_prehook(partial(self._divert, key))
        try:
            yield
        finally:
            self.cached |= keys
            if has_gradients:
                self._used_for_real |= keys
                self.not_to_replay |= keys
                _real_calls.append((range(first, torch._C._autograd._get_sequence_nr()), keys))

    def _divert(self, weight: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self.hand_on(weight, None, [x for x in gradients if x is not None]),)

    def hand_on(self, weight: int, node: Node, gradients: list[Tensor]) -> Tensor | None:
        """Adds to the weight's sum. Returns the sum if no replay before `node` is still to run."""
        key = torch._C._current_graph_task_id(), weight
        total = self._sums.pop(key, None)
        for gradient in gradients:
            total = gradient if total is None else total + gradient
        for replay in self._replays[weight] if total is not None else ():
            if (earlier := replay.node()) is None:
                continue
            if earlier is node:
                break
            if torch._C._will_engine_execute_node(earlier):
                self._sums[key] = total  # type: ignore[assignment]
                return None
        return total


def is_cast_outside(running: engine.Pass, weights: Iterable[int]) -> bool:
    """Whether the pass has a use of a weight's cast that belongs to no known call."""
    if not (found := running.casts_of_leaves.keys() & weights):
        return False
    if running not in _cast_outside:
        _cast_outside[running] = _find_cast_outside(running)
    return not found.isdisjoint(_cast_outside[running])


def _find_cast_outside(running: engine.Pass) -> set[int]:
    calls = list(_real_calls)
    forgotten = calls[0][0].start if len(calls) == _real_calls.maxlen else 0
    users = {
        weight: {node._sequence_nr() for x in casts for node, _ in running.uses.get((x, 0), ())}
        for weight, casts in running.casts_of_leaves.items()
    }
    earliest = min(itertools.chain(*users.values()), default=0)
    for span, weights in calls:
        for weight in weights & users.keys() if span.stop > earliest else ():
            users[weight].difference_update(span)
    return {weight for weight, numbers in users.items() if max(numbers, default=-1) >= forgotten}
