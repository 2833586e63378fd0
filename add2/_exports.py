"""Tells `fuse` of each tensor whose memory is handed to another library.

That library can write the memory unheard, so no work may be deferred on it. A tensor may be
exported long before the first fused call, which is why `import add2` starts the watch. NumPy needs
none: torch marks those storages itself.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ._extension import C


def watch() -> None:
    for to_dlpack in (torch._C._to_dlpack, torch._C._to_dlpack_versioned):
        C.fuse_watch(to_dlpack, C.Effect.EXPORTS)

    describe = vars(Tensor)["__cuda_array_interface__"].fget

    @functools.wraps(describe)
    def describe_and_note(tensor: Tensor) -> Any:
        interface = describe(tensor)
        C.fuse_note_export(tensor)
        return interface

    Tensor.__cuda_array_interface__ = property(describe_and_note)  # type: ignore[assignment, method-assign]
