"""autograd.Function and nn.Module wrappers, for code that is written in terms of them.

The functions that they wrap are differentiable already, in C++, and cost less to call.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._add import add
from ._dispatch import Number
from ._operators import sigmoid, sigmoid_backward


class _OrdinaryClass(torch.autograd.function.FunctionMeta):
    """torch.compile refuses a Function that has a `jvp`, and knows one by its exact metaclass.

    With this one it traces into `apply` instead, as it would into any other class's method.
    """


class AddFunction(torch.autograd.Function, metaclass=_OrdinaryClass):
    """`AddFunction.apply(input, other)`."""

    generate_vmap_rule = True

    @staticmethod
    def apply(input: Tensor, other: Tensor) -> Tensor:
        if is_dynamo_compiling():
            return add(input, other)
        return super(AddFunction, AddFunction).apply(input, other)

    @staticmethod
    def forward(input: Tensor, other: Tensor) -> Tensor:
        return add(input, other)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.is_real = [isinstance(x, Tensor) and not x.is_complex() for x in inputs]
        ctx.shape, ctx.dtype = output.shape, output.dtype
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None
        # The engine sums each over its broadcast dimensions, and casts it.
        return tuple(
            (grad.real if is_real and grad.is_complex() else grad) if needed else None
            for needed, is_real in zip(ctx.needs_input_grad, ctx.is_real, strict=True)
        )

    @staticmethod
    def jvp(ctx: Any, input_tangent: Tensor | None, other_tangent: Tensor | None) -> Tensor:
        tangents = (0 if tangent is None else tangent for tangent in (input_tangent, other_tangent))
        return add(*tangents).to(ctx.dtype).expand(ctx.shape)


class Add(torch.nn.Module):
    """`Add()(input, other)` is `add(input, other)`."""

    def forward(self, input: Tensor, other: Tensor | Number) -> Tensor:
        return add(input, other)


class SigmoidFunction(torch.autograd.Function, metaclass=_OrdinaryClass):
    """`SigmoidFunction.apply(input)`. It saves its output, which is all that the gradient needs."""

    generate_vmap_rule = True

    @staticmethod
    def apply(input: Tensor) -> Tensor:
        if is_dynamo_compiling():
            return sigmoid(input)
        return super(SigmoidFunction, SigmoidFunction).apply(input)

    @staticmethod
    def forward(input: Tensor) -> Tensor:
        return sigmoid(input)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(output)
        ctx.save_for_forward(output)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return None if grad is None else sigmoid_backward(grad, *ctx.saved_tensors)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return sigmoid_backward(tangent.conj(), *ctx.saved_tensors).conj()


class Sigmoid(torch.nn.Module):
    """`Sigmoid()(input)` is `sigmoid(input)`."""

    def forward(self, input: Tensor) -> Tensor:
        return sigmoid(input)
