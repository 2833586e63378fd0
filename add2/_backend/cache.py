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

MAX_GRAPHS = 64  # In a process.
MAX_BYTES = 512 << 20  # On a device, and no more than a sixteenth of what the process may use.
_MAX_RECORDS = 256  # For each of Dynamo's graphs.
_REPLAYS_THAT_PAY = 16  # A graph that is dropped with fewer replays was a loss.
_FREE_LOSSES = 8  # Each further loss doubles the calls that a capture waits for,
_MAX_LOSSES = 16  # up to 256 calls.
_MAX_OVERFLOWS = 2  # The first may have been the fault of other graphs, which are then gone.
_MAX_EXPIRIES = 8  # After so many keys in a row have outlived their tensors, with no replay,
_PAUSE = 128  # this many calls are not even looked up.

_clock = itertools.count(1)


class Record:
    """The history of the calls with one key, and their graph if they have one."""

    def __init__(self, cache: "GraphCache", key: Hashable, storages: Iterable[object]) -> None:
        self.capture: Capture | None = None
        self.calls = self.replays = self.overflows = self.last_call = self.result_bytes = 0
        self.threads: set[int] = set()
        self._cache = weakref.ref(cache)
        # The key holds these storages' addresses, which mean nothing once one of them is freed.
        forget = functools.partial(_forget, self._cache, key)
        self._watches = [weakref.ref(x, forget) for x in storages]

    def count_call(self, result_bytes: int) -> None:
        self.calls, self.last_call, self.result_bytes = self.calls + 1, next(_clock), result_bytes
        self.threads.add(threading.get_ident())

    def count_replay(self) -> None:
        self.replays, self.last_call = self.replays + 1, next(_clock)
        if cache := self._cache():
            cache.expiries = 0
            if self.replays == _REPLAYS_THAT_PAY:
                cache.losses //= 2

    def drop_graph(self) -> None:
        if self.capture and self.replays < _REPLAYS_THAT_PAY and (cache := self._cache()):
            cache.losses = min(cache.losses + 1, _MAX_LOSSES)
        self.capture, self.calls, self.replays = None, 0, 0


_records_with_graphs: weakref.WeakSet[Record] = weakref.WeakSet()


def _forget(cache: "weakref.ref[GraphCache]", key: Hashable, _: object) -> None:
    if (owner := cache()) and (record := owner.records.pop(key, None)):
        owner.expiries += record.calls == 1 and not record.capture
        record.drop_graph()


def graphs() -> list[tuple[Record, Capture]]:
    """The process's graphs, from the one that was used longest ago."""
    with recording.lock:
        pairs = [(x, capture) for x in _records_with_graphs if (capture := x.capture)]
    return sorted(pairs, key=lambda pair: pair[0].last_call)


def drop_graphs(device: torch.device) -> bool:
    """Frees the graphs of a device and their memory. Says whether there were any."""
    with recording.lock:
        records = [record for record, capture in graphs() if capture.device == device]
        for record in records:
            record.drop_graph()
        recording.release_abandoned_memory()
    return bool(records)


def _budget(device: torch.device) -> float:
    memory = torch.cuda.get_device_properties(device).total_memory
    return min(MAX_BYTES, memory * torch.cuda.get_per_process_memory_fraction(device) / 16)


def _bytes(pairs: Sequence[tuple[Record, Capture]], device: torch.device) -> int:
    captures = [capture for _, capture in pairs if capture.device == device]
    pools = {x.pool for x in captures}
    return sum(x.stand_in_bytes for x in captures) + sum(x.bytes for x in pools)


def _make_room(record: Record, needed: int, device: torch.device) -> bool:
    """Drops only graphs that have been idle since the record's last call.

    Otherwise, more shapes than graphs in a cycle would each evict the next one to be used.
    """
    pairs, room = graphs(), _budget(device) - needed
    idle = sum(other.last_call < record.last_call for other, _ in pairs)

    def fits_without(count: int) -> bool:
        return len(pairs) - count < MAX_GRAPHS and _bytes(pairs[count:], device) <= room

    if not fits_without(idle):
        return False
    for other, _ in pairs[: next(filter(fits_without, itertools.count()))]:
        other.drop_graph()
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
            self.records = {k: x for k, x in self.records.copy().items() if x.capture}
        record = self.records[key] = Record(self, key, storages)
        return record

    def is_due(self, record: Record) -> bool:
        return (
            record.calls >= 2 ** max(self.losses - _FREE_LOSSES, 0)
            and record.overflows < _MAX_OVERFLOWS
            # cuDNN's handles and plans belong to a thread, and cannot be made during a capture.
            and threading.get_ident() in record.threads
        )

    def fill(
        self, record: Record, capture: Callable[[], Capture], stand_ins: int, device: torch.device
    ) -> None:
        """Gives the record a graph, if there is room for one with `stand_ins` bytes of copies."""
        if not _make_room(record, stand_ins + record.result_bytes, device):
            return
        others = graphs()  # The garbage collector must not destroy a graph during the capture.
        try:
            record.capture = capture()
            _records_with_graphs.add(record)
            fits = _bytes(graphs(), device) <= _budget(device)
        except torch.OutOfMemoryError:
            fits = False
        del others
        if not fits:  # A pool cannot shrink, so the graphs that share it have to go too.
            record.overflows += 1
            drop_graphs(device)
