"""How many calls were replayed, and why the others were not."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Reason(NamedTuple):
    text: str
    line: str = ""  # "file:number" in the user's code, where one line is to blame.


class NotReplayable(Exception):
    def __init__(self, text: str, line: str = "") -> None:
        super().__init__(text)
        self.reason = Reason(text, line)


WARMING_UP = Reason("it has not been called often enough with these shapes and settings")


@dataclass
class Counts:
    """Of the regions of one class of module, or of the graphs of one compiled function."""

    name: str
    line: str  # Where the class's `forward`, or the function, is defined.
    replayed: int = 0
    backward_replayed: int = 0
    not_replayed: Counter[Reason] = field(default_factory=Counter)
    left_out: int = 0  # Those of them that were handed on to inner regions, or were too small.


_all: dict[tuple[str, str], Counts] = {}


def counts_of(name: str, line: str) -> Counts:
    return _all.setdefault((name, line), Counts(name, line))


def counts() -> list[Counts]:
    """Those that have had a call since the last reset."""
    return [x for x in _all.values() if x.replayed or x.not_replayed]


class Miss(NamedTuple):
    """The calls of one class of module, or of one compiled function, that share a reason."""

    calls: int
    name: str
    reason: str
    line: str  # The line to blame, or else where the `forward` or the function is defined.


def summary(limit: int = 5) -> tuple[float | None, list[Miss]]:
    """The share of calls that were replayed, and the most frequent reasons for the others.

    The share is of the innermost regions that are large enough. It is None if there was no call.
    """
    misses = [
        Miss(calls, x.name, reason.text, reason.line or x.line)
        for x in counts()
        for reason, calls in x.not_replayed.items()
    ]
    replayed = sum(x.replayed for x in counts())
    total = replayed + sum(max(x.not_replayed.total() - x.left_out, 0) for x in counts())
    return replayed / max(total, 1) if counts() else None, sorted(misses, reverse=True)[:limit]


def reset() -> None:
    for x in _all.values():
        x.replayed = x.backward_replayed = x.left_out = 0
        x.not_replayed.clear()
