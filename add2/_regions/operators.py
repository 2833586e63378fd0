"""A log of the operators that a call makes, and a playback that holds another call to that log.

The log is taken under a dispatch key of its own, above autocast and autograd. Under a dispatch mode
or a torch function mode, some of torch's functions would take other paths and round differently.
"""

import functools
import sys
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, _ops
from torch._library.utils import lookup_op
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from .._replay.counters import NotReplayable, Reason
from .._replay.flags import kernel_flags

_KEY_NAME = "TESTING_ONLY_GenericMode"  # The only spare key that lies above `fuse`'s own.
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)
_KEYS = torch._C.DispatchKeySet(_KEY)
_OWN_FOLDERS = torch.__path__[0], *sys.modules["add2"].__path__
_MAX_CONSTANT = 4096
_PLAIN = int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format
_READ_BACK = torch.ops.aten.item.default, torch.ops.aten.is_nonzero.default


class _Thread(threading.local):
    handler: Callable[..., Any] | None = None


_thread = _Thread()
_registered: set[str] = set()


@functools.cache
def _library(namespace: str) -> Any:
    return torch._C._dispatch_library("IMPL", namespace, "")


def _kernel(name: str, /, *args: Any, **kwargs: Any) -> Any:
    operator, handler = lookup_op(name), _thread.handler
    # The call has been through `__torch_function__` already.
    with torch._C._ExcludeDispatchKeyGuard(_KEYS), torch._C.DisableTorchFunction():
        return handler(operator, args, kwargs) if handler else operator(*args, **kwargs)


def _register_kernels() -> None:
    """One for each operator, since a fallback in Python fails under a dispatch mode."""
    if not _registered:
        _library("_").fallback_fallthrough(_KEY_NAME)
        _ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
        for operator in list(_ops._higher_order_ops.values()):
            operator.fallthrough(_KEY)
    for name in set(torch._C._dispatch_get_all_op_names()) - _registered:
        _registered.add(name)
        if not name.startswith("profiler::"):
            _library(name.split("::")[0]).impl(
                name, _KEY_NAME, functools.partial(_kernel, name), False
            )


def _intercepting(handler: Callable[..., Any], call: Callable[[], Any]) -> Any:
    _register_kernels()
    before, _thread.handler = _thread.handler, handler
    try:
        with torch._C._IncludeDispatchKeyGuard(_KEY):
            return call()
    finally:
        _thread.handler = before


def _users_line() -> str:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_OWN_FOLDERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


@dataclass(frozen=True)
class _Made:
    """A tensor that an operator has returned."""

    number: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


@dataclass(frozen=True)
class _Given:
    """Any other tensor or object, by its identity."""

    identity: int


@dataclass(frozen=True)
class _Entry:
    call: tuple[Any, ...]  # The operator, its arguments and the settings that it ran under.
    results: Any
    line: str


class _Names:
    """Describes values so that those of two calls can be compared."""

    def __init__(self) -> None:
        self.made: Any = WeakIdKeyDictionary()
        self.given: dict[int, object] = {}  # These are held, so that their ids stay theirs.

    def of(self, x: Any) -> Hashable:
        if isinstance(x, list | tuple):
            return tuple(map(self.of, x))
        if isinstance(x, Tensor) and x in self.made:
            return self.made[x]
        if x is None or isinstance(x, _PLAIN):
            return repr(x)  # It tells 1 from 1.0 and 0.0 from -0.0, and finds NaN equal to itself.
        self.given[id(x)] = x
        return _Given(id(x))

    def of_call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if operator is torch.ops.aten.lift_fresh.default:
            # `torch.tensor` fills its result without an operator, and then announces it so.
            (x,) = args
            is_readable = x.is_cpu and x.numel() <= _MAX_CONSTANT
            return operator, self.made.get(x), repr(x.tolist()) if is_readable else object()
        return operator, self.of(args), self.of(sorted(kwargs.items())), kernel_flags()

    def of_outcome(self, outcome: Any) -> Any:
        leaves, structure = tree_flatten(outcome)
        return self.of(leaves), structure


