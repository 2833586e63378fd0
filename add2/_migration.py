"""Opens the modules that add2 0.3 pickled.

Their state has a fused `forward`, and four helpers whose functions `_fused` no longer has.
Each such module is turned into one that `fuse` would make today.
"""

import functools
from typing import Any

from torch import nn

from ._fused import FusedModel
from ._fused_modules import fuse_module


class _Helper:
    """What the unpickler gets for each of the old names. It is dropped from the module's state."""


def _is_helper(value: Any) -> bool:
    return isinstance(value, _Helper) or (
        type(value) is functools.partial and value.func is _Helper
    )


@functools.cache
def old_helper() -> type:
    """The unpickler asks for this before it sets the state of the module that holds it."""
    set_state = nn.Module.__setstate__

    def migrate(module: nn.Module, state: dict[str, Any]) -> None:
        if not _is_helper(state.get("__wrapped__")):
            return set_state(module, state)
        state = {name: x for name, x in state.items() if not _is_helper(x)}
        # Another library may have wrapped our forward, or we a forward of theirs.
        if isinstance(state["forward"], FusedModel):
            state["forward"] = state["forward"].__wrapped__
        if getattr(state["forward"], "__func__", None) is type(module).forward:
            del state["forward"]
        set_state(module, state)
        return fuse_module(module)

    nn.Module.__setstate__ = migrate  # type: ignore[method-assign]
    return _Helper
