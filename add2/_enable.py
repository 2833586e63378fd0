"""The switch that puts our kernels under torch's own operators."""

import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import torch

from ._extension import C


class _Setting(NamedTuple):
    operators: frozenset[str]
    verify: bool


_settings: dict[str, _Setting | None] = {"cuda": None, "cpu": None}
_lock = threading.Lock()

# The options of `python -m add2 run`, which the program's own calls of `enable` must not cancel.
command_line = SimpleNamespace(exclude=(), verify=False)


def _kind(device: str | torch.device) -> str:
    kind = torch.device(device).type
    if kind not in _settings:
        raise ValueError(f"add2: `device` must be 'cuda' or 'cpu', not {device!r}")
    return kind


def check_names(excluded: Iterable[str]) -> None:
    known = C.enable_forms().keys()
    if unknown := set(excluded) - known:
        raise ValueError(
            f"add2: `exclude` has {', '.join(sorted(map(repr, unknown)))}, "
            f"but the operators are {', '.join(sorted(known))}"
        )


def _setting(exclude: Iterable[str], verify: bool) -> _Setting:
    excluded = {exclude} if isinstance(exclude, str) else set(exclude)
    check_names(excluded)
    operators = frozenset(C.enable_forms()).difference(excluded, command_line.exclude)
    return _Setting(operators, bool(verify) or command_line.verify)


def _is_overridden(form: str, kind: str) -> bool:
    """torch's own kernels are registered by generated files such as RegisterCUDA_0.cpp."""
    keys = rf"^(?:{kind.upper()}|CompositeExplicitAutograd\[alias\]): (.*)"
    places = re.findall(keys, torch._C._dispatch_dump(form), re.MULTILINE)
    return any(not re.search(r"\bRegister\w+\.cpp", place) for place in places)


def _switch(kind: str, setting: _Setting | None) -> None:
    overridden = []
    with _lock:
        if setting != _settings[kind]:
            C.enable_install(kind == "cuda", set(), False)
            if setting:
                overridden = [
                    name
                    for name, forms in C.enable_forms().items()
                    if name in setting.operators and any(_is_overridden(x, kind) for x in forms)
                ]
                free = set(setting.operators.difference(overridden))
                C.enable_install(kind == "cuda", free, setting.verify)
            _settings[kind] = setting
    if overridden:
        warnings.warn(
            f"add2 leaves {', '.join(overridden)} on {kind} alone: another library overrides it",
            stacklevel=3,
        )


def enable(
    device: str | torch.device = "cuda", *, exclude: Iterable[str] = (), verify: bool = False
) -> None:
    """Runs torch's pointwise operators, copies and norms on that device with add2's kernels.

    No bit changes. `exclude` names operators to leave to torch, as `stats()` calls them. With
    `verify`, each call that add2 takes runs in torch too, and raises if a bit differs.

    The switch is process-wide. Flip it only while no other thread is running torch operators.
    """
    _switch(_kind(device), _setting(exclude, verify))


def disable(device: str | torch.device = "cuda") -> None:
    """Gives torch's operators their own kernels back."""
    _switch(_kind(device), None)


@contextmanager
def enabled(
    device: str | torch.device = "cuda", *, exclude: Iterable[str] = (), verify: bool = False
) -> Iterator[None]:
    """`enable` for a block, after which the switch is as it was before."""
    kind = _kind(device)
    before = _settings[kind]
    try:
        _switch(kind, _setting(exclude, verify))
        yield
    finally:
        _switch(kind, before)


def is_verifying() -> bool:
    return any(x and x.verify for x in _settings.values())


def is_enabled(device: str | torch.device = "cuda") -> bool:
    """Whether the switch is on for that kind of device."""
    return _settings[_kind(device)] is not None
