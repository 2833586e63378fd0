"""The way into an operator: the binary for plain tensors, torch.ops for everything else."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import is_tensor_like

from ._extension import C, Unavailable, ops

Number = bool | int | float | complex
Function = TypeVar("Function", bound=Callable[..., Any])


def with_shortcut(function: Function) -> Function:
    """Spares ordinary calls the Python function, which torch.compile still gets to see."""
    if isinstance(C, Unavailable):
        return function
    shortcut = C.with_fallback(C.operators[function.__name__], function)
    functools.update_wrapper(shortcut, function)
    shortcut.__self__, shortcut._torchdynamo_inline = None, function
    return shortcut


def as_number(value: Any) -> Any:
    """torch takes NumPy's scalars for numbers."""
    return value.item() if isinstance(value, (np.integer, np.floating, np.complex128)) else value


def as_scalar(value: Any) -> Any:
    """Where only a number will do, torch also takes a 0-dim tensor that needs no gradient."""
    if isinstance(value, torch.Tensor) and value.dim() == 0 and not value.requires_grad:
        return value.item()
    return as_number(value)


def check_tensors(operator: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if not is_tensor_like(value):
            raise TypeError(
                f"add2.{operator}: `{name}` must be a Tensor, not {type(value).__name__}"
            )


def dispatch(operator: str, out: Tensor | None, **inputs: Tensor) -> Tensor:
    if not is_dynamo_compiling():
        result = C.operators[operator](*inputs.values(), out=out)
        if result is not NotImplemented:
            return result
        check_tensors(operator, **inputs, **({} if out is None else {"out": out}))
    if out is None:
        return getattr(ops, operator)(*inputs.values())
    return getattr(ops, operator).out(*inputs.values(), out=out)


def unwrapped_operator(name: str) -> Callable[..., Any]:
    """For an operator that has no typed wrapper in _operators.py."""

    def function(*inputs: Any, **keywords: Any) -> Any:
        return getattr(ops, name)(*inputs, **{k: x for k, x in keywords.items() if x is not None})

    function.__name__ = function.__qualname__ = name
    function.__module__ = "add2"
    return with_shortcut(function)
