"""NumPy arrays, on the threaded CPU back end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .raw import Raw, can_write, check_out, common_dtype, launch


def raw(array: NDArray[Any]) -> Raw:
    return Raw.of(array.__array_interface__)


def has_own_arithmetic(value: Any) -> bool:
    """True of masked arrays, matrices and arrays with units, which are more than their memory."""
    return isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap)


def new_output(inputs: list[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Of the broadcast shape, and in the memory order that a ufunc would choose."""
    arrays = [np.asarray(x) for x in inputs if isinstance(x, np.ndarray)]
    dtypes = [*(x.dtype for x in arrays), dtype]
    return np.nditer([*arrays, None], ["zerosize_ok"], op_dtypes=dtypes).operands[-1]


def add_in_numpy(input: Any, other: Any, alpha: Any, out: Any, common: Any = None) -> Any:
    """For subclasses, and for torch.compile, which traces NumPy but not us or np.result_type."""
    if type(alpha) is not int or alpha != 1:
        if common is None:
            # A product with ones of the sum's dtype widens `other` without naming a dtype.
            other = np.ones_like(input + other * alpha) * other * alpha
        else:
            other = np.multiply(alpha, other, dtype=common)
    return np.add(input, other, out=out)


def add_host_arrays(input: Any, other: Any, alpha: Any, out: Any) -> Any:
    common = common_dtype(input, other, alpha)
    if any(map(has_own_arithmetic, (input, other, out))):
        return add_in_numpy(input, other, alpha, out, common)

    inputs = [input, other]
    target = out
    if out is not None:
        check_out(raw(out), common, np.shape(input), np.shape(other))
    if out is None or not can_write(raw(out), common):
        target = new_output([input, other, out], common)

    # Only the unusual is copied: foreign byte order, misalignment, an overlap with the output.
    for i, x in enumerate(inputs):
        if isinstance(x, np.ndarray) and (
            not raw(x).is_usable_as(common) or raw(target).clobbers(raw(x))
        ):
            inputs[i] = np.array(x, common)
    launch(
        raw(target), [raw(x) if isinstance(x, np.ndarray) else x for x in inputs], common, alpha, []
    )

    if out is None or out is target:
        return target
    np.copyto(out, target)
    return out
