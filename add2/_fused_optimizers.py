"""`fuse(optimizer)`: the optimizer's own `step` runs in a fused scope.

The optimizer only gains a flag. As torch does for its hooks, the wrapper that reads the flag goes
on the optimizer's class. So `step` stays a bound method with its signature, which schedulers and
GradScaler need, and the optimizer holds no reference cycle.
"""

import functools
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from ._fused import engine, never_compile

_FLAG = "_add2_fused"


def _wrapped(step: Callable[..., Any], optimizer_of: Callable[[tuple[Any, ...]], Any]) -> Any:
    """`optimizer_of` is given the arguments of each call."""
    if isinstance(step, MethodType):  # A scheduler will ask for its `__func__`.
        return MethodType(_wrapped(step.__func__, optimizer_of), step.__self__)
    # Any other object, such as a property, would not act the same inside a function.
    if not isinstance(step, FunctionType) or getattr(step, _FLAG, False):
        return step

    @functools.wraps(step)
    def fused_step(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _FLAG not in vars(optimizer := optimizer_of(args)):
            return step(*args, **kwargs)
        return engine(".optimizers").run_step(optimizer, step, args, kwargs)

    never_compile(fused_step)
    setattr(fused_step, _FLAG, True)
    return fused_step


def fuse_optimizer(optimizer: Optimizer) -> None:
    vars(optimizer)[_FLAG] = True
    # A copy on a class that only inherits `step` would hide that of a later class in an MRO.
    kind: Any = next(x for x in type(optimizer).__mro__ if "step" in vars(x))
    kind.step = _wrapped(vars(kind)["step"], lambda args: args[0])
    # A scheduler that was made earlier has put a wrapper of the old method on the instance.
    if "step" in vars(optimizer):
        reference = weakref.ref(optimizer)
        vars(optimizer)["step"] = _wrapped(optimizer.step, lambda _: reference())


@functools.cache
def fuse_every_optimizer() -> None:
    """torch calls this method of each optimizer that is made, copied or unpickled."""
    patch_step = Optimizer._patch_step_function

    def patch_and_fuse_step(optimizer: Optimizer) -> None:
        patch_step(optimizer)
        fuse_optimizer(optimizer)

    Optimizer._patch_step_function = patch_and_fuse_step  # type: ignore[method-assign,assignment]
