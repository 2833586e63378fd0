"""Seeded random calls against eager torch: the geometric mean, and the worst."""

import random
import statistics
from collections.abc import Callable
from functools import partial

import torch

import add2
import peers
from cases import Maker
from random_calls import FUNCTIONS, RandomCall, draw_call
from random_cases import Operand, draw_case
from results import Results, Row, argument_parser, with_progress
from single_calls import clocks_on_and_off
from timing import device_clock, memory_limit, race, wall_clock

LARGE_BYTES = 64_000_000
LEAST_SHARE = 0.70


def name_of(case: list[Operand]) -> str:
    return " + ".join(map(str, case))


def measure(case: list[Operand], device: str) -> Row:
    a, b = (operand.make(Maker(device)) for operand in case)
    expected = a + b
    peers.check("add2", add2.add(a, b), expected, exact=True)
    nbytes = a.nbytes + b.nbytes + expected.nbytes
    calls = 3 if nbytes > LARGE_BYTES else 30
    clock = (
        partial(device_clock, calls=calls)
        if device == "cuda"
        else partial(wall_clock, calls=calls, device=device)
    )
    times = race(
        {
            "add2": clock(partial(add2.add, a, b, out=expected)),
            "torch": clock(partial(torch.add, a, b, out=expected)),
        },
        5,
    )
    return Row("case", name_of(case), times, nbytes)


def measure_enabled(call: RandomCall, device: str) -> Row | None:
    """None if add2 leaves the call to torch."""
    operands = [operand.make(Maker(device)) for operand in call.operands]
    work = partial(FUNCTIONS[call.operator], *operands)
    nbytes = sum(x.nbytes for x in (work(), *operands))
    add2.stats(reset=True)
    clocks = clocks_on_and_off(work, device, 3 if nbytes > LARGE_BYTES else 30)
    if not any(counts.taken for counts in add2.stats().values()):
        return None
    return Row("call", str(call), race(clocks, 5), nbytes)


def summary(results: Results) -> str:
    least_speedup = 0.9 if "--enable" in results.command else 0.95
    rows = sorted(results.rows, key=lambda row: row.speedup)
    large = sorted(
        (row for row in rows if row.nbytes > LARGE_BYTES), key=lambda row: row.share(results.limit)
    )
    slow = sum(row.speedup < least_speedup for row in rows)
    low = sum(row.share(results.limit) < LEAST_SHARE for row in large)
    parts = [f"The ten with the least speed-up:\n\n{results.table(rows[:10])}"]
    if large:
        parts.append(
            f"The ten above 64 MB that are furthest from the limit:\n\n{results.table(large[:10])}"
        )
    mean = statistics.geometric_mean(row.speedup for row in rows)
    parts.append(
        f"Geometric mean of {len(rows)} cases: {mean:.2f}x torch. "
        f"Below {least_speedup}x torch: {slow}. "
        f"Of {len(large)} above 64 MB, under {LEAST_SHARE:.2f} of the limit: {low}."
    )
    return "\n\n".join(parts)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument(
        "--largest", type=int, help="log2 of the most elements: 28 on a GPU, 22 on the CPU"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases whose name has this")
    parser.add_argument(
        "--enable", action="store_true", help="all that enable() takes, and not add2.add"
    )
    options = parser.parse_args()

    rng = random.Random(options.seed)
    torch.manual_seed(options.seed)
    largest = options.largest or (28 if options.device == "cuda" else 22)
    drawn: list[tuple[str, Callable[[str], Row | None]]]
    if options.enable:
        calls = [draw_call(rng, largest - 1) for _ in range(options.count)]
        drawn = [(str(x), partial(measure_enabled, x)) for x in calls]
    else:
        cases = [draw_case(rng, 8, largest) for _ in range(options.count)]
        drawn = [(name_of(x), partial(measure, x)) for x in cases]
    drawn = [pair for pair in drawn if options.only in pair[0]]
    if not drawn:
        parser.error("no case matches")
    results = Results.start(options.device, memory_limit(options.device))
    for _, run in with_progress(drawn, (name[:70] for name, _ in drawn)):
        results.rows += filter(None, [run(options.device)])
        if options.device == "cuda" and torch.cuda.memory_reserved() > 32 << 30:
            torch.cuda.empty_cache()  # Each graph had a memory pool of its own.
    results.finish(options.json, summary(results))


if __name__ == "__main__":
    main()
