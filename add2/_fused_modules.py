"""`fuse(module)`: every outermost call of the module, or of one of its submodules, is fused.

The module itself only gains a flag, which is plain data. So it holds no reference cycle, it can be
copied, scripted and patched as ever, and its pickle opens without add2. The behaviour comes from
descriptors, one on `nn.Module` for the calls, and three on the module's class for its attributes.
"""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Set
from typing import Any

from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling

from ._extension import C
from ._fused import FusedModel, engine, never_compile
from ._stats import model_calls

# In a module's __dict__: True if it was given to `fuse`, and False for one of its submodules.
_FLAG = "_add2_fused"
# In the __dict__ of a module that may replay, and of its submodules.
_REPLAY_FLAG = "_add2_replays"


class _Thread(threading.local):
    is_unfused = False
    # The ids of the replay regions inside the module that is being called. None outside any.
    regions: Set[int] | None = None


thread = _Thread()


class _FusedCall:
    """Stands in for `nn.Module._compiled_call_impl`, which `Module.compile` sets on an instance.

    Unless it is None, calling the module calls it in place of `_call_impl`.
    """

    covers_every_module = replays_every_module = False
    call_of: Any = None  # That of add2._regions.region, once replay has been asked for.

    def __get__(self, module: nn.Module | None, owner: type) -> Callable[..., Any] | None:
        if is_dynamo_compiling() or module is None:
            return None
        # Most calls are of a region's submodules, and must cost next to nothing.
        may_replay = self.call_of and ((regions := thread.regions) is None or id(module) in regions)
        if may_replay and (call := self._replaying_call(module, is_block=regions is not None)):
            return call
        if C.fuse_is_recording():
            return None
        if (_FLAG not in module.__dict__ and not self.covers_every_module) or thread.is_unfused:
            return None
        return functools.partial(_call_fused, type(module), module._call_impl)

    def _replaying_call(self, module: nn.Module, is_block: bool) -> Callable[..., Any] | None:
        if not (is_block or self.replays_every_module or _REPLAY_FLAG in module.__dict__):
            return None
        # Inside torch.compile, Dynamo would trace the frames that decide about a replay.
        if thread.is_unfused or get_eval_frame_callback() is not None:
            return None
        call = self.call_of(module, is_block)
        if call is None or C.fuse_is_recording():
            return call
        return functools.partial(_call_fused, type(module), call)


def _call_fused(kind: type, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    model_calls[kind.__name__] += 1
    return engine().call_model(call, args, kwargs)


class Unfused:
    """A fused module's `__wrapped__`. The module itself would send inspect.unwrap in circles."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        before, thread.is_unfused = thread.is_unfused, True
        try:
            return self._module(*args, **kwargs)
        finally:
            thread.is_unfused = before

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._module, name)


_ATTRIBUTES: dict[str, Callable[[nn.Module], Any]] = {
    "__wrapped__": Unfused,
    "explain": lambda module: FusedModel(module.__call__).explain,
    "foreach": lambda module: FusedModel(module.__call__).foreach,
}


class _Attribute:
    """On the class of a module that was given to `fuse`. Its other instances lack the attribute."""

    def __init__(self, kind: type[nn.Module], name: str) -> None:
        self._kind, self._name = kind, name

    def __get__(self, module: nn.Module | None, owner: type) -> Any:
        if module is None:
            raise AttributeError(self._name)
        # A submodule, a parameter or a buffer may have the same name, and then wins.
        for members in (module._modules, module._parameters, module._buffers):
            if self._name in members:
                return members[self._name]
        # So does the attribute of a subclass's later base class. Dynamo cannot trace that lookup.
        if not is_dynamo_compiling() and isinstance(module, self._kind):
            with contextlib.suppress(AttributeError):
                return getattr(super(self._kind, module), self._name)
        if not module.__dict__.get(_FLAG):
            raise AttributeError(self._name)
        return _ATTRIBUTES[self._name](module)


@functools.cache
def _install() -> None:
    never_compile(_FusedCall.__get__)
    never_compile(_FusedCall._replaying_call)
    never_compile(_call_fused)
    nn.Module._compiled_call_impl = _FusedCall()  # type: ignore[assignment]
    every_name = nn.Module.__dir__

    def names(module: nn.Module) -> list[str]:
        return [x for x in every_name(module) if x not in _ATTRIBUTES or hasattr(module, x)]

    nn.Module.__dir__ = names  # type: ignore[method-assign]


def _install_replay() -> None:
    region = importlib.import_module("._regions.region", __package__)
    _FusedCall.call_of = staticmethod(region.call_of)


def fuse_module(module: nn.Module, replay: bool = False) -> None:
    _install()
    if replay:
        _install_replay()
    for submodule in module.modules():
        vars(submodule).setdefault(_FLAG, False)
        if replay:
            vars(submodule)[_REPLAY_FLAG] = True
    vars(module)[_FLAG] = True
    # A bare nn.Module gets no attributes, since every other class would inherit them.
    for name in _ATTRIBUTES.keys() - dir(type(module)) if type(module) is not nn.Module else ():
        setattr(type(module), name, _Attribute(type(module), name))


def fuse_every_module(replay: bool = False) -> None:
    _install()
    if replay:
        _install_replay()
    _FusedCall.covers_every_module, _FusedCall.replays_every_module = True, replay
