"""The binary. Its operators return NotImplemented for anything but plain tensors and numbers."""

import enum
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

# kernel/enable/bindings.cpp
def enable_install(cuda: bool, names: set[str], verify: bool, /) -> None: ...
def enable_forms() -> dict[str, list[str]]: ...
def enable_counts(reset: bool, /) -> dict[str, tuple[int, int]]: ...

# kernel/capture/bindings.cpp
fuse_operators: list[str]

def fuse_install(is_pure: Callable[[Any, Any, Any], bool], libraries: list[str], /) -> None: ...
def fuse_is_recording() -> bool: ...
def fuse_watch(builtin: object, effect: Effect, /) -> None: ...
def fuse_note_export(tensor: Tensor, /) -> None: ...
def fuse_function(function: Callable[..., Any], args: Any, kwargs: Any, /) -> Any: ...
def fuse_model(function: Callable[..., Any], args: Any, kwargs: Any, /) -> Any: ...
def fuse_rows(function: Callable[..., Any], args: Any, kwargs: Any, /) -> Any: ...
def fuse_step(function: Callable[..., Any], args: Any, kwargs: Any, /) -> Any: ...
def fuse_leave(function: Callable[[], Any], /) -> Any: ...
def fuse_compilations() -> int: ...
def fuse_plans_made() -> int: ...
def placement(tensors: list[Tensor], alignment: int, /) -> bytes: ...
def fuse_log(work: Callable[[], object], /) -> Log: ...
def fuse_totals(reset: bool, /) -> Totals: ...
def passed_comparisons(reset: bool, /) -> int: ...
def fuse_left_calls(reset: bool, /) -> list[tuple[str, Reason, int, int, str]]: ...

class Totals:
    operators: int
    kernels: int
    fallbacks: int
    eager_bytes: int
    bytes: int
    sampled_calls: int
    host_bound_calls: int

class Batches:
    rest: list[int]
    def __init__(
        self, lists: list[Any], length: int, call: Callable[[int], Any], by_shape: bool, /
    ) -> None: ...
    def run(self, results: list[Any], /) -> None: ...

class Effect(enum.Enum):
    TAKES_ADDRESS = 0
    EXPORTS = 1
    ORDERS_WORK = 2
    SETS_STREAM = 3
    USES_GRAPH = 4
    RUNS_BACKWARD = 5

class Reason(enum.Enum):
    NO_RULE = 0
    DECLINED = 1
    ALONE = 2
    OVERLAPPING = 3

class Left:
    name: str
    reason: Reason

class Kernel:
    source: str
    is_rejected: bool
    has_run: bool
    operators: list[str]
    line: str
    inputs: int
    outputs: int
    bytes: int
    eager_bytes: int

class Log:
    kernels: list[Kernel]
    left: list[Left]
    schedules: list[tuple[str, str]]
    bytes: int
    eager_bytes: int
