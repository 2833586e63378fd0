"""A user's own operator, from one line of C++."""

import functools
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._dispatch import as_number, check_tensors
from .._extension import C
from . import pitfalls
from .registration import Registration
from .source import Formula, Pass


class Elementwise:
    """What `elementwise` returns: call it with one tensor, or number, for each input."""

    def __init__(self, formula: Formula) -> None:
        self.__name__ = formula.name
        self._formula = formula
        self._pass_for = functools.cache(self._make_pass)
        self._registration = Registration(formula, self._pass_for)
        self._direct = self._pass_for(Pass.VALUE, 0).function()

    def __call__(self, *inputs: Tensor | float) -> Tensor:
        if is_dynamo_compiling():
            return self._registration.forward_op(*self._as_operands(inputs))
        result = self._direct(*inputs)
        if result is NotImplemented:
            inputs = tuple(x.item() if isinstance(x, np.bool_) else as_number(x) for x in inputs)
            result = self._direct(*inputs)
        if result is not NotImplemented:
            return result
        *tensors, numbers = self._as_operands(inputs)
        if any(isinstance(x, torch.fx.Proxy) for x in tensors):
            return self._registration.forward_op(*tensors, numbers)
        return self._registration.call(Pass.VALUE, 0, tensors, numbers)[0]

    def __repr__(self) -> str:
        return f"add2.elementwise({self._formula.expression!r}, inputs={self._formula.inputs})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _operator, (self._formula.expression, self._formula.inputs, self._formula.name)

    def _as_operands(self, inputs: tuple[Any, ...]) -> list[Any]:
        """The arguments of the registered operator."""
        name, names = self._formula.name, self._formula.inputs
        if len(inputs) != len(names):
            raise TypeError(
                f"add2.{name}: takes {len(names)} inputs {names}, but got {len(inputs)}"
            )
        tensors, numbers = list(inputs), 0
        for i, x in enumerate(inputs):
            # To torch.compile a NumPy scalar is an array.
            if is_dynamo_compiling() and isinstance(x, np.ndarray) and x.ndim == 0:
                tensors[i] = torch.as_tensor(x, device="cpu")
            elif isinstance(x, (int, float, torch.SymInt, torch.SymFloat)):
                # torch.compile follows a number through a product, but not into a new tensor.
                tensors[i] = torch.ones((), dtype=torch.float64, device="cpu") * x  # type: ignore[operator]
            else:
                continue
            numbers += 1 << i
        check_tensors(name, **dict(zip(names, tensors, strict=True)))
        return [*tensors, numbers]

    def _make_pass(self, kind: Pass, chosen: int) -> "C.Expression":
        formula = self._formula
        return C.Expression(
            formula.name,
            formula.operands(kind, chosen),
            len(formula.inputs),
            kind.outputs(chosen),
            formula.source(kind, chosen),
            repr(self),
            functools.partial(self._registration.call, kind, chosen),
            functools.partial(self._pass_for, Pass.GRADIENT) if kind is Pass.VALUE else None,
        )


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
    operator = _operator(expression, tuple(inputs), "elementwise" if name is None else name)
    for pitfall in dict.fromkeys(pitfalls.find(expression)):
        warnings.warn(f"add2.elementwise({expression!r}): {pitfall}", stacklevel=2)
    return operator
