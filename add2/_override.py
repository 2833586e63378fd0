"""The switch that puts our kernels under torch's own `+`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ._extension import C

_lock = threading.Lock()


def _switch(device: str | torch.device, on: bool) -> bool:
    """Returns what the switch was before."""
    kind = torch.device(device).type
    if kind not in ("cuda", "cpu"):
        raise ValueError(f"add2: `device` must be 'cuda' or 'cpu', not {device!r}")
    with _lock:
        return C.set_override(kind == "cuda", on)


def enable(device: str | torch.device = "cuda") -> None:
    """Makes every aten::add on that kind of device run add2's kernels, with the same bits.

    The switch is process-wide. Flip it only while no other thread is running torch operators.
    """
    _switch(device, True)


def disable(device: str | torch.device = "cuda") -> None:
    """Gives aten::add its own kernels back."""
    _switch(device, False)


@contextmanager
def enabled(device: str | torch.device = "cuda") -> Iterator[None]:
    """`enable` for a block, after which the switch is as it was before."""
    before = _switch(device, True)
    try:
        yield
    finally:
        _switch(device, before)
