"""`stats()`: what add2 has done so far, as counts and as one screen of text."""

import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ._enable import is_verifying
from ._extension import C

_SHOWN = 4  # Of each kind of thing that a line lists.
_LABEL_WIDTH, _WIDTH = 16, 100

# By class name, the outermost calls of fused modules and the steps of fused optimizers.
model_calls: Counter[str] = Counter()
optimizer_steps: Counter[str] = Counter()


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


def _calls(count: int, noun: str = "call") -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _listed(counts: Sequence[tuple[str, int]], noun: str = "call") -> Iterator[str]:
    shown = [f"{name} ({_calls(count, noun)})" for name, count in counts[:_SHOWN]]
    if counts:
        yield ", ".join(shown) + f" and {len(counts) - _SHOWN} more" * (len(counts) > _SHOWN)


def _enabled(counts: dict[str, Counts]) -> Iterator[str]:
    taken = +Counter({name: x.taken for name, x in counts.items()})
    if calls := sum(map(sum, counts.values())):
        yield f"add2's kernels ran {taken.total():,} of {_calls(calls)}"
        yield from _listed(taken.most_common())


def _kernels(totals: "C.Totals") -> Iterator[str]:
    yield f"{totals.kernels + totals.fallbacks:,}, where eager mode launches {totals.operators:,}"
    if totals.fallbacks:
        yield f"{totals.fallbacks:,} of them were torch's, for lone operators or missing kernels"


def _traffic(totals: "C.Totals") -> Iterator[str]:
    moved, eager = totals.bytes, totals.eager_bytes
    saved = f" ({1 - moved / eager:.0%} saved)" if moved < eager else ""
    yield f"{_size(moved)}, where eager mode moves {_size(eager)}{saved}"


def _left_to_torch(reset: bool) -> Iterator[str]:
    """Those with the largest arguments in all, since their calls are not timed."""
    left = sorted(C.fuse_left_calls(reset), key=lambda x: x[3], reverse=True)
    for name, reason, calls, _, line in left[:_SHOWN]:
        place = f"e.g. at {line}" if line else "in backward"
        yield f"{name} ({_calls(calls)}, {place}): {why_left(reason)}"


def _replay(reset: bool) -> Iterator[str]:
    counters = sys.modules.get(f"{__package__}._replay.counters")  # Only replay imports it.
    share, misses = counters.summary(_SHOWN) if counters else (None, [])
    if counters and reset:
        counters.reset()
    if share is not None:
        aside = ", and are not in the counts above" * (share > 0)
        yield from _section(
            "Replayed", [f"{share:.0%} of the blocks' calls ran as CUDA graphs{aside}"]
        )
    lines = (
        f"{x.name} ({_calls(x.calls)}{x.line and ', at ' + Path(x.line).name}): {x.reason}"
        for x in misses
    )
    yield from _section("Not replayed", lines)


def _section(label: str, items: Iterable[str]) -> Iterator[str]:
    for item in items:
        indents = label.ljust(_LABEL_WIDTH), " " * (_LABEL_WIDTH + 2)
        yield textwrap.fill(item, _WIDTH, initial_indent=indents[0], subsequent_indent=indents[1])
        label = ""


def _summary(counts: dict[str, Counts], reset: bool) -> Iterator[str]:
    totals, verified = C.fuse_totals(reset), C.passed_comparisons(reset)
    yield from _section("enable()", _enabled(counts))
    # In the order of their first calls, a model comes before the parts that a checkpoint calls.
    yield from _section("Models", _listed(list(model_calls.items())))
    yield from _section("Optimizers", _listed(list(optimizer_steps.items()), "step"))
    if totals.operators:
        yield from _section("Kernels", _kernels(totals))
        yield from _section("Memory traffic", _traffic(totals))
    yield from _section("Left to torch", _left_to_torch(reset))
    yield from (replay := list(_replay(reset)))
    if verified:
        yield from _section("Verified", [f"{_calls(verified, 'comparison')} with torch passed"])
    elif is_verifying():
        yield from _section("Verified", ["nothing, because no kernel of add2's ran beside torch's"])
    if not replay and 2 * totals.host_bound_calls > totals.sampled_calls:
        yield "The GPU was waiting for Python. Try --replay, or add2.fuse(model, replay=True)."
    if reset:
        model_calls.clear()
        optimizer_steps.clear()


def stats(*, reset: bool = False) -> Stats:
    """Maps each operator of enable() to how many of its calls add2 has taken, and left to torch.

    Printing the result also shows what was fused and replayed. With `reset`, all counts start again
    from zero.
    """
    made = Stats({name: Counts(*pair) for name, pair in C.enable_counts(reset).items()})
    made.summary = "\n".join(["What add2 did:", *(list(_summary(made, reset)) or ["nothing yet"])])
    return made
