"""`stats()`: what add2 has done so far, as counts and as one screen of text."""

import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ._extension import C

_SHOWN = 4  # Of each kind of thing that a line lists.
_LABEL_WIDTH, _WIDTH = 16, 100

# The outermost calls of each class of fused module, and the steps of each class of fused optimizer.
fused_calls: Counter[str] = Counter()


class Counts(NamedTuple):
    """Of an operator's calls while it was enabled: those that ran our kernels, and torch's."""

    taken: int
    left: int


class Stats(dict[str, Counts]):
    """The counts of enable(), by operator. It prints as a summary of all that add2 did."""

    summary = ""

    def __repr__(self) -> str:
        return self.summary


def why_left(reason: "C.Reason") -> str:
    return {
        C.Reason.NO_RULE: "add2 has no kernel for it",
        C.Reason.DECLINED: "for these arguments add2 has no faster kernel with the same results",
        C.Reason.ALONE: "there is nothing to fuse it with",
        C.Reason.OVERLAPPING: "its operands overlap",
    }[reason]


def _size(count: float) -> str:
    power = min(max(len(str(int(count))) - 1, 0) // 3, 4)
    return f"{count / 1000**power:,.{min(power, 1)}f} {['bytes', 'kB', 'MB', 'GB', 'TB'][power]}"


def _most_common(counts: Counter[str]) -> str:
    shown = [f"{name} ({count:,})" for name, count in counts.most_common(_SHOWN)]
    return ", ".join(shown) + f" and {len(counts) - _SHOWN} more" * (len(counts) > _SHOWN)


def _enabled(counts: dict[str, Counts]) -> Iterator[str]:
    taken = +Counter({name: x.taken for name, x in counts.items()})
    if calls := sum(map(sum, counts.values())):
        yield f"add2's kernels ran {taken.total():,} of {calls:,} calls" + (
            f": {_most_common(taken)}" if taken else ""
        )


def _left_to_torch(reset: bool) -> Iterator[str]:
    """Those with the largest arguments in all, since their calls are not timed."""
    left = sorted(C.fuse_left_calls(reset), key=lambda x: x[2] * x[3], reverse=True)
    for name, reason, calls, _, line in left[:_SHOWN]:
        yield f"{name} ({calls:,}) {f'at {line}' if line else 'in backward'}: {why_left(reason)}"


def _replayed(reset: bool) -> Iterator[str]:
    counters = sys.modules.get(f"{__package__}._replay.counters")  # Only replay imports it.
    share, misses = counters.summary(_SHOWN) if counters else (None, [])
    if share is not None:
        yield f"{share:.0%} of the calls of repeated blocks. The counts above leave those out"
    for miss in misses:
        yield f"not {miss.name} ({miss.calls:,}) at {miss.line}: {miss.reason}"
    if counters and reset:
        counters.reset()


def _section(label: str, items: Iterable[str]) -> Iterator[str]:
    for item in items:
        indents = label.ljust(_LABEL_WIDTH), " " * (_LABEL_WIDTH + 2)
        yield textwrap.fill(item, _WIDTH, initial_indent=indents[0], subsequent_indent=indents[1])
        label = ""


def _summary(counts: dict[str, Counts], reset: bool) -> Iterator[str]:
    operators, kernels, eager_bytes, moved, sampled, host_bound = C.fuse_totals(reset)
    replayed = list(_replayed(reset))
    yield from _section("enable()", _enabled(counts))
    if fused_calls:
        yield from _section("Fused", [_most_common(fused_calls)])
    if operators:
        traffic = f"{_size(moved)}, where eager would have moved {_size(eager_bytes)}"
        saved = f" ({1 - moved / eager_bytes:.0%} saved)" if moved < eager_bytes else ""
        yield from _section("Kernels", [f"{kernels:,} for {operators:,} of eager's operators"])
        yield from _section("Memory traffic", [traffic + saved])
    yield from _section("Left to torch", _left_to_torch(reset))
    yield from _section("Replayed", replayed)
    if not replayed and 2 * host_bound > sampled:
        yield "The GPU was waiting for the host. Try --replay, or add2.fuse(model, replay=True)."
    if reset:
        fused_calls.clear()


def stats(*, reset: bool = False) -> Stats:
    """Maps each operator of enable() to how many of its calls add2 has taken, and left to torch.

    Printing the result also shows what was fused and replayed. With `reset`, all counts start again
    from zero.
    """
    made = Stats({name: Counts(*pair) for name, pair in C.enable_counts(reset).items()})
    made.summary = "\n".join(["What add2 did:", *(list(_summary(made, reset)) or ["nothing yet"])])
    return made
