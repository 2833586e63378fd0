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

    index = torch.UntypedStorage.__getitem__

    @functools.wraps(index)
    def index_and_note(storage: torch.UntypedStorage, where: Any) -> Any:
        """A slice of a storage is another storage at the same address."""
        if isinstance(where, slice) and storage.device.type in ("cpu", "cuda"):
            C.fuse_note_export(
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            )
        return index(storage, where)

    torch.UntypedStorage.__getitem__ = index_and_note  # type: ignore[method-assign]
    Tensor.__cuda_array_interface__ = property(describe_and_note)  # type: ignore[assignment, method-assign]
