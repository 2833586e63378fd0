"""Runs an optimizer's step, and decides whether its `_foreach_*` calls may wait for each other.

Those calls write the program's own tensors, and nothing would hear of a C++ extension or a Triton
kernel that read one meanwhile. So they wait only if the step's bytecode shows that it reaches no
native code but torch's and Python's own, and no other thread. Any other step is fused as a model's
call is.
"""

import builtins
import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.optim import Optimizer, optimizer

from .._extension import C
from .._stats import optimizer_steps
from . import call_model, call_step

_TORCH = Path(torch.__path__[0])
# Their functions call operators, and whatever function they wrap.
_TRUSTED_FILES = (
    *(str(_TORCH / x) for x in ("optim", "nn/utils", "utils/_contextlib.py")),
    str(Path(__file__).parent.with_name("_fused_optimizers.py")),
)
_CLOSURES = (FunctionType, MethodType, functools.partial)
_COMPILERS = {"compile", "jit", "_dynamo", "_inductor", "cpp_extension"}
_MODE_QUERIES = {"is_scripting", "is_tracing", "is_compiling"}  # These run no compiled code.
# The parts of the standard library that run code where the recorder does not hear of it.
_OPAQUE_PACKAGES = {
    "ctypes", "threading", "_thread", "concurrent", "multiprocessing", "queue", "_queue", "asyncio",
}  # fmt: skip
_OPAQUE_BUILTINS = {"eval", "exec", "__import__", "globals", "vars"}
# A storage can be freed without an operator.
_STORAGE_ATTRIBUTES = {"storage", "untyped_storage", "_typed_storage"}
_DATA = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Tensor)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _is_standard(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package == "torch" or (
        package in sys.stdlib_module_names and package not in _OPAQUE_PACKAGES
    )


def _attributes_in(found: list[dis.Instruction]) -> frozenset[str]:
    """Those that the code loads, but not the `jit` of `torch.jit.is_scripting()`."""
    return frozenset(
        x.argval
        for x, following in itertools.pairwise(x for x in found if x.opname != "EXTENDED_ARG")
        if x.opname.endswith(("_ATTR", "_METHOD"))
        and not (x.argval in _COMPILERS and following.argval in _MODE_QUERIES)
    )


class _Reach:
    """Follows every name that an optimizer's code could call."""

    def __init__(self, owner: Optimizer) -> None:
        self._owner = owner
        self._seen: set[int] = {id(owner), id(owner.state)}

    def is_closed(self, value: Any, attributes: frozenset[str] = frozenset()) -> bool:
        """`attributes` are those that the code at hand loads, from whichever object."""
        if isinstance(value, ModuleType):
            if _is_standard(value.__name__):
                return attributes.isdisjoint(_COMPILERS)
            members = (vars(value)[x] for x in attributes & vars(value).keys())
            return not any(isinstance(x, ModuleType) or not self.is_closed(x) for x in members)
        if isinstance(value, _DATA) or id(value) in self._seen:
            return True
        self._seen.add(id(value))
        if isinstance(value, list | tuple | set | dict):
            items = value.values() if isinstance(value, dict) else value
            return all(self.is_closed(x, attributes) for x in items)
        if isinstance(value, MethodType):
            return value.__self__ is self._owner and self.is_closed(value.__func__)
        if isinstance(value, staticmethod | classmethod | property):
            return self.is_closed(value.fget if isinstance(value, property) else value.__func__)
        if isinstance(value, FunctionType):
            return self._is_closed_function(value)
        if isinstance(value, type) and value in type(self._owner).__mro__:
            return True  # Its methods are followed by their names.
        if isinstance(value, type) and issubclass(value, Exception):
            methods = (x for base in value.__mro__ for x in vars(base).values())
            return all(self.is_closed(x) for x in methods if isinstance(x, FunctionType))
        is_named = isinstance(value, type) or inspect.isbuiltin(value)
        return is_named and _is_standard(value.__module__)

    def _is_closed_function(self, function: FunctionType) -> bool:
        if function.__module__ == "typing":
            return True
        found = list(_instructions(function.__code__))
        names = {x.argval for x in found if x.opname == "LOAD_GLOBAL"}
        attributes = _attributes_in(found)
        classes = type(self._owner).__mro__[:-1]
        if function.__code__.co_filename.startswith(_TRUSTED_FILES):
            subclasses = [vars(x) for x in classes if not _is_standard(x.__module__)]
            overrides = [scope[x] for scope in subclasses for x in attributes & scope.keys()]
            return all(map(self.is_closed, [getattr(function, "__wrapped__", None), *overrides]))
        imports = any(x.opname == "IMPORT_NAME" for x in found)
        if imports or names & _OPAQUE_BUILTINS or attributes & _STORAGE_ATTRIBUTES:
            return False
        nonlocals = [cell.cell_contents for cell in function.__closure__ or ()]
        scopes = [vars(x) for x in (self._owner, *classes)]
        reached = [
            *(function.__globals__.get(x, vars(builtins).get(x)) for x in names),
            *nonlocals,
            *(scope[x] for scope in scopes for x in attributes & scope.keys()),
            function.__defaults__,
            function.__kwdefaults__,
        ]
        return all(self.is_closed(x, attributes) for x in reached)


def _hooks(owner: Optimizer) -> tuple[Any, ...]:
    return (
        *optimizer._global_optimizer_pre_hooks.values(),
        *owner._optimizer_step_pre_hooks.values(),
        *owner._optimizer_step_post_hooks.values(),
        *optimizer._global_optimizer_post_hooks.values(),
    )


def _uses_only_operators(owner: Optimizer, step: Callable[..., Any]) -> bool:
    # A wrapper, such as accelerate's, may not have called Optimizer's constructor.
    if "_optimizer_step_pre_hooks" not in vars(owner):
        return False
    # The answer is kept, as plain data, until the code or the kinds of the attributes change.
    hooks = _hooks(owner)
    codes = [(id(x), getattr(x, "__code__", type(x))) for x in hooks]
    kinds = [x if type(x) is FunctionType else type(x) for x in vars(owner).values()]
    key = hash((step, *codes, *kinds, len(owner.param_groups)))
    verdicts = vars(owner).setdefault("_add2_verdicts", {})
    if key not in verdicts:
        try:
            verdicts[key] = all(map(_Reach(owner).is_closed, (step, *hooks)))
        except Exception:  # Looking can raise, as for an unassigned variable or a dead proxy.
            verdicts[key] = False
    return bool(verdicts[key])


class _Outside:
    """An optimizer's closure, which runs as it would outside the step. It shares its attributes."""

    def __init__(self, closure: Callable[..., Any]) -> None:
        vars(self)["__wrapped__"] = closure

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return C.fuse_leave(functools.partial(self.__wrapped__, *args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)


def run_step(
    owner: Optimizer, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if not C.fuse_is_recording():  # Otherwise this may be a subclass's `super().step()`.
        optimizer_steps[type(owner).__name__] += 1
    callables = [x for x in (*args, *kwargs.values()) if callable(x) and x is not owner]
    # Any other callable, such as a model, has attributes that a wrapper would hide.
    are_closures = all(isinstance(x, (*_CLOSURES, _Outside)) for x in callables)
    if not are_closures or not _uses_only_operators(owner, step):
        return call_model(step, args, kwargs)

    def outside(value: Any) -> Any:
        return _Outside(value) if isinstance(value, _CLOSURES) else value

    return call_step(step, tuple(map(outside, args)), {k: outside(x) for k, x in kwargs.items()})
