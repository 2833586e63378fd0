"""Seeded random adds: any shape, layout and pair of dtypes."""

import math
import random
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from cases import Maker

# Weighted towards what models use.
DTYPES = {
    torch.bfloat16: 8,
    torch.float32: 8,
    torch.float16: 4,
    torch.float64: 1,
    torch.int64: 1,
    torch.int32: 1,
    torch.int16: 0.5,
    torch.int8: 0.5,
    torch.uint8: 0.5,
    torch.bool: 0.5,
    torch.complex64: 0.5,
    torch.complex128: 0.25,
}
LAYOUTS = ("dense", "offset", "broadcast", "sliced", "stepped", "permuted")


@dataclass(frozen=True)
class Operand:
    layout: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def make(self, new: Maker) -> Tensor:
        span = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        memory = new(self.offset + span, dtype=self.dtype)
        return memory.as_strided(self.shape, self.strides, self.offset)

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        strides = "" if self.layout in ("dense", "offset", "broadcast") else f" {self.strides}"
        return f"{self.layout} {dtype}{list(self.shape)}{strides}".replace(", ", ",")


def draw_shape(rng: random.Random, log2_numel: float) -> list[int]:
    cuts = sorted(rng.uniform(0, log2_numel) for _ in range(rng.randint(0, 3)))
    edges = [0, *cuts, log2_numel]
    shape = [round(2 ** (high - low)) for low, high in pairwise(edges)]
    if rng.random() < 0.5:  # Round extents, as models have.
        shape = [n // 8 * 8 if n >= 16 else n for n in shape]
    return shape


def draw_operand(rng: random.Random, shape: list[int], layout: str, dtype: torch.dtype) -> Operand:
    shape, order = list(shape), list(range(len(shape)))
    if layout == "broadcast":
        for d in rng.sample(order, rng.randint(1, max(1, len(shape) - 1))):
            shape[d] = 1
    if layout == "permuted":
        rng.shuffle(order)
    # The view is cut from a dense tensor of these extents.
    extents, steps = list(shape), [1] * len(shape)
    cut = rng.randrange(len(shape))
    if layout == "sliced":
        extents[cut] += rng.choice([1, 8, shape[cut]])
    if layout == "stepped":
        extents[cut] *= 2
        steps[cut] = 2
    strides = [0] * len(shape)
    for position, d in enumerate(order):
        strides[d] = steps[d] * math.prod(extents[inner] for inner in order[position + 1 :])
    offset = rng.randint(1, 15) if layout == "offset" else 0
    return Operand(layout, dtype, tuple(shape), tuple(strides), offset)


def draw_case(rng: random.Random, smallest: int = 8, largest: int = 28) -> list[Operand]:
    """Two operands whose sum has about 2^smallest to 2^largest elements."""
    shape = draw_shape(rng, rng.uniform(smallest, largest))
    dtypes = rng.choices(list(DTYPES), list(DTYPES.values()), k=2)
    if rng.random() < 0.7:
        dtypes[1] = dtypes[0]
    full = [layout for layout in LAYOUTS if layout != "broadcast"]
    layouts = ["dense" if rng.random() < 0.7 else rng.choice(full), rng.choice(LAYOUTS)]
    operands = [draw_operand(rng, shape, *pair) for pair in zip(layouts, dtypes, strict=True)]
    rng.shuffle(operands)
    return operands
