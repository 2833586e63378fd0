"""torch.add's exact bits at the memory limit on every layout."""

import pkgutil

# Run from a checkout, this folder hides the installed one, which holds the binary.
__path__ = pkgutil.extend_path(__path__, __name__)

from ._add import add, add_, torch_launch_add2
from ._modules import Add, AddFunction
from ._override import disable, enable, enabled
from ._version import __version__

__all__ = [
    "Add",
    "AddFunction",
    "__version__",
    "add",
    "add_",
    "disable",
    "enable",
    "enabled",
    "torch_launch_add2",
]

del pkgutil
