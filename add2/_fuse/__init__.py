"""The Python half of add2.fuse. docs/architecture.md leads through the C++ half.

Importing this package puts the recorder in torch's dispatcher, where it stays, idle between calls.
"""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .._extension import C
from . import higher_order, watched
from .purity import Purity

# A report names the innermost line that lies outside these folders.
_LIBRARIES = [f"{folder}{os.sep}" for folder in (torch.__path__[0], Path(__file__).parents[1])]


def _is_pure(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    return Purity(function, [*args, *kwargs.values()]).holds


def _install() -> bool:
    try:
        builtins = list(watched.builtins())
        C.fuse_install(_is_pure, _LIBRARIES)
    except AttributeError as error:
        reason = f"it cannot follow this release of torch: {error}"
    except RuntimeError as error:
        reason = f"another library is in its place. {error}"
    else:
        for builtin, effect in builtins:
            C.fuse_watch(builtin, effect)
        higher_order.skip_recorder()
        return True
    warnings.warn(f"add2.fuse fuses nothing: {reason}", stacklevel=2)
    return False


def _simply_call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


is_installed = _install()
_entries = C.fuse_function, C.fuse_model, C.fuse_step, C.fuse_rows
call_function, call_model, call_step, call_rows = _entries if is_installed else (_simply_call,) * 4
