"""CuPy and Numba arrays, in place, through __cuda_array_interface__."""

import sys
from typing import Any

import numpy as np

from .raw import Raw, can_write, check_out, common_dtype, launch

_LEGACY_DEFAULT_STREAM = 1


def _new_like(model: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """A library that is not loaded cannot have made `model`, so neither is ever imported here."""
    cupy, numba = sys.modules.get("cupy"), sys.modules.get("numba.cuda")
    if cupy and isinstance(model, cupy.ndarray):
        with model.device:
            return cupy.empty(shape, dtype)
    if numba and hasattr(model, "__cuda_ndarray__"):
        return numba.device_array(shape, dtype, stream=model.stream)
    raise TypeError(f"add2.add: cannot make a new {type(model).__name__}; pass `out`")


def _interface_of(array: Any) -> dict[str, Any]:
    cupy = sys.modules.get("cupy")
    if cupy and isinstance(array, cupy.ndarray):
        with array.device:  # It names the current stream of whichever device is current.
            return array.__cuda_array_interface__
    if hasattr(array, "__cuda_ndarray__"):  # Numba's calls a broadcast array dense.
        return {**array.__cuda_array_interface__, "strides": array.strides}
    return array.__cuda_array_interface__


def add_device_arrays(input: Any, other: Any, alpha: Any, out: Any) -> Any:
    streams: list[int] = []

    def describe(name: str, value: Any) -> Any:
        if not hasattr(value, "__cuda_array_interface__"):
            return value
        interface = _interface_of(value)
        if np.dtype(interface["typestr"]).kind == "V":  # All that it can say of a bfloat16.
            dtype = getattr(value, "dtype", interface["typestr"])
            raise TypeError(f"add2.add: `{name}` has dtype {dtype}, which is not supported")
        if interface.get("mask") is not None:
            raise TypeError(f"add2.add: `{name}` is masked, which is not supported")
        streams.append(interface.get("stream") or _LEGACY_DEFAULT_STREAM)
        return Raw.of(interface)

    inputs = {"input": describe("input", input), "other": describe("other", other)}
    arrays = {name: x for name, x in inputs.items() if isinstance(x, Raw)}
    common = common_dtype(inputs["input"], inputs["other"], alpha)
    shapes = [x.shape for x in arrays.values()]
    if out is None:
        out = _new_like(input if "input" in arrays else other, np.broadcast_shapes(*shapes), common)
    target = describe("out", out)

    check_out(target, common, *shapes)
    if not can_write(target, common):
        raise TypeError(f"add2.add: cannot store {common} in this `out` of dtype {target.dtype}")
    for name, x in arrays.items():
        if not x.is_usable_as(common):
            raise TypeError(f"add2.add: cannot read this `{name}` of dtype {x.dtype} as {common}")
        if target.clobbers(x):
            raise ValueError(f"add2.add: `{name}` overlaps `out` without being the same array")
    launch(target, list(inputs.values()), common, alpha, list(dict.fromkeys(streams)))
    return out
