"""Chains of torch operators under add2.fuse, beside eager and torch.compile."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import add2
from cases import Maker
from contests import gpt2_shapes
from results import Goal, Results, Row, argument_parser, with_progress
from timing import (
    Work,
    device_clock,
    first_use,
    forward_and_backward,
    memory_limit,
    peak_megabytes,
    race,
    wall_clock,
)


def modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return x * (1 + scale) + shift


def rotate_halves(q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = q.chunk(2, -1)
    return q * cos + torch.cat((-b, a), -1) * sin


def rotate_pairs(q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return q * cos + torch.stack((-q[..., 1::2], q[..., ::2]), -1).flatten(-2) * sin


def tanh_gelu(x: Tensor) -> Tensor:
    return (
        0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))
    )


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def adamw(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, rate: float, step: int
) -> None:
    mean.lerp_(grad, 0.1)
    square.mul_(0.999).addcmul_(grad, grad, value=0.001)
    scale = (square.sqrt() / math.sqrt(1 - 0.999**step)).add_(1e-8)
    weight.mul_(1 - rate * 0.01).addcdiv_(mean, scale, value=-rate / (1 - 0.9**step))


def learned(new: Maker, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [new(*shape).requires_grad_() for shape in shapes]


def heads(new: Maker) -> list[Tensor]:
    return [*learned(new, (16, 32, 1024, 128)), new(1024, 128), new(1024, 128)]


ROWS, AT_LIMIT = (16384, 4096), Goal(0.88)
CHAINS: dict[str, tuple[Callable[..., Tensor], Callable[[Maker], list[Tensor]], Goal]] = {
    "modulation": (
        modulate,
        lambda new: learned(new, (8, 2048, 4096), *[(8, 1, 4096)] * 2),
        AT_LIMIT,
    ),
    "rotary embedding, halves": (rotate_halves, heads, AT_LIMIT),
    "rotary embedding, pairs": (rotate_pairs, heads, AT_LIMIT),
    "SwiGLU": (lambda a, b: F.silu(a) * b, lambda new: learned(new, ROWS, ROWS), AT_LIMIT),
    "GEGLU": (lambda a, b: F.gelu(a) * b, lambda new: learned(new, ROWS, ROWS), AT_LIMIT),
    "GPT-2's tanh GELU": (tanh_gelu, lambda new: learned(new, ROWS), Goal(4.5, "torch")),
    "Llama's RMSNorm": (rms_norm, lambda new: learned(new, ROWS, ROWS[1:]), Goal(3.3, "torch")),
}

FIRST_USE = """
def swiglu(a, b):
    return torch.nn.functional.silu(a) * b
a, b = (torch.randn(1024, device=device, requires_grad=True) for _ in range(2))
swiglu(a, b).sum().backward()
start()
add2.fuse(swiglu)(a, b).sum().backward()
"""


def differing(contenders: dict[str, Work]) -> str:
    """add2 must have eager's bits. For torch.compile, returns how many it changes."""

    def share(name: str) -> float:
        pairs = zip(
            *(torch.utils._pytree.tree_leaves(contenders[x]()) for x in (name, "torch")),
            strict=True,
        )
        return max((got != wanted).float().mean().item() for got, wanted in pairs)

    if share("add2") or share("add2"):  # At the first call, torch runs the steps.
        raise SystemExit("add2.fuse gave a wrong result")
    return f"compile changes {share('compile'):.0%}" if "compile" in contenders else ""


def chain_rows(name: str, device: str, compiles: bool) -> list[Row]:
    function, make, goal = CHAINS[name]
    operands = make(Maker(device))
    functions: dict[str, Callable[..., Tensor]] = {"add2": add2.fuse(function), "torch": function}
    clock = (
        partial(device_clock, calls=3)
        if device == "cuda"
        else partial(wall_clock, calls=1, device=device)
    )

    grad = torch.randn_like(operands[0])
    steps: dict[str, Work] = {
        x: partial(forward_and_backward, f, operands, grad) for x, f in functions.items()
    }
    differing(steps)
    memory = (
        "{} MB against {}".format(*map(peak_megabytes, steps.values())) if device == "cuda" else ""
    )
    times = race({x: clock(step) for x, step in steps.items()}, 7)
    training = Row(
        "forward and backward",
        name,
        times,
        goal=Goal(1.8, "torch") if goal is AT_LIMIT else None,
        note=memory,
    )

    if compiles:
        functions["compile"] = torch.compile(function, dynamic=False)
    calls: dict[str, Work] = {
        x: partial(f, *map(Tensor.detach, operands)) for x, f in functions.items()
    }
    note, nbytes = differing(calls), grad.nbytes + sum(x.nbytes for x in operands)
    return [
        Row(
            "forward",
            name,
            race({x: clock(call) for x, call in calls.items()}, 7),
            nbytes,
            goal,
            note,
        ),
        training,
    ]


def optimizer_row(device: str) -> Row:
    weights, grads, means, squares = (
        [torch.rand(x, device=device) for x in gpt2_shapes()] for _ in range(4)
    )
    steps = [torch.ones((), device=device) for _ in weights]
    options: dict[str, Any] = {
        "lr": 1e-3,
        "beta1": 0.9,
        "beta2": 0.999,
        "weight_decay": 0.01,
        "eps": 1e-8,
    }
    contenders: dict[str, Work] = {
        "add2": partial(add2.fuse(adamw).foreach, weights, grads, means, squares, 1e-3, 1),
        "torch": partial(
            torch._fused_adamw_,
            weights,
            grads,
            means,
            squares,
            [],
            steps,
            amsgrad=False,
            maximize=False,
            **options,
        ),
    }
    times = race({name: wall_clock(work, 10, device) for name, work in contenders.items()}, 7)
    return Row(
        "foreach",
        "AdamW on GPT-2, against torch's fused one",
        times,
        7 * sum(x.nbytes for x in weights),
        Goal(1, "torch"),
    )


def small_call_row(device: str) -> Row:
    def five(x: Tensor, y: Tensor) -> Tensor:
        return (x * y + x) * 0.5 - y * y

    x, y = torch.randn(2, 1024, device=device)
    contenders: dict[str, Work] = {
        "add2": partial(add2.fuse(five), x, y),
        "torch": partial(five, x, y),
    }
    differing(contenders)
    times = race({name: wall_clock(work, 300, device) for name, work in contenders.items()}, 15)
    return Row("one call", "five operators, 1024 elements", times, goal=Goal(2, "torch"))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    options = parser.parse_args()
    device, results = options.device, Results.start(options.device, memory_limit(options.device))
    for name in with_progress(list(CHAINS), CHAINS):
        results.rows += chain_rows(name, device, options.compile)
    results.rows += [optimizer_row(device), small_call_row(device)]
    results.rows += [
        Row("first use, forward and backward", case, {"add2": time}, goal=Goal(1, "seconds"))
        for case, time in first_use(FIRST_USE, device).items()
    ]
    results.finish(options.json)


if __name__ == "__main__":
    main()
