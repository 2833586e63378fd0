"""Host arrays through the GPU, a chunk at a time."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._add import add_
from .host import add_host_arrays, has_own_arithmetic, raw
from .raw import ENGINE_DTYPES, check_out, common_dtype, stored_as

# One chunk is being filled, one is on the GPU and one is being emptied. Two operands each: 96 MB.
_SLOTS = 3
# A chunk costs about 1 ms in calls and threads: 80 MB take 25 ms in chunks of 8 MB, 18 ms in these,
# and 15 ms in chunks of twice the size, for twice the memory.
_CHUNK_BYTES = 16 << 20


def _copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    """Adding the identity is a copy, with a cast, on all of torch's threads."""
    identity = -np.zeros((), source.dtype) if source.dtype.kind in "fc" else source.dtype.type(0)
    add_host_arrays(source, identity, 1, target)


def streamed_add(
    a: NDArray[Any],
    b: NDArray[Any],
    *,
    out: NDArray[Any] | None = None,
    device: str | torch.device = "cuda",
) -> NDArray[Any]:
    """`numpy.add(a, b, out=out)` on the GPU, with copies in and out overlapped.

    It takes 96 MB of GPU memory at most, whatever the size of the arrays.
    """
    for name, value in {"a": a, "b": b, **({} if out is None else {"out": out})}.items():
        if not isinstance(value, np.ndarray) or has_own_arithmetic(value):
            kind = type(value).__name__
            raise TypeError(f"add2.streamed_add: `{name}` must be a plain NumPy array, not {kind}")
    if torch.device(device).type != "cuda":
        raise ValueError(f"add2.streamed_add: `device` must be a CUDA device, not {device!r}")
    if not torch.cuda.is_available():
        raise RuntimeError(
            "add2.streamed_add needs a CUDA GPU, and torch finds none. add2.add runs on the CPU."
        )

    common = common_dtype(a, b, 1)
    if out is None:
        out = np.empty(np.broadcast_shapes(a.shape, b.shape), common)
    check_out(raw(out), common, a.shape, b.shape)
    # Flattening copies what is not contiguous already.
    sources = [
        np.broadcast_to(x.copy() if raw(out).clobbers(raw(x)) else x, out.shape).reshape(-1)
        for x in (a, b)
    ]
    flat = out.reshape(-1) if out.flags.c_contiguous else np.empty(out.size, out.dtype)
    if out.size:
        _pipeline(flat, sources, common, torch.device(device))
    if not out.flags.c_contiguous:
        out[...] = flat.reshape(out.shape)
    return out


def _pipeline(
    out: NDArray[Any], sources: list[NDArray[Any]], common: np.dtype[Any], device: torch.device
) -> None:
    chunk = min(out.size, _CHUNK_BYTES // common.itemsize)
    # Complex numbers go as pairs of reals, whose sum is NumPy's.
    dtype = ENGINE_DTYPES[stored_as(common)].to_real()
    shape = (_SLOTS, 2, chunk * common.itemsize // dtype.itemsize)
    pinned = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    on_gpu = torch.empty(shape, dtype=dtype, device=device)
    staging = pinned.numpy().view(common)
    streams = [torch.cuda.Stream(device) for _ in range(_SLOTS)]
    for stream in streams:  # Earlier work may still be using the memory that on_gpu was given.
        stream.wait_stream(torch.cuda.current_stream(device))

    parts = [slice(start, start + chunk) for start in range(0, out.size, chunk)]
    try:
        for step in range(len(parts) + _SLOTS):
            slot = step % _SLOTS
            if step >= _SLOTS:
                streams[slot].synchronize()
                finished = out[parts[step - _SLOTS]]
                _copy(finished, staging[slot, 0, : finished.size])
            if step < len(parts):
                with torch.cuda.stream(streams[slot]):
                    for k, source in enumerate(sources):
                        piece = source[parts[step]]
                        _copy(staging[slot, k, : piece.size], piece)
                        on_gpu[slot, k].copy_(pinned[slot, k], non_blocking=True)
                    pinned[slot, 0].copy_(add_(on_gpu[slot, 0], on_gpu[slot, 1]), non_blocking=True)
    finally:
        for stream in streams:
            stream.synchronize()
