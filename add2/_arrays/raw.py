"""Describes arrays to the engine, through NumPy's array interface or its CUDA twin."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._extension import C

_NAMES = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
ENGINE_DTYPES: dict[np.dtype[Any], torch.dtype] = {
    np.dtype(name): getattr(torch, name) for name in _NAMES.split()
}


def stored_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The engine lacks the wider unsigned types, but they add as the signed ones do."""
    return np.dtype(f"i{dtype.itemsize}") if dtype.kind == "u" and dtype.itemsize > 1 else dtype


@dataclass(frozen=True)
class Raw:
    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    read_only: bool

    @classmethod
    def of(cls, interface: dict[str, Any]) -> "Raw":
        dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
        dense = tuple(dtype.itemsize * math.prod(shape[d + 1 :]) for d in range(len(shape)))
        strides = zip(interface.get("strides") or dense, shape, strict=True)
        address, read_only = interface["data"]
        return cls(
            address, dtype, shape, tuple(step if n > 1 else 0 for step, n in strides), read_only
        )

    def is_usable_as(self, common: np.dtype[Any]) -> bool:
        """Whether the engine can read or write this in place, in a call of that dtype."""
        aligned = all(x % self.dtype.itemsize == 0 for x in (self.address, *self.strides))
        return aligned and (self.dtype == common or self.dtype in ENGINE_DTYPES)

    def repeats_elements(self) -> bool:
        return any(step == 0 and n > 1 for step, n in zip(self.strides, self.shape, strict=True))

    def clobbers(self, source: "Raw") -> bool:
        """Whether writing this might change elements of `source` before they are read."""
        if 0 in self.shape or (self.address, self.shape, self.strides, self.dtype.itemsize) == (
            source.address,
            source.shape,
            source.strides,
            source.dtype.itemsize,
        ):
            return False
        (low, high), (source_low, source_high) = self._bounds(), source._bounds()
        return low < source_high and source_low < high

    def _bounds(self) -> tuple[int, int]:
        reach = [step * (n - 1) for step, n in zip(self.strides, self.shape, strict=True)]
        low, high = sum(min(x, 0) for x in reach), sum(max(x, 0) for x in reach)
        return self.address + low, self.address + high + self.dtype.itemsize


def common_dtype(input: Any, other: Any, alpha: Any) -> np.dtype[Any]:
    """NumPy's result type, in which Python's numbers are weak."""
    named = {"input": input, "other": other}
    if type(alpha) is not int or alpha != 1:
        named["alpha"] = alpha
    for name, value in named.items():
        dtype = getattr(value, "dtype", None)
        if dtype is not None and (dtype.kind not in "biufc" or dtype.char in "gG"):
            raise TypeError(f"add2.add: `{name}` has dtype {dtype}, which is not supported")
    # Not the dtypes of NumPy's own objects: NumPy 1 looks at a scalar's value.
    return np.result_type(*(x.dtype if isinstance(x, Raw) else x for x in named.values()))


def check_out(out: Raw, common: np.dtype[Any], *shapes: tuple[int, ...]) -> None:
    if out.read_only:
        raise ValueError("add2.add: `out` is read-only")
    if out.dtype.kind not in "biufc" or not np.can_cast(common, out.dtype, "same_kind"):
        raise TypeError(
            f"add2.add: the result's dtype {common} cannot be cast to `out`'s {out.dtype}"
        )
    if (shape := np.broadcast_shapes(out.shape, *shapes)) != out.shape:
        raise ValueError(f"add2.add: `out` has shape {out.shape}, but the result has shape {shape}")


def can_write(out: Raw, common: np.dtype[Any]) -> bool:
    """Whether the engine's store into `out` is NumPy's cast."""
    widens = common in ENGINE_DTYPES and np.can_cast(common, out.dtype, "safe")
    return (
        out.is_usable_as(common) and (out.dtype == common or widens) and not out.repeats_elements()
    )


def launch(
    out: Raw, inputs: list[Any], common: np.dtype[Any], alpha: Any, streams: list[int]
) -> None:
    """Each input is a Raw or a number."""
    operands = [out, *inputs, *([] if alpha == 1 else [alpha])]
    # As arrays, numbers are cast by NumPy's rules, and have an address.
    operands = [x if isinstance(x, Raw) else np.asarray(x, common) for x in operands]

    def describe(x: Any) -> tuple[int, torch.dtype, list[int] | None]:
        dtype = ENGINE_DTYPES[stored_as(x.dtype)]
        if not isinstance(x, Raw):
            return x.ctypes.data, dtype, None
        missing = [0] * (len(out.shape) - len(x.shape))
        return x.address, dtype, missing + [step // x.dtype.itemsize for step in x.strides]

    C.add_arrays(
        out.shape, ENGINE_DTYPES[stored_as(common)], list(map(describe, operands)), streams
    )
