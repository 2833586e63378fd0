"""Dynamo's trace of one call of a module: its graph, its guards and the bytecode around the graph.

Its guards and its bytecode are called directly, so that the caller decides when to trace again.
"""

import builtins
import inspect
import itertools
import random
import re
import traceback
import types
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list, remove_from_cache
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import UserDefinedObjectVariable
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._subclasses import fake_tensor
from torch.distributions import Distribution
from torch.fx import GraphModule

from .._backend import ExactBackend, fused_graph
from .._replay.counters import NotReplayable, Reason
from .._replay.recording import aliased_generators
from .._replay.traced import TracedGraph
from .choice import modules_of

Call = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]

_SETTINGS = {
    "replay_side_effects": True,
    "allow_empty_graphs": True,  # The back end is to be called in any case.
    "skip_nnmodule_hook_guards": False,
    # These shortcuts would miss a weight that is frozen or given other data.
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "record_runtime_overhead": False,  # It would call the profiler from the bytecode.
    "optimize_ddp": False,
    "specialize_float": True,
    "suppress_errors": False,
    "caching_precompile": False,
}
# A trace that is stopped at a mismatch would leave the program inside what these have entered.
_ENTRIES = "_increment_nesting", "_enter_dual_level"
_OF_EXISTING_OBJECTS = AttributeMutationExisting, ValueMutationExisting


class _Stop(BaseException):
    """Ends the call that Dynamo makes after tracing, before it has done anything."""


def _call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():  # The user has switched Dynamo off.
        raise _Stop
    return module._call_impl(*args, **kwargs)


def _stop(*args: Any) -> Any:
    raise _Stop


class _Backend(ExactBackend):
    traced: TracedGraph | None = None
    side_effect: str | None = None

    def __call__(self, graph: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        self.traced = TracedGraph(graph, inputs, fused_graph(graph))
        output = InstructionTranslator.current_tx().output
        self.side_effect = _find_side_effect(output.side_effects)
        if output.random_calls:
            self.side_effect = "it draws from Python's `random`"
        if any(getattr(x.target, "__name__", "").endswith(_ENTRIES) for x in graph.graph.nodes):
            self.side_effect = "it uses a transform of `torch.func`, or forward-mode AD"
        return _stop


def _find_side_effect(effects: Any) -> str | None:
    """What a trace does to Python's objects cannot be compared with what the real call does.

    It may only give an attribute the value that the real call has left there, as a context manager
    does on its way out.
    """
    if effects.tensor_hooks or effects.save_for_backward:
        return "it registers a hook on a tensor"
    for variable in effects._get_modified_vars():
        if not isinstance(variable.mutation_type, _OF_EXISTING_OBJECTS):
            continue
        name = variable.source.name if variable.source else "an object"
        owner = variable.value if isinstance(variable, UserDefinedObjectVariable) else None
        stores = effects.store_attr_mutations.get(variable, {})
        if owner is None or isinstance(owner, Collection) or not stores:
            return f"it changes {name}"
        for attribute, value in stores.items():
            before = inspect.getattr_static(owner, attribute, owner)
            if not value.is_python_constant() or value.as_python_constant() is not before:
                return f"it sets {name}.{attribute}"
    return None


class _Methods:
    """A guard that Dynamo lacks: that no method has been replaced on the class of a module."""

    def __init__(self, module: nn.Module) -> None:
        classes = {base for x in modules_of(module) for base in type(x).__mro__}
        self._members = [vars(x).values() for x in classes - {nn.Module, object}]  # Live views.
        self._functions, self._ids = self._functions_now(), self._ids_now()

    def _ids_now(self) -> list[int]:
        return [*map(id, itertools.chain.from_iterable(self._members))]

    def _functions_now(self) -> list[Any]:
        found = itertools.chain.from_iterable(self._members)
        return [x for x in found if callable(x) or isinstance(x, property | classmethod)]

    def hold(self) -> bool:
        if (ids := self._ids_now()) != self._ids:  # Pickling, for one, adds plain data to a class.
            if [*map(id, self._functions_now())] != [*map(id, self._functions)]:
                return False
            self._ids = ids
        return True


class Trace:
    """Equal blocks share one. Tracing runs no operator, and none of the module's Python."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Dynamo keeps its cache on the code, and puts what the bytecode needs into the globals.
        names = {"__builtins__": builtins, "__name__": __name__, "torch": torch, "_Stop": _Stop}
        function, backend = types.FunctionType(_call.__code__.replace(), names), _Backend()
        self._key = function.__code__
        weakref.finalize(self, remove_from_cache, self._key).atexit = False
        _run_dynamo(function, backend, module, args, kwargs)
        entries = _debug_get_cache_entry_list(self._key)
        if backend.traced is None or len(entries) != 1:
            raise NotReplayable("Dynamo made no graph of it")
        if backend.side_effect:
            raise NotReplayable(backend.side_effect)
        self.graph, backend.traced = backend.traced, None
        self._code, self._guards, self._names = entries[0].code, entries[0].guard_manager, names
        self._methods = _Methods(module)

    def is_valid(self) -> bool:
        """Dynamo withdraws a trace on `reset`, or when an object that a guard knows is freed."""
        entries = _debug_get_cache_entry_list(self._key)
        return bool(entries) and entries[0].guard_manager is self._guards

    def holds(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        arguments = {"module": module, "args": args, "kwargs": kwargs}
        return self.is_valid() and self._guards.root.check(arguments) and self._methods.hold()

    def why_not(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Reason:
        """For a call on which the trace does not hold."""
        arguments = {"module": module, "args": args, "kwargs": kwargs}
        parts = self.is_valid() and self._guards.root.check_verbose(arguments).verbose_code_parts
        guard = (
            " (Dynamo's guard: " + re.split(r"  #|\. ", parts[0])[0].strip() + ")" if parts else ""
        )
        return Reason(f"something has changed since it was traced{guard}")

    def around(self, graph: Callable[..., Any]) -> Call:
        """The traced call, with `graph` in the place of Dynamo's graph."""
        (name,) = (x for x in self._code.co_names if x.startswith("__compiled_fn"))
        return types.FunctionType(self._code, self._names | {name: graph})


@contextmanager
def _quietly() -> Iterator[None]:
    """The real call has given the user's warnings, and a trace that fails is no error."""
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for log in (fake_tensor.log, torch._guards.log):
            undo.callback(setattr, log, "disabled", log.disabled)
            log.disabled = True
        yield


def _run_dynamo(function: Call, backend: _Backend, *arguments: Any) -> None:
    config = torch._dynamo.config
    settings = {name: x for name, x in _SETTINGS.items() if hasattr(config, name)}
    state = random.getstate()  # The bytecode draws the numbers that a graph takes from `random`.
    validates = Distribution._validate_args  # Dynamo turns that off for the whole process.
    try:
        with config.patch(settings), _quietly(), aliased_generators():
            torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*arguments)
    except _Stop:
        pass
    except Exception as error:
        raise _explained(error) from None
    finally:
        random.setstate(state)
        Distribution.set_default_validate_args(validates)


def _explained(error: Exception) -> NotReplayable:
    text = str(error).strip()
    stack: traceback.StackSummary = getattr(error, "real_stack", None) or traceback.StackSummary()
    frames = [x for x in stack if not x.filename.startswith((torch.__path__[0], __file__))]
    line = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    first_line = text.partition("\n")[0]
    return NotReplayable(f"Dynamo cannot trace it: {first_line}", line)
