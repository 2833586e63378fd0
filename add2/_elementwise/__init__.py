"""A user's own operator, from one line of C++."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._dispatch import check_tensors
from .._extension import C
from . import cache, compiler
from .registration import Registration
from .source import Formula


class Elementwise:
    """What `elementwise` returns: call it with one tensor, or number, for each input."""

    def __init__(self, formula: Formula) -> None:
        self.__name__ = formula.name
        self._formula = formula
        self._kernels = C.UserOperator(
            formula.name, formula.inputs, self._compile, lambda xs: self._registration.gradients(xs)
        )
        self._address = self._kernels.address
        self._registration = Registration(formula, self._kernels.run)

    def __call__(self, *inputs: Tensor | float) -> Tensor:
        if is_dynamo_compiling():
            return self._registration.forward_op(*self._as_tensors(inputs))
        result = C.call_user_operator(self._address, inputs)
        if result is NotImplemented:
            tensors = self._as_tensors(inputs)
            if any(isinstance(x, torch.fx.Proxy) for x in tensors):
                return self._registration.forward_op(*tensors)
            result = C.call_user_operator(self._address, tensors)
            if result is NotImplemented:
                result = self._registration.forward(*tensors)
        return result

    def __repr__(self) -> str:
        return f"add2.elementwise({self._formula.expression!r}, inputs={self._formula.inputs})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _operator, (self._formula.expression, self._formula.inputs, self._formula.name)

    def _as_tensors(self, inputs: tuple[Any, ...]) -> list[Tensor]:
        name, names = self._formula.name, self._formula.inputs
        if len(inputs) != len(names):
            raise TypeError(
                f"add2.{name}: takes {len(names)} inputs {names}, but got {len(inputs)}"
            )
        has_double = any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in inputs)
        dtype = torch.float64 if has_double else torch.float32
        tensors = [
            torch.scalar_tensor(x, dtype=dtype, device="cpu") if isinstance(x, (int, float)) else x
            for x in inputs
        ]
        check_tensors(name, **dict(zip(names, tensors, strict=True)))
        return tensors

    def _compile(self, on_cuda: bool, backward: bool, dtypes: list[torch.dtype]) -> int:
        source = self._formula.source(backward, dtypes[0], dtypes[1:])
        try:
            if not on_cuda:
                return cache.load(source, compiler.for_cpu())
            gpus = range(torch.cuda.device_count())
            return cache.load(
                source, compiler.for_cuda({torch.cuda.get_device_capability(i) for i in gpus})
            )
        except RuntimeError as error:
            raise RuntimeError(f"{self!r} could not be compiled:\n{error}") from None


# Operators live as long as the process, as torch's do; autograd graphs count on that.
_operators: dict[Formula, Elementwise] = {}
_lock = threading.Lock()


def _operator(expression: str, inputs: tuple[str, ...], name: str) -> Elementwise:
    formula = Formula(expression, inputs, name)
    with _lock:
        if formula not in _operators:
            _operators[formula] = Elementwise(formula)
        return _operators[formula]


def elementwise(expression: str, *, inputs: Sequence[str], name: str | None = None) -> Elementwise:
    """Makes a differentiable operator of a C++ expression over the named inputs.

        swiglu = add2.elementwise("x * sigmoid(x) * y", inputs=("x", "y"))

    Each kernel is compiled when it is first needed, and then cached on disk. The expression is code
    that runs in this process: never take it from a source that you do not trust.
    """
    if isinstance(inputs, str) or not isinstance(inputs, Sequence):
        raise TypeError(f"add2.elementwise: `inputs` must be a sequence of names, not {inputs!r}")
    return _operator(expression, tuple(inputs), "elementwise" if name is None else name)
