"""An add of host arrays in Numba, as a peer."""

from typing import Any

from numba import cuda

THREADS = 256


@cuda.jit  # type: ignore[untyped-decorator]
def _kernel(a: Any, b: Any, out: Any) -> None:
    i = cuda.grid(1)
    if i < out.size:
        out[i] = a[i] + b[i]


def implicit_copies(a: Any, b: Any, out: Any) -> None:
    """Numba copies every host array to the GPU, and back."""
    _kernel[-(-out.size // THREADS), THREADS](a, b, out)


def explicit_copies(a: Any, b: Any, out: Any) -> None:
    result = cuda.device_array_like(out)
    implicit_copies(cuda.to_device(a), cuda.to_device(b), result)
    result.copy_to_host(out)
