"""A dense add in Triton, as a peer."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit  # type: ignore[untyped-decorator]
def _kernel(c: tl.tensor, a: tl.tensor, b: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(c + i, tl.load(a + i, i < n) + tl.load(b + i, i < n), i < n)


def triton_add(a: Tensor, b: Tensor) -> Tensor:
    c = torch.empty_like(a)
    _kernel[(triton.cdiv(a.numel(), BLOCK),)](c, a, b, a.numel(), BLOCK)
    return c
