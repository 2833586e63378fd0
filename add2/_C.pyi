"""The binary. Its operators return NotImplemented for anything but plain tensors and numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

namespace: str
cuda_architectures: list[int] | None
operators: dict[str, Callable[..., Any]]

def with_fallback(operator: object, fallback: object, /) -> Any: ...
def torch_launch_add2(c: object, a: object, b: object, n: object, /) -> None: ...
def add_arrays(
    shape: Sequence[int], common: torch.dtype, operands: Sequence[object], streams: Sequence[int], /
) -> None: ...
def _naive_add(c: Tensor, a: Tensor, b: Tensor, /) -> None: ...
def cpu_isa() -> str: ...

# kernel/runtime/
def set_compilers(importer: Callable[[], object], /) -> None: ...

class Expression:
    def __init__(
        self,
        name: str,
        operands: Sequence[str],
        arity: int,
        outputs: int,
        source: str,
        title: str,
        traced: Callable[[list[Tensor], int], list[Tensor]],
        gradient: Callable[[int], Expression] | None,
        /,
    ) -> None: ...
    def function(self) -> Callable[..., Any]: ...
    def result_dtype(self, operands: list[Tensor], numbers: int, /) -> torch.dtype: ...
    def run_into(self, outputs: list[Tensor], operands: list[Tensor], numbers: int, /) -> None: ...
    def gradients(
        self, inputs: Sequence[Tensor], grad: Tensor, needed: int, numbers: int, /
    ) -> list[Tensor | None]: ...

# kernel/python/takeover.cpp
def takeover_install(cuda: bool, names: set[str], verify: bool, /) -> None: ...
def takeover_forms() -> dict[str, list[str]]: ...
def takeover_counts(reset: bool, /) -> dict[str, tuple[int, int]]: ...

# kernel/fuse/
max_operands: int
max_numbers: int

def fuse_start(planner: object, stop: type[BaseException], /) -> None: ...
def fuse_record(
    function: object, args: object, kwargs: object, log: list[Any] | None, /
) -> Any: ...
def fuse_rehearse(function: object, args: object, kwargs: object, watched: object, /) -> Any: ...
def fuse_group_rows(lists: list[Any], length: int, /) -> list[list[int]]: ...
def fuse_are_apart(written: list[Tensor], read: list[Tensor], /) -> bool: ...
def fuse_can_take(tensor: object, /) -> bool: ...

class NoKernel(RuntimeError): ...

class Step:
    details: Any
    def __init__(
        self,
        kind: int,
        id: int,
        details: object,
        dtype: torch.dtype,
        sizes: Sequence[int],
        strides: Sequence[int],
        requires_grad: bool,
        target: int,
        returns_target: bool,
        /,
    ) -> None: ...

class Schedule:
    details: Any
    def __init__(self, details: object, uses: list[int], saved: list[int], /) -> None: ...
    def shorten(self, launches: list[Launch], /) -> None: ...

class Program:
    def __init__(self, source: str, /) -> None: ...

class Launch:
    def __init__(
        self,
        program: Program,
        device: torch.device,
        sizes: Sequence[int],
        outputs: int,
        operands: Sequence[object],
        numbers: Sequence[object],
        /,
    ) -> None: ...
    def run(self, workspace: Workspace, numbers: Sequence[Any], /) -> None: ...
    def run_batch(self, columns: list[list[Tensor]], numbers: Sequence[Any], /) -> None: ...

class Workspace:
    def view(
        self,
        memory: int,
        offset: int,
        dtype: torch.dtype,
        sizes: Sequence[int],
        strides: Sequence[int],
        /,
    ) -> Tensor: ...
    def allocate(self, memory: int, nbytes: int, device: torch.device, /) -> None: ...
    def adopt(self, memory: int, tensor: Tensor, offset: int, /) -> None: ...
    def free(self, memory: int, /) -> None: ...
