"""The binary. The functions that return Any return NotImplemented for what they do not take."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

namespace: str
cuda_architectures: list[int] | None

def add(input: object, other: object, alpha: object, out: object, /) -> Any: ...
def add_(input: object, other: object, alpha: object, /) -> Any: ...
def torch_launch_add2(c: object, a: object, b: object, n: object, /) -> Any: ...
def call_user_operator(address: int, inputs: Sequence[object], /) -> Any: ...
def add_arrays(
    shape: Sequence[int],
    common: torch.dtype,
    operands: Sequence[object],
    streams: Sequence[int],
    /,
) -> None: ...
def set_override(cuda: bool, on: bool, /) -> bool: ...
def _naive_add(c: Tensor, a: Tensor, b: Tensor, /) -> None: ...
def cpu_isa() -> str: ...

class Shortcut:
    def __init__(self, fast: object, function: object, has_out: bool, /) -> None: ...

class UserOperator:
    address: int
    def __init__(
        self,
        name: str,
        inputs: Sequence[str],
        compile: Callable[[bool, bool, list[torch.dtype]], int],
        traced_backward: Callable[[list[Tensor]], Sequence[Tensor]],
        /,
    ) -> None: ...
    def run(self, operands: list[Tensor], outputs: list[Tensor], /) -> None: ...
