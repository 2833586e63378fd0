"""The elementwise operators besides add. All broadcast, promote and differentiate as torch's do."""

from torch import Tensor

from ._dispatch import dispatch, with_shortcut


@with_shortcut
def sigmoid(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / (1 + exp(-input))`. Integers give the default floating dtype."""
    return dispatch("sigmoid", out, input=input)


@with_shortcut
def sigmoid_backward(grad: Tensor, output: Tensor) -> Tensor:
    """`grad * (1 - output) * output`, where `output` is what `sigmoid` returned."""
    return dispatch("sigmoid_backward", None, grad=grad, output=output)


@with_shortcut
def add_squares(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`a*a + b*b` in one pass, and both gradients in one more.

    float32 and float64 get the bits of that expression. 16-bit floats are computed in float32 and
    rounded once.
    """
    return dispatch("add_squares", out, a=a, b=b)


@with_shortcut
def gated_add(
    residual: Tensor, gate: Tensor, update: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """The bits of eager `residual + gate * update`, in one pass."""
    return dispatch("gated_add", out, residual=residual, gate=gate, update=update)