class Log:
    """Of a real call, which `run` makes as if nobody were watching."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self.obstacle: Reason | None = None
        self._names, self._count = _Names(), 0

    def run(self, call: Callable[[], Any]) -> Any:
        outcome = _intercepting(self._note, call)
        self._outcome = self._names.of_outcome(outcome)
        self._refuse_hooks(outcome, "")
        if not torch.is_grad_enabled():  # Otherwise autograd keeps tensors too.
            self._refuse_kept_tensors(outcome)
        return outcome

    def _refuse_kept_tensors(self, outcome: Any) -> None:
        """The trace would show such a side effect too, but takes seconds to make."""
        results = [x for x in tree_flatten(outcome)[0] if isinstance(x, Tensor)]
        returned = {id(x) for result in results for x in (result, result._base)}
        kept = [name for x, name in self._names.made.items() if id(x) not in returned]
        for entry in self.entries if kept else ():
            if kept[0] in tree_flatten(entry.results)[0]:
                self._refuse("it keeps a tensor that it made, as a growing cache does", entry.line)

    def _refuse_hooks(self, values: Any, line: str) -> None:
        """A trace does not show a hook that is registered only when nothing is compiling."""
        for x in tree_flatten(values)[0]:
            if isinstance(x, Tensor) and x in self._names.made and x._backward_hooks:
                self._refuse("it registers a hook on a tensor", line)

    def _note(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call, line = self._names.of_call(operator, args, kwargs), _users_line()
        self._refuse_hooks((args, kwargs), line)
        results = operator(*args, **kwargs)
        if torch.Tag.data_dependent_output in operator.tags or operator in _READ_BACK:
            self._refuse(f"`{operator}` reads a value back from the GPU", line)
        elif operator is torch.ops.aten.lift_fresh.default and not results.is_cpu:
            self._refuse("it copies a constant to the GPU", line)
        self.entries.append(_Entry(call, tree_map(self._name_result, results), line))
        return results

    def _name_result(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if x.layout != torch.strided or x.is_nested:
            self._refuse("it makes a sparse or a nested tensor", _users_line())
        elif x not in self._names.made and id(x) not in self._names.given:
            self._count += 1
            layout = x.shape, x.stride(), x.dtype, x.device, x.requires_grad
            self._names.made[x] = _Made(self._count, *layout)
        return self._names.of(x)

    def _refuse(self, text: str, line: str) -> None:
        self.obstacle = self.obstacle or Reason(text, line)

    def check(self, call: Callable[[], Any]) -> None:
        """Raises NotReplayable unless `call` makes the logged operators, and returns the same.

        No operator runs. Each is answered with uninitialized tensors like those of the real call.
        """
        names, entries = _Names(), iter(self.entries)

        def answer(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            entry = next(entries, None)
            if entry is None or entry.call != names.of_call(operator, args, kwargs):
                raise _mismatch(operator, entry)
            known = {
                names.of(x): x for x in tree_flatten((args, kwargs))[0] if isinstance(x, Tensor)
            }
            return tree_map(functools.partial(_placeholder, names, known), entry.results)

        outcome = _intercepting(answer, call)
        if (entry := next(entries, None)) is not None:
            raise _mismatch("nothing", entry)
        if names.of_outcome(outcome) != self._outcome:
            raise NotReplayable("its trace returns something else than its Python")


def _mismatch(traced: object, entry: _Entry | None) -> NotReplayable:
    real = entry.call[0] if entry else "nothing"
    if real is traced:
        detail = f"calls `{real}` with other arguments or settings"
    else:
        detail = f"calls `{traced}` where its Python calls `{real}`"
    return NotReplayable(f"its trace {detail}", entry.line if entry else "")


def _placeholder(names: _Names, known: dict[Hashable, Tensor], name: Any) -> Any:
    if not isinstance(name, _Made | _Given):
        return name
    if name not in known:
        if isinstance(name, _Given):
            raise NotReplayable("an operator returns a tensor that it was not given")
        x = torch.empty_strided(name.shape, name.strides, dtype=name.dtype, device=name.device)
        known[name] = x.requires_grad_(name.requires_grad)
        names.made[x] = name
    return known[name]
