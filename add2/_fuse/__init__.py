"""The Python half of add2.fuse, which is imported at its first call.

kernel/fuse/ records a function's calls at every run, and comes here only for what it has not seen:

    roles    what a torch function may do
    trial    one call of it, watched on scratch tensors
    steps    what that call does, as ATen operators (graph) on views
    tape     how to run a recording: planner, kernels, formulas, source, execution
    backward its gradients, in the same way
"""

import sys

from .._extension import C
from .explanation import explain
from .lists import CannotRehearse, Rows, foreach
from .roles import role_of, writes
from .steps import learn
from .tape import schedule
from .trial import try_out

__all__ = ["Rows", "explain", "foreach", "learn", "role_of", "schedule", "try_out", "writes"]

C.fuse_start(sys.modules[__name__], CannotRehearse)
