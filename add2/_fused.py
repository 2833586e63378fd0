"""`fuse`, for functions, modules and optimizers."""

import copy
import functools
import importlib
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from torch import nn
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from ._rows import Rows

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Model = TypeVar("Model", bound=nn.Module)
AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

# The helpers that a module pickled by add2 0.3 refers to.
_OLD_NAMES = ("_Unfused", "_method", "_replicate")


@functools.cache
def engine(part: str = "") -> Any:
    return importlib.import_module(f"._fuse{part}", __package__)


def never_compile(function: Callable[..., Any]) -> None:
    """Dynamo would otherwise compile a wrapper's frame, once for each class that it wraps."""
    strategy = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT)
    set_code_exec_strategy(function.__code__, strategy)


class Fused(Generic[Parameters, Result]):
    """What `fuse` makes of a function."""

    def __init__(self, function: Callable[Parameters, Result]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        # In a class's body, built-in functions, static methods and bound methods get no `self`.
        self._binds = hasattr(type(function), "__get__") and not isinstance(
            function, staticmethod | types.MethodType
        )

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if is_dynamo_compiling():
            return self._function(*args, **kwargs)
        return engine().call_function(self._function, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or not self._binds:
            return self
        if is_dynamo_compiling():
            return functools.partial(self._function, instance)  # type: ignore[arg-type]
        bound = object.__new__(type(self))
        method = types.MethodType(self._function, instance)
        vars(bound).update(vars(self), _function=method, _binds=False)
        bound.__wrapped__ = bound._function  # type: ignore[attr-defined]
        return bound

    def __getattr__(self, name: str) -> Any:
        """torch.export and torch.fx read a forward's code, and a scheduler a step's parts."""
        if name == "__func__":
            return type(self)(self._function.__func__)  # type: ignore[attr-defined]
        parts = (
            "__code__",
            "__defaults__",
            "__kwdefaults__",
            "__globals__",
            "__closure__",
            "__self__",
        )
        if name not in parts:
            raise AttributeError(name)
        return getattr(self._function, name)

    def __reduce__(self) -> Any:
        if isinstance(self._function, types.MethodType):
            owner, name = self._function.__self__, self._function.__name__
            if type(getattr(type(owner), name, None)) is type(self):
                return getattr, (owner, name)
        name = getattr(self._function, "__qualname__", "")
        found: object = importlib.import_module(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        # A decorated function has given its name to us.
        return name if found is self else (type(self), (self._function,))

    def foreach(self, /, *args: Any, **kwargs: Any) -> list[Result]:
        """Calls the function along the arguments that are lists, with the others shared.

        If the function names only tensors, numbers and pointwise operators, rows of like tensors
        run in few launches, and every row is checked before any is written.
        """
        rows = Rows(args, kwargs)
        if is_dynamo_compiling():
            return [self._function(*rows[i][0], **rows[i][1]) for i in range(rows.length)]
        return engine(".lists").foreach(self._function, rows)

    def explain(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> str:
        """The kernels of a call, what it leaves to torch and why, and the bytes that it moves.

        It is a real call, on deep copies of the arguments. The random state is then put back.
        """
        return engine(".explanation").explain(self, args, kwargs)


class FusedModel(Fused[Parameters, Result]):
    """A model has many kernels, so it does not wait for those of the CPU."""

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if is_dynamo_compiling():
            return self._function(*args, **kwargs)
        return engine().call_model(self._function, args, kwargs)


class FusedObject(Fused[Parameters, Result]):
    """Of a callable that is no function, such as a pipeline. It keeps the object's attributes."""

    def __init__(self, function: Callable[Parameters, Result]) -> None:
        vars(self).update(_function=function, __wrapped__=function)

    def __getattr__(self, name: str) -> Any:
        if name == "_function" or name.startswith("__"):
            return super().__getattr__(name)
        found = getattr(self._function, name)
        if not isinstance(found, types.MethodType):
            return found
        return functools.update_wrapper(functools.partial(self._call_method, found), found)

    def _call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`pipeline.to(...)` returns the pipeline, which is to stay fused."""
        result = method(*args, **kwargs)
        return self if result is self._function else result

    def __copy__(self) -> "FusedObject[Parameters, Result]":
        return type(self)(copy.copy(self._function))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._function, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._function, name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self

    def __reduce__(self) -> Any:
        return type(self), (self._function,)


def __getattr__(name: str) -> Any:
    if name not in _OLD_NAMES:
        raise AttributeError(name)
    from . import _migration

    return _migration.old_helper()


@overload
def fuse(function: Model, *, replay: bool = False) -> Model: ...  # type: ignore[overload-overlap]
@overload
def fuse(function: AnyOptimizer) -> AnyOptimizer: ...
@overload
def fuse(function: Callable[Parameters, Result]) -> Fused[Parameters, Result]: ...
def fuse(function: Any, *, replay: bool = False) -> Any:
    """Runs the pointwise operators of a function or a module in few kernels, and their gradients.

    A call returns what it would in eager mode. A module is returned itself, and from then on every
    outermost call of it, or of one of its submodules, is fused. An optimizer is returned itself
    too, with its `step` fused.

    With `replay`, a module's repeated calls are also replayed as CUDA graphs, forward and backward.
    """
    if not isinstance(replay, bool):
        raise TypeError(f"add2.fuse: `replay` must be True or False, not {replay!r}")
    if replay and not isinstance(function, nn.Module):
        raise TypeError(f"add2.fuse: `replay` needs a module, not {type(function).__name__}")
    if isinstance(function, nn.Module):
        from ._fused_modules import fuse_module  # It builds on the classes above.

        fuse_module(function, replay)
        return function
    if isinstance(function, Optimizer):
        from ._fused_optimizers import fuse_optimizer

        fuse_optimizer(function)
        return function
    if not callable(function):
        kind = type(function).__name__
        raise TypeError(f"add2.fuse: expected a function, a module or an optimizer, not {kind}")
    # Whatever has a name, or binds as a method does, is taken for a function.
    is_function = hasattr(function, "__name__") or hasattr(type(function), "__get__")
    return (Fused if is_function else FusedObject)(function)
