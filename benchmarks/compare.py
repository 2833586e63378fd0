"""add2 against eager torch: the cost of a call, every kind of layout, and the fused operators."""

import dataclasses
from functools import partial
from pathlib import Path

import torch

import cases
import peers
from contests import (
    Contest,
    Setting,
    between_kernels,
    call_contests,
    gated_add_training,
    list_contests,
    throughput,
)
from results import Goal, Results, argument_parser, with_progress
from timing import memory_limit

LEGEND = """\
Tensors are bf16 unless a row names another dtype. "naive" is the kernel of the usual tutorials.
"speed-up" is torch's time divided by add2's. "of the limit" is add2's share of the memory bandwidth
that a large torch.add reaches, which a call can exceed if its tensors fit in the cache.
These are single operators. To time complete training steps, run benchmarks/jobs.py."""


def all_contests(device: str) -> list[Contest]:
    gpu = device == "cuda"
    tables = {
        "layouts": cases.GPU_CASES if gpu else cases.CPU_CASES,
        "fused": cases.GPU_FUSED_CASES if gpu else cases.CPU_FUSED_CASES,
    }
    return [
        *call_contests(device),
        *(
            Contest(group, case.name, case.goal, partial(throughput, case))
            for group, table in tables.items()
            for case in table
        ),
        *(
            [
                Contest(
                    "fused",
                    "r + g * u, forward and backward",
                    Goal(1.8, "torch"),
                    gated_add_training,
                )
            ]
            if gpu
            else []
        ),
        *list_contests(device),
        *(
            Contest(
                "neg, add, neg",
                f"{size} MB a tensor{suffix}",
                Goal(1, "torch"),
                partial(between_kernels, size, dtype),
            )
            for dtype, suffix in ((torch.float32, ", fp32"), (torch.bfloat16, ""))
            for size in ((1, 4, 16, 32, 64, 256) if gpu else ())
        ),
    ]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--cases", nargs="+", metavar="TEXT", help="only those whose group or name has one of these"
    )
    parser.add_argument("--list", action="store_true", help="print the cases and stop")
    parser.add_argument(
        "--peers", nargs="+", choices=peers.OPTIONAL, default=[], help="time these too"
    )
    parser.add_argument(
        "--plot", type=Path, help="draw the layouts into this image; needs matplotlib"
    )
    parser.add_argument("--goals", action="store_true", help="show whether add2 meets its goals")
    options = parser.parse_args()

    named = {
        f"{contest.group}: {contest.case}": contest for contest in all_contests(options.device)
    }
    chosen = [
        name
        for name in named
        if any(text.lower() in name.lower() for text in options.cases or [""])
    ]
    if options.list:
        print("\n".join(chosen))
        return
    if not chosen:
        parser.error("no case matches; --list prints them")
    if options.plot:
        try:
            from plot import plot_calls
        except ImportError as error:
            parser.error(f"--plot needs matplotlib: {error}")

    setting = Setting(options.device, peers.available(options.peers, options.device))
    results = Results.start(options.device, memory_limit(options.device))
    results.rows += [named[name].run(setting) for name in with_progress(chosen, chosen)]
    if not options.goals:
        results.rows = [dataclasses.replace(row, goal=None) for row in results.rows]
    results.finish(options.json, f"{results.tables()}\n\n{LEGEND}")
    if options.plot:
        plot_calls(results, options.plot)


if __name__ == "__main__":
    main()
