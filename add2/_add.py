"""add, add_ and torch_launch_add2.

Each tries the binary first, which declines all but plain tensors and Python numbers. torch.compile
cannot trace into it, and is shown torch's own operator, which it can fuse.
"""

from typing import Any, overload

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from ._arrays import add_arrays, add_in_numpy
from ._dispatch import Number, as_number, as_scalar, check_tensors, with_shortcut
from ._extension import C, ops

_PLAIN = (Tensor, torch.nn.Parameter, bool, int, float, complex, type(None))


def _only_a_mode_intervenes(*arguments: Any) -> bool:
    """Such as the one behind torch.set_default_device, which should not cost us our kernels."""
    return torch._C._is_torch_function_mode_enabled() and all(type(x) in _PLAIN for x in arguments)


@overload
def add(
    input: Tensor | Number, other: Tensor | Number, *, alpha: Number = 1, out: Tensor | None = None
) -> Tensor: ...
@overload
def add(input: Any, other: Any, *, alpha: Number = 1, out: Any = None) -> Any: ...
@with_shortcut
def add(input: Any, other: Any, *, alpha: Number = 1, out: Any = None) -> Any:
    """`input + alpha * other`, as `torch.add` computes it.

    NumPy, CuPy and Numba arrays are added by NumPy's rules, and come back as their own kind.
    """
    if not is_dynamo_compiling():
        result = _add_unusual(input, other, alpha, out)
        if result is not NotImplemented:
            return result
    elif not any(isinstance(x, Tensor) for x in (input, other, out)) and any(
        isinstance(x, np.ndarray) for x in (input, other, out)
    ):
        return add_in_numpy(input, other, alpha, out)
    if out is None:
        return torch.add(input, other, alpha=alpha)
    return torch.add(input, other, alpha=alpha, out=out)


def _add_unusual(input: Any, other: Any, alpha: Any, out: Any) -> Any:
    if (result := add_arrays(input, other, alpha, out)) is not NotImplemented:
        return result
    input, other, alpha = as_number(input), as_number(other), as_scalar(alpha)
    if _only_a_mode_intervenes(input, other, alpha, out):
        return handle_torch_function(add, (), input, other, alpha=alpha, out=out)
    return C.operators["add"](input, other, alpha=alpha, out=out)


@with_shortcut
def add_(input: Tensor, other: Tensor | Number, *, alpha: Number = 1) -> Tensor:
    """`input += alpha * other`, as `Tensor.add_` computes it. Returns `input`."""
    if not is_dynamo_compiling():
        result = _add_in_place_unusual(input, other, alpha)
        if result is not NotImplemented:
            return result
    return input.add_(other, alpha=alpha)


def _add_in_place_unusual(input: Any, other: Any, alpha: Any) -> Any:
    check_tensors("add_", input=input)
    other, alpha = as_number(other), as_scalar(alpha)
    if _only_a_mode_intervenes(input, other, alpha):
        return handle_torch_function(add_, (), input, other, alpha=alpha)
    return C.operators["add_"](input, other, alpha=alpha)


def torch_launch_add2(c: Tensor, a: Tensor, b: Tensor, n: int) -> None:
    """Sets the first `n` elements of `c` to `a + b`.

    All three are contiguous and share a dtype and a device.
    """
    if is_dynamo_compiling() or has_torch_function((c, a, b)) or isinstance(n, torch.SymInt):
        ops.torch_launch_add2(c, a, b, n)
    else:
        C.torch_launch_add2(c, a, b, n)
