"""add, add_ and torch_launch_add2.

Each tries the binary first, which declines all but plain tensors and Python numbers. torch.compile
cannot trace into it, and is shown torch's own operator, which it can fuse.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from ._arrays import add_arrays
from ._dispatch import check_tensors
from ._extension import C, Unavailable, ops

Number = bool | int | float | complex
Function = TypeVar("Function", bound=Callable[..., Any])

_NUMPY_NUMBERS = (np.integer, np.floating, np.complex128)
_PLAIN = (Tensor, torch.nn.Parameter, bool, int, float, complex, type(None))


def _with_shortcut(function: Function) -> Function:
    """Spares ordinary calls the Python function, which torch.compile still gets to see."""
    if isinstance(C, Unavailable):
        return function
    has_out = "out" in (function.__kwdefaults__ or {})
    shortcut: Any = C.Shortcut(getattr(C, function.__name__), function, has_out)
    functools.update_wrapper(shortcut, function)
    shortcut.__self__, shortcut._torchdynamo_inline = None, function
    return shortcut


def as_number(value: Any) -> Any:
    """torch takes NumPy's scalars for numbers."""
    return value.item() if isinstance(value, _NUMPY_NUMBERS) else value


def _only_a_mode_intervenes(*arguments: Any) -> bool:
    """Such as the one behind torch.set_default_device, which should not cost us our kernels."""
    return torch._C._is_torch_function_mode_enabled() and all(type(x) in _PLAIN for x in arguments)


@overload
def add(
    input: Tensor | Number, other: Tensor | Number, *, alpha: Number = 1, out: Tensor | None = None
) -> Tensor: ...
@overload
def add(input: Any, other: Any, *, alpha: Number = 1, out: Any = None) -> Any: ...
@_with_shortcut
def add(input: Any, other: Any, *, alpha: Number = 1, out: Any = None) -> Any:
    """`input + alpha * other`, as `torch.add` computes it.

    NumPy, CuPy and Numba arrays are added by NumPy's rules, and come back as their own kind.
    """
    if not is_dynamo_compiling():
        result = C.add(input, other, alpha, out)
        if result is NotImplemented:
            result = _add_unusual(input, other, alpha, out)
        if result is not NotImplemented:
            return result
    if out is None:
        return torch.add(input, other, alpha=alpha)
    return torch.add(input, other, alpha=alpha, out=out)


def _add_unusual(input: Any, other: Any, alpha: Any, out: Any) -> Any:
    if (result := add_arrays(input, other, alpha, out)) is not NotImplemented:
        return result
    input, other, alpha = as_number(input), as_number(other), as_number(alpha)
    if _only_a_mode_intervenes(input, other, alpha, out):
        return handle_torch_function(add, (), input, other, alpha=alpha, out=out)
    return C.add(input, other, alpha, out)


@_with_shortcut
def add_(input: Tensor, other: Tensor | Number, *, alpha: Number = 1) -> Tensor:
    """`input += alpha * other`, as `Tensor.add_` computes it. Returns `input`."""
    if not is_dynamo_compiling():
        result = C.add_(input, other, alpha)
        if result is NotImplemented:
            result = _add_in_place_unusual(input, other, alpha)
        if result is not NotImplemented:
            return result
    return input.add_(other, alpha=alpha)


def _add_in_place_unusual(input: Any, other: Any, alpha: Any) -> Any:
    check_tensors("add_", input=input)
    other, alpha = as_number(other), as_number(alpha)
    if _only_a_mode_intervenes(input, other, alpha):
        return handle_torch_function(add_, (), input, other, alpha=alpha)
    return C.add_(input, other, alpha)


def torch_launch_add2(c: Tensor, a: Tensor, b: Tensor, n: int) -> None:
    """Sets the first `n` elements of `c` to `a + b`.

    All three are contiguous and share a dtype and a device.
    """
    if not is_dynamo_compiling():
        if C.torch_launch_add2(c, a, b, n) is None:
            return
        check_tensors("torch_launch_add2", c=c, a=a, b=b)
        if isinstance(n, bool) or not isinstance(n, int | np.integer | torch.SymInt):
            raise TypeError(f"add2.torch_launch_add2: `n` must be an int, not {type(n).__name__}")
    ops.torch_launch_add2(c, a, b, n)
