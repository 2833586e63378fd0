"""The contenders for a case. Each is given the operands, and returns the work to time, or None."""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

import add2
from add2._extension import C
from timing import Work

Operands = tuple[Tensor, ...]

EAGER: dict[str, Callable[..., Any]] = {
    "add": torch.add,
    "sigmoid": torch.sigmoid,
    "sigmoid_backward": torch.ops.aten.sigmoid_backward.default,
    "add_squares": lambda a, b: a * a + b * b,
    "add_squares gradients": lambda a, b, grad: (2 * (grad * a), 2 * (grad * b)),
    "gated_add": lambda residual, gate, update: residual + gate * update,
}


def ours(operator: str, operands: Operands) -> Work:
    if operator != "add_squares gradients":
        return partial(getattr(add2, operator), *operands)
    a, b, grad = operands
    output: Any = add2.add_squares(a.detach().requires_grad_(), b.detach().requires_grad_())
    # The node is called as the autograd engine calls it, but on the current stream.
    return torch.no_grad()(lambda: output.grad_fn(grad))


def eager(operator: str, operands: Operands) -> Work:
    return partial(EAGER[operator], *operands)


def _is_dense_add(operator: str, operands: Operands) -> bool:
    first = operands[0]
    return (
        operator == "add"
        and first.is_cuda
        and all(
            x.is_contiguous() and (x.shape, x.dtype) == (first.shape, first.dtype) for x in operands
        )
    )


def naive(operator: str, operands: Operands, out: Tensor | None = None) -> Work | None:
    """The tutorials' kernel: a float a thread."""
    if (
        not _is_dense_add(operator, operands)
        or operands[0].dtype != torch.float32
        or not C.cuda_architectures
    ):
        return None
    a, b = operands

    def work() -> Tensor:
        c = torch.empty_like(a) if out is None else out
        C._naive_add(c, a, b)
        return c

    return work


def compiled(operator: str, operands: Operands) -> Work:
    torch.compiler.reset()
    function = EAGER[operator]
    return partial(torch.compile(lambda *xs: function(*xs), dynamic=False), *operands)


def triton(operator: str, operands: Operands) -> Work | None:
    from triton_add import triton_add

    return partial(triton_add, *operands) if _is_dense_add(operator, operands) else None


def on_torch_stream(function: Callable[..., Any], operands: Operands) -> Work | None:
    """Runs a CuPy function on the tensors' memory. CuPy has no bfloat16."""
    import cupy

    if any(x.dtype == torch.bfloat16 or not x.is_cuda for x in operands):
        return None
    arrays = [cupy.from_dlpack(x) for x in operands]

    def work() -> Any:
        # Only while a graph is being captured is torch off the default stream.
        if handle := torch._C._cuda_getCurrentRawStream(operands[0].get_device()):
            with cupy.cuda.ExternalStream(handle):
                return function(*arrays)
        return function(*arrays)

    return work


def cupy(operator: str, operands: Operands) -> Work | None:
    import cupy

    return on_torch_stream(cupy.add, operands) if operator == "add" else None


OPTIONAL: dict[str, Callable[[str, Operands], Work | None]] = {
    "compile": compiled,
    "triton": triton,
    "cupy": cupy,
}


def available(names: list[str], device: str) -> list[str]:
    """Those that can run here. The others are reported."""
    found = []
    for name in names:
        if name != "compile" and device != "cuda":
            print(f"skipping {name}: it needs a GPU", file=sys.stderr)
        elif name in ("triton", "cupy") and not importlib.util.find_spec(name):
            print(f"skipping {name}: it is not installed", file=sys.stderr)
        else:
            found.append(name)
    return found


def check(name: str, result: Any, expected: Any, exact: bool, operands: Operands = ()) -> None:
    """Before anything is timed. A peer that fuses may skip a rounding to the operands' dtypes."""
    if not isinstance(expected, tuple):
        result, expected = (result,), (expected,)
    for got, wanted in zip(result, expected, strict=True):
        got = got if isinstance(got, Tensor) else from_dlpack(got)
        steps = [torch.finfo(x.dtype).eps for x in (wanted, *operands) if x.is_floating_point()]
        tolerance = 0 if exact else 8 * max(steps, default=0)
        is_close = torch.equal(got, wanted) or torch.allclose(
            got, wanted, tolerance, tolerance, equal_nan=True
        )
        if got.dtype != wanted.dtype or not is_close:
            raise SystemExit(f"{name} gave a wrong result")
