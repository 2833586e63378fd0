"""Which calls are worth a CUDA graph, and which graphs give way when there are too many.

A capture takes as long as several calls and holds memory, so it pays only for a call that is
repeated often and that is small enough to wait for the host.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch

from . import recording
from .capture import Capture

MAX_GRAPHS = 1024  # In a process, of each kind: with gradients and without.
MAX_BYTES = 512 << 20  # On a device, for the graphs without gradients.
_INFERENCE_SHARE, _TRAINING_SHARE = 1 / 16, 1 / 3  # Of the memory that the process may use.
_SAFETY_FACTOR = 2  # For what a step needs outside the regions.
_MAX_CAPTURES = 32  # Of one call, which needs one for each time that it awaits a backward pass.
_MAX_RECORDS = 256  # For each of Dynamo's graphs.
_REPLAYS_THAT_PAY = 16  # A graph that is dropped with fewer replays was a loss.
_FREE_LOSSES = 8  # Each further loss doubles the calls that a capture waits for,
_MAX_LOSSES = 16  # up to 256 calls.
_MAX_OVERFLOWS = 2  # The first may have been the fault of other graphs, which are then gone.
_MAX_EXPIRIES = 8  # After so many keys in a row have outlived their tensors, with no replay,
_PAUSE = 128  # this many calls are not even looked up.

_clock = itertools.count(1)
_training_limits: dict[torch.device, float] = {}  # Lowered each time that memory runs out.


class Record:
    """The history of the calls with one key, and their graphs."""

    def __init__(self, cache: "GraphCache", key: Hashable, storages: Iterable[object]) -> None:
        self.captures: list[Capture] = []
        self.trains = self.has_backward = self.lacks_room = False
        self.has_kernels = False  # Whether the last call needed nothing to be compiled.
        self.calls = self.replays = self.overflows = self.last_call = self.needed_bytes = 0
        self.doubts: set[int] = set()  # The backward passes that showed a reason against a capture.
        self.threads: set[int] = set()
        self._cache = weakref.ref(cache)
        # The key holds these storages' addresses, which mean nothing once one of them is freed.
        forget = functools.partial(_forget, self._cache, key)
        self._watches = [weakref.ref(x, forget) for x in storages]

    def free_capture(self) -> Capture | None:
        return next((x for x in self.captures if x.is_free()), None)

    def count_call(self) -> None:
        self.calls, self.last_call = self.calls + 1, next(_clock)
        self.threads.add(threading.get_ident())

    def count_replay(self) -> None:
        self.replays, self.last_call = self.replays + 1, next(_clock)
        if cache := self._cache():
            cache.expiries = 0
            if self.replays == _REPLAYS_THAT_PAY:
                cache.losses //= 2

    def drop_graphs(self) -> None:
        if self.captures and self.replays < _REPLAYS_THAT_PAY and (cache := self._cache()):
            cache.losses = min(cache.losses + 1, _MAX_LOSSES)
        self.captures, self.calls, self.replays = [], 0, 0


_records_with_graphs: weakref.WeakSet[Record] = weakref.WeakSet()


def _forget(cache: "weakref.ref[GraphCache]", key: Hashable, _: object) -> None:
    if (owner := cache()) and (record := owner.records.pop(key, None)):
        owner.expiries += record.calls == 1 and not record.captures
        record.drop_graphs()


def records() -> list[Record]:
    """Those that have graphs, from the one that was used longest ago."""
    with recording.lock:
        return sorted((x for x in _records_with_graphs if x.captures), key=lambda x: x.last_call)


def _drop_graphs(device: torch.device, kinds: Sequence[bool] = (False, True)) -> bool:
    """Frees the graphs of a device and their memory. Says whether there were any.

    A graph that awaits its backward pass is freed after that.
    """
    with recording.lock:
        found = [x for x in records() if x.trains in kinds and x.captures[0].device == device]
        for record in found:
            record.drop_graphs()
        recording.release_cached_memory()
    return bool(found)


def run_out_of_memory(device: torch.device) -> bool:
    """Drops the graphs, and says whether there were any. Training gets half as much hereafter."""
    if held := held_bytes([x for x in records() if x.trains], device):
        _training_limits[device] = held / 2
    return _drop_graphs(device)


def make_room_for_eager(device: torch.device, relative_size: float) -> None:
    """Before a call that is not replayed, and so cannot use the memory of the graphs that it skips.

    An error from a lack of memory would come in the midst of the user's code, too late to retry.
    `relative_size` is that of the call's inputs, over those of the calls that are replayed.
    """
    pools = {x.pool for record in records() if record.trains for x in record.captures}
    idle = sum(x.bytes for x in pools if x.device == device and not x.pending)
    needed = idle * relative_size * _SAFETY_FACTOR
    if needed and recording.available_bytes(device) < needed:
        run_out_of_memory(device)


def _budget(trains: bool, device: torch.device) -> float:
    memory = recording.usable_bytes(device)
    if trains:
        return min(_training_limits.get(device, memory), memory * _TRAINING_SHARE)
    return min(MAX_BYTES, memory * _INFERENCE_SHARE)


def held_bytes(holders: Sequence[Record], device: torch.device) -> int:
    pools = {pool for record in holders for x in record.captures for pool in x.pools()}
    return sum(x.bytes for x in pools if x.device == device)


def _make_room(record: Record, needed: int, device: torch.device) -> bool:
    """Drops only graphs that have been idle since the record's last call.

    Otherwise, more shapes than graphs in a cycle would each evict the next one to be used.
    """
    others = [x for x in records() if x.trains == record.trains]
    room = _budget(record.trains, device) - needed
    idle = sum(x.last_call < record.last_call for x in others)

    def fits_without(count: int) -> bool:
        rest = others[count:]
        return sum(len(x.captures) for x in rest) < MAX_GRAPHS and held_bytes(rest, device) <= room

    if not fits_without(idle):
        return False
    for other in others[: next(filter(fits_without, itertools.count()))]:
        other.drop_graphs()
    return True


class GraphCache:
    """The records of one of Dynamo's graphs. Only `skips_call` needs no `recording.lock`."""

    def __init__(self) -> None:
        self.records: dict[Hashable, Record] = {}
        self.losses = self.expiries = self._pause = 0

    def skips_call(self) -> bool:
        """A buffer that each call assigns anew gives each call a new key, which takes time."""
        if self.expiries >= _MAX_EXPIRIES:
            self.expiries, self._pause = 0, _PAUSE
        self._pause = max(self._pause - 1, 0)
        return self._pause > 0

    def add(self, key: Hashable, storages: Iterable[object]) -> Record:
        if len(self.records) >= _MAX_RECORDS:
            self.records = {k: x for k, x in self.records.copy().items() if x.captures}
        record = self.records[key] = Record(self, key, storages)
        return record

    def is_due(self, record: Record) -> bool:
        return (
            record.calls >= 2 ** max(self.losses - _FREE_LOSSES, 0)
            and (record.has_backward or not record.trains)
            and len(record.captures) < _MAX_CAPTURES
            and record.overflows < _MAX_OVERFLOWS
            # cuDNN's handles and plans belong to a thread, and cannot be made during a capture.
            and threading.get_ident() in record.threads
        )

    def fill(
        self, record: Record, capture: Callable[[], Capture], stand_ins: int, device: torch.device
    ) -> Capture | None:
        """Gives the record a graph, if there is room for one with `stand_ins` bytes of copies."""
        record.lacks_room = True
        if not _make_room(record, stand_ins + record.needed_bytes, device):
            record.calls = -_PAUSE if record.trains else record.calls
            return None
        try:
            record.captures.append(capture())
        except torch.OutOfMemoryError:
            pass
        else:
            record.calls = 0
            _records_with_graphs.add(record)
            # Without gradients, nothing tells beforehand how large the intermediates are.
            others = [x for x in records() if not x.trains]
            if record.trains or held_bytes(others, device) <= _budget(False, device):
                record.lacks_room = False
                return record.captures[-1]
            record.overflows += 1  # A pool cannot shrink, so the graphs that share it go too.
            _drop_graphs(device, kinds=[False])
            return None
        record.overflows += 1
        run_out_of_memory(device)
        return None
