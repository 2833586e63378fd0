"""`fuse`, for functions and for modules."""

import functools
import importlib
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from torch import nn
from torch.compiler import is_dynamo_compiling

from ._rows import Rows

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Model = TypeVar("Model", bound=nn.Module)


@functools.cache
def _engine(part: str = "") -> Any:
    return importlib.import_module(f"._fuse{part}", __package__)


class Fused(Generic[Parameters, Result]):
    """What `fuse` makes of a function."""

    def __init__(self, function: Callable[Parameters, Result]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if is_dynamo_compiling():
            return self._function(*args, **kwargs)
        return _engine().call_function(self._function, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if is_dynamo_compiling():
            return functools.partial(self._function, instance)  # type: ignore[arg-type]
        bound = object.__new__(type(self))
        vars(bound).update(vars(self), _function=types.MethodType(self._function, instance))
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
        return _engine(".lists").foreach(self._function, rows)

    def explain(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> str:
        """The kernels of a call, what it leaves to torch and why, and the bytes that it moves.

        It is a real call, on deep copies of the arguments. The random state is then put back.
        """
        return _engine(".explanation").explain(self, args, kwargs)


class FusedModel(Fused[Parameters, Result]):
    """A model has many kernels, so it does not wait for those of the CPU."""

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if is_dynamo_compiling():
            return self._function(*args, **kwargs)
        return _engine().call_model(self._function, args, kwargs)


class _Unfused:
    """A fused module's `__wrapped__`. The module itself would send inspect.unwrap in circles."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _twin(self._module, forward=self._module.forward.__wrapped__)(*args, **kwargs)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._module, name)


def _twin(module: nn.Module, **changes: Any) -> nn.Module:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **changes)
    return twin


def _replicate(module: nn.Module) -> nn.Module:
    """A replica of DataParallel's must call its own forward, not the original's."""
    replica = type(module)._replicate_for_data_parallel(module)
    del vars(replica)["forward"]
    return _fuse_module(replica)


def _method(name: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(FusedModel(module.__call__), name)(*args, **kwargs)


def _fuse_module(module: Model) -> Model:
    if not isinstance(vars(module).get("forward"), FusedModel):
        vars(module).update(
            forward=FusedModel(module.forward),
            __wrapped__=_Unfused(module),
            _replicate_for_data_parallel=functools.partial(_replicate, module),
        )
        # A submodule may have either name.
        methods = {
            name: functools.partial(_method, name, module) for name in ("explain", "foreach")
        }
        own = {*dir(type(module)), *module._modules, *module._parameters, *module._buffers}
        vars(module).update({name: x for name, x in methods.items() if name not in own})
    return module


@overload
def fuse(function: Model) -> Model: ...  # type: ignore[overload-overlap]
@overload
def fuse(function: Callable[Parameters, Result]) -> Fused[Parameters, Result]: ...
def fuse(function: Any) -> Any:
    """Runs the pointwise operators of a function or a module in few kernels, and their gradients.

    A call returns what it would in eager mode. A module is changed in place, and returned.
    """
    if isinstance(function, nn.Module):
        return _fuse_module(function)
    if not callable(function):
        raise TypeError(
            f"add2.fuse: expected a function or a module, not {type(function).__name__}"
        )
    return Fused(function)
