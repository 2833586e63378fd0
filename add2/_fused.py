"""The `fuse` decorator."""

import functools
import importlib
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_only

from ._extension import C

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@functools.cache
def _planner() -> Any:
    return importlib.import_module("._fuse", __package__)


class Fused(Generic[Parameters, Result]):
    """What `fuse` returns."""

    def __init__(self, function: Callable[Parameters, Result]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if is_dynamo_compiling():
            return self._function(*args, **kwargs)
        _planner()
        return C.fuse_record(self._function, args, kwargs, None)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if is_dynamo_compiling():
            return functools.partial(self._function, instance)  # type: ignore[arg-type]
        bound = object.__new__(Fused)
        vars(bound).update(vars(self), _function=types.MethodType(self._function, instance))
        bound.__wrapped__ = bound._function  # type: ignore[attr-defined]
        return bound

    def __getattr__(self, name: str) -> Any:
        """torch.export and torch.fx read a forward method's code."""
        if name not in ("__code__", "__defaults__", "__kwdefaults__", "__globals__", "__closure__"):
            raise AttributeError(name)
        return getattr(self._function, name)

    def __reduce__(self) -> Any:
        if isinstance(self._function, types.MethodType):
            owner, name = self._function.__self__, self._function.__name__
            if isinstance(getattr(type(owner), name, None), Fused):
                return getattr, (owner, name)
        name = getattr(self._function, "__qualname__", "")
        found: object = importlib.import_module(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        # A decorated function has given its name to us.
        return name if found is self else (Fused, (self._function,))

    def foreach(self, *args: Any, **kwargs: Any) -> list[Result]:
        """Calls the function along the arguments that are lists, with the others shared.

        Rows of like tensors run in few launches, and the Python function is then run for one of
        them. Every row is checked before any is written.
        """
        if is_dynamo_compiling():
            from ._fuse.lists import Rows

            rows = Rows(args, kwargs)
            return [self._function(*rows[i][0], **rows[i][1]) for i in range(rows.length)]
        return _planner().foreach(self._function, _planner().Rows(args, kwargs))

    def explain(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> str:
        """The kernels of a call, what it leaves to torch and why, and the bytes that it moves.

        It runs the function on copies of its tensor arguments, and puts the random state back.
        """
        planner, log, devices = _planner(), [], set()  # type: ignore[var-annotated]

        def copy(x: Tensor) -> Tensor:
            devices.update([x.device] if x.is_cuda else [])
            if not C.fuse_can_take(x):
                return x.clone()
            whole = (
                x.detach().as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0).clone()
            )
            return whole.as_strided(x.shape, x.stride(), x.storage_offset()).requires_grad_(
                x.requires_grad
            )

        args, kwargs = tree_map_only(Tensor, functools.cache(copy), (args, kwargs))
        with torch.random.fork_rng(devices):
            C.fuse_record(self._function, args, kwargs, log)
        return planner.explain(log)


def fuse(function: Callable[Parameters, Result]) -> Fused[Parameters, Result]:
    """Runs a function's pointwise torch operators as one kernel, and its gradients as another.

    It returns what the undecorated function returns in eager mode.
    """
    if not callable(function):
        raise TypeError(f"add2.fuse: expected a function, not {type(function).__name__}")
    return Fused(function)
