"""The way into an operator: the binary for plain tensors, torch.ops for everything else."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import is_tensor_like

from ._extension import C, ops


def check_tensors(operator: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if not is_tensor_like(value):
            raise TypeError(
                f"add2.{operator}: `{name}` must be a Tensor, not {type(value).__name__}"
            )


def dispatch(operator: str, out: Tensor | None, **inputs: Tensor) -> Tensor:
    if not is_dynamo_compiling():
        result = getattr(C, operator)(*inputs.values(), out)
        if result is not NotImplemented:
            return result
        check_tensors(operator, **inputs, **({} if out is None else {"out": out}))
    if out is None:
        return getattr(ops, operator)(*inputs.values())
    return getattr(ops, operator).out(*inputs.values(), out=out)
