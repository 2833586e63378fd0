"""Optimizers, dropout, sums over rows and batch norm under add2.fuse, beside eager."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import SGD, AdamW, Optimizer

import add2
from contests import gpt2_shapes
from results import Goal, Results, Row, argument_parser, with_progress
from rows import timed
from timing import Clock, Work, memory_limit, race

# A fused function reaches its steady state at its third call.
FIRST_CALLS = 3

# About 20 ms, in which even a slow host queues a whole step.
QUEUEING_CYCLES = 40_000_000

# With the passes over the weights that each needs at least.
OPTIMIZERS: dict[str, tuple[Callable[[list[Tensor]], Optimizer], int]] = {
    "AdamW": (AdamW, 7),
    "SGD with momentum": (partial(SGD, momentum=0.9), 5),
}

# How many of ResNet-50's 53 batch norms have each number of channels and side of the image.
RESNET_50 = {
    (64, 112): 1,
    (64, 56): 6,
    (128, 56): 1,
    (256, 56): 4,
    (128, 28): 7,
    (256, 28): 1,
    (512, 28): 5,
    (256, 14): 11,
    (512, 14): 1,
    (1024, 14): 7,
    (512, 7): 5,
    (2048, 7): 4,
}
BATCH = 64
LAYOUTS = {
    "channels last": (torch.channels_last, Goal(0.7)),
    "contiguous": (torch.contiguous_format, Goal(0.6)),
}


def bf16(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def require_same_bits(case: str, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for got, wanted in zip(actual, expected, strict=True):
        if not torch.equal(*(x.detach().flatten().view(torch.uint8) for x in (got, wanted))):
            raise SystemExit(f"add2.fuse gave a wrong result for {case}")


def queued_clock(work: Work) -> Clock:
    """The GPU's time for work that cannot be captured, as a stock AdamW's step cannot.

    The GPU sleeps while the host queues the work, so that it never waits for the host.
    """

    def read() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(QUEUEING_CYCLES)
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    return read


def host_clock(work: Work) -> Clock:
    """The time until the call returns. The GPU starts idle, so that no launch waits for it."""

    def read() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) * 1e6

    return read


def optimizer_rows(name: str) -> list[Row]:
    make, passes = OPTIMIZERS[name]
    ours = [torch.randn(x, device="cuda", requires_grad=True) for x in gpt2_shapes()]
    theirs = [x.detach().clone().requires_grad_() for x in ours]
    for x, y in zip(ours, theirs, strict=True):
        x.grad = y.grad = torch.randn_like(x)
    steps: dict[str, Work] = {"add2": add2.fuse(make(ours)).step, "torch": make(theirs).step}
    for _ in range(1 + FIRST_CALLS):  # The first step only sets up the state.
        for step in steps.values():
            step()
    on_gpu = race({x: queued_clock(step) for x, step in steps.items()}, 7)
    on_host = race({x: host_clock(step) for x, step in steps.items()}, 31)
    require_same_bits(name, ours, theirs)  # Both have taken equally many steps.
    nbytes = passes * sum(x.nbytes for x in ours)
    return [
        Row("a step on GPT-2", f"{name}, as {passes} passes", on_gpu, nbytes, Goal(0.9)),
        Row("the host's time for it", name, on_host, goal=Goal(1, "torch")),
    ]


def checked_times(
    case: str, function: Callable[..., Tensor], *operands: Tensor
) -> dict[str, float]:
    works: dict[str, Work] = {}
    results = []
    for name, form in (("add2", add2.fuse(function)), ("torch", function)):
        own = [x.clone() for x in operands]  # Batch norm writes to its running statistics.
        torch.manual_seed(0)
        results.append([*(form(*own) for _ in range(FIRST_CALLS)), *own])
        works[name] = partial(form, *own)
    require_same_bits(case, *results)
    return timed(works)


def dropout_rows() -> list[Row]:
    def function(x: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return residual + F.dropout(x + bias, 0.1)

    case, x = "bias, dropout and residual sum", bf16(16384, 4096)
    times = checked_times(case, function, x, bf16(4096), bf16(*x.shape))
    return [Row("forward", case, times, 3 * x.nbytes, Goal(0.85))]


def sum_rows() -> list[Row]:
    rows = []
    for shape in ((16384, 4096), (65536, 1024), (802816, 96)):  # Each is too large for the cache.
        case, x = "a sum over rows, {:,} x {:,}".format(*shape), bf16(*shape)
        times = checked_times(case, lambda x: x.sum(0), x)
        rows.append(Row("forward", case, times, x.nbytes, Goal(0.85)))
    return rows


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return F.relu(F.batch_norm(x, mean, variance, weight, bias, training=True))


def batch_norm_rows(layout: str) -> list[Row]:
    """In bf16 with fp32 parameters, as under autocast. It counts as two reads and a write."""
    (memory_format, goal), group = LAYOUTS[layout], f"batch norm with ReLU, {layout}"
    rows, whole = [], Row(group, "all of ResNet-50's", {"add2": 0, "torch": 0}, goal=goal)
    for (channels, side), count in RESNET_50.items():
        x = bf16(BATCH, channels, side, side).contiguous(memory_format=memory_format)
        case, vectors = " x ".join(map(str, x.shape)), torch.rand(4, channels, device="cuda")
        times = checked_times(f"{group}, {case}", batch_norm, x, *vectors)
        rows.append(Row(group, case, times, 3 * x.nbytes, note=f"{count} of the 53"))
        whole.nbytes += count * rows[-1].nbytes
        for name, microseconds in times.items():
            whole.microseconds[name] += count * microseconds
    return [*rows, whole]


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    if options.device != "cuda":
        raise SystemExit("on the CPU, these operators are torch's")
    parts: dict[str, Callable[[], list[Row]]] = {
        **{name: partial(optimizer_rows, name) for name in OPTIMIZERS},
        "dropout": dropout_rows,
        "sums": sum_rows,
        **{f"batch norm, {name}": partial(batch_norm_rows, name) for name in LAYOUTS},
    }
    results = Results.start("cuda", memory_limit("cuda"))
    for part in with_progress(list(parts.values()), parts):
        results.rows += part()
    results.finish(options.json)


if __name__ == "__main__":
    main()
