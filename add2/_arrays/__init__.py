"""add for arrays that are not tensors, by NumPy's rules."""

from typing import Any

import numpy as np
from torch.overrides import is_tensor_like

from .device import add_device_arrays
from .host import add_host_arrays, add_in_numpy

__all__ = ["add_arrays", "add_in_numpy"]


def _is_on_device(value: Any) -> bool:
    return not is_tensor_like(value) and hasattr(value, "__cuda_array_interface__")


def _is_on_host(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def add_arrays(input: Any, other: Any, alpha: Any, out: Any) -> Any:
    """NotImplemented if no argument is an array."""
    arguments = (input, other, out)
    if any(map(_is_on_device, arguments)):
        is_array, kind, add = _is_on_device, "a GPU array", add_device_arrays
    elif any(map(_is_on_host, arguments)):
        is_array, kind, add = _is_on_host, "a NumPy array", add_host_arrays
    else:
        return NotImplemented

    for name, value in {"input": input, "other": other, "alpha": alpha, "out": out}.items():
        is_number = isinstance(value, int | float | complex | np.generic)
        if name == "alpha":
            valid, wanted = is_number, "a number"
        elif name == "out":
            valid, wanted = value is None or is_array(value), kind
        else:
            valid, wanted = is_number or is_array(value), f"{kind} or a number"
        if not valid:
            raise TypeError(f"add2.add: `{name}` must be {wanted} here, not {type(value).__name__}")
    return add(input, other, alpha, out)
