"""Seeded random calls of the operators that add2.enable() takes."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from random_cases import Operand, draw_case

BINARY: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "addcmul": lambda a, b: torch.addcmul(a, a, b),
}
UNARY: dict[str, Callable[..., Tensor]] = {
    "neg": torch.neg,
    "mul by a number": lambda x: x * 3,
    "contiguous": lambda x: x.clone(memory_format=torch.contiguous_format),
    "cast": lambda x: x.bfloat16() if x.dtype == torch.float32 else x.to(torch.float32, copy=True),
    "silu": F.silu,
    "gelu": F.gelu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "pad": lambda x: F.pad(x, (1, 2)),
    "roll": lambda x: x.roll(3, x.dim() // 2),
}
MASKED: dict[str, Callable[..., Tensor]] = {
    "where": lambda x, mask: torch.where(mask, x, x),
    "masked_fill": lambda x, mask: x.masked_fill(mask, 1),
}
JOINS: dict[str, Callable[..., Tensor]] = {
    "cat, first axis": lambda *parts: torch.cat(parts),
    "cat, last axis": lambda *parts: torch.cat(parts, -1),
    "stack, last axis": lambda *parts: torch.stack(parts, -1),
}
FUNCTIONS = BINARY | UNARY | MASKED | JOINS


@dataclass(frozen=True)
class RandomCall:
    operator: str
    operands: list[Operand]

    def __str__(self) -> str:
        return f"{self.operator}: {', '.join(map(str, self.operands))}"


def draw_call(rng: random.Random, largest: int) -> RandomCall:
    operator = rng.choice(list(FUNCTIONS))
    while True:
        # The first has the whole shape.
        a, b = sorted(draw_case(rng, 8, largest), key=lambda x: x.layout == "broadcast")
        if not all(x.dtype.is_floating_point for x in (a, b)) and operator not in (
            "add",
            "mul",
            "contiguous",
        ):
            continue
        if operator in BINARY:
            return RandomCall(operator, [a, b])
        if operator in MASKED:
            return RandomCall(operator, [a, replace(b, dtype=torch.bool)])
        if operator in UNARY:
            return RandomCall(operator, [b])
        if a.shape == b.shape:
            return RandomCall(operator, [a, replace(b, dtype=a.dtype), a][: rng.choice([2, 2, 3])])
