"""Eager torch's exact bits at the memory limit: for a call, a model, or your own function."""

import pkgutil

# Run from a checkout, this folder hides the installed one, which holds the binary.
__path__ = pkgutil.extend_path(__path__, __name__)

from . import _dispatch, _exports, _extension, jit
from ._add import add, add_, torch_launch_add2
from ._arrays.streamed import streamed_add
from ._elementwise import elementwise
from ._enable import disable, enable, enabled, is_enabled
from ._foreach import foreach_add_, foreach_lerp_
from ._fused import fuse
from ._modules import Add, AddFunction, Sigmoid, SigmoidFunction
from ._operators import add_squares, gated_add, sigmoid, sigmoid_backward
from ._paths import get_include
from ._stats import stats
from ._version import __version__

__all__ = [
    "Add",
    "AddFunction",
    "Sigmoid",
    "SigmoidFunction",
    "__version__",
    "add",
    "add_",
    "add_squares",
    "disable",
    "elementwise",
    "enable",
    "enabled",
    "foreach_add_",
    "foreach_lerp_",
    "fuse",
    "gated_add",
    "get_include",
    "is_enabled",
    "jit",
    "sigmoid",
    "sigmoid_backward",
    "stats",
    "streamed_add",
    "torch_launch_add2",
]

# A new operator in kernel/operators/ needs no Python.
for _name in vars(_extension.C).get("operators", {}).keys() - globals():
    globals()[_name] = _dispatch.unwrapped_operator(_name)

if not isinstance(_extension.C, _extension.Unavailable):
    _exports.watch()

del pkgutil
