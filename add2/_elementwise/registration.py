"""Registers an expression with torch, for all that cannot take the direct way to its kernels:
torch.compile and export, torch.func, dispatch modes and tensor subclasses."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._extension import C
from .source import Formula


def _new_outputs(operands: tuple[Tensor, ...], arity: int) -> list[Tensor]:
    """Used by the real kernel and the fake one alike, so that they agree on strides."""
    stand_ins = [x.new_empty((1,) * min(x.dim(), 1), device="meta") for x in operands[:arity]]
    dtype = functools.reduce(torch.add, stand_ins).dtype
    if not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    device = next((x.device for x in operands if x.device.type != "cpu"), operands[0].device)
    # The operand that is broadcast least gives its memory order.
    model = min(
        torch.broadcast_tensors(*operands),
        key=lambda x: sum(isinstance(s, int) and s == 0 for s in x.stride()),
    )
    count = 1 if len(operands) == arity else arity
    return [torch.empty_like(model, dtype=dtype, device=device) for _ in range(count)]


def _batch_first(in_dims: tuple[int | None, ...], operands: tuple[Tensor, ...]) -> list[Tensor]:
    """Under vmap an elementwise operator is itself, once the batch dimensions line up."""
    rank = max(x.dim() - (dim is not None) for x, dim in zip(operands, in_dims, strict=True))
    return [
        x if dim is None else x.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - x.dim()))]
        for x, dim in zip(operands, in_dims, strict=True)
    ]


class Registration:
    def __init__(self, formula: Formula, run: Callable[[list[Tensor], list[Tensor]], None]) -> None:
        self._formula, self._run = formula, run
        self._library = torch.library.Library(C.namespace, "FRAGMENT")
        arity = len(formula.inputs)
        # torch.compile's caches know an operator by its name alone.
        name = f"{formula.name}_{hashlib.sha256(repr(formula).encode()).hexdigest()[:12]}"
        self.forward_op = self._define(name, arity, "Tensor", lambda outputs: outputs[0])
        self._backward_op = self._define(f"{name}_backward", arity + 1, "Tensor[]", list)

        def save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
            return self.gradients([*ctx.saved_tensors, grad])

        def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
            inputs = ctx.saved_tensors
            slopes = self.gradients([*inputs, torch.ones((), device=inputs[0].device)])
            return functools.reduce(torch.add, map(torch.mul, slopes, tangents))

        def refuse(*_: Any) -> NoReturn:
            raise RuntimeError(
                f"add2.elementwise: `{formula.name}` has a first but no second derivative"
            )

        torch.library.register_autograd(
            self.forward_op, backward, setup_context=save, lib=self._library
        )
        torch.library.register_autograd(self._backward_op, refuse, lib=self._library)
        # torch.func and forward mode know autograd.Function, but not register_autograd.
        self.forward = _function(name, lambda *xs: self.forward_op(*xs), save, backward, jvp)
        self._backward = _function(
            f"{name}_backward",
            lambda *xs: tuple(self._backward_op(*xs)),
            lambda ctx, inputs, output: None,
            refuse,
            refuse,
        )

    def gradients(self, inputs_and_grad: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self._backward(*inputs_and_grad))

    def _define(
        self, name: str, operands: int, returns: str, result: Callable[[list[Tensor]], Any]
    ) -> Any:
        arity = len(self._formula.inputs)

        def real(*tensors: Tensor) -> Any:
            outputs = _new_outputs(tensors, arity)
            self._run(list(tensors), outputs)
            return result(outputs)

        def fake(*tensors: Tensor) -> Any:
            return result(_new_outputs(tensors, arity))

        def batched(info: Any, in_dims: tuple[int | None, ...], *tensors: Tensor) -> Any:
            outputs = operator(*_batch_first(in_dims, tensors))
            return outputs, 0 if isinstance(outputs, Tensor) else [0] * arity

        parameters = ", ".join(f"Tensor x{i}" for i in range(operands))
        self._library.define(
            f"{name}({parameters}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,)
        )
        self._library.impl(name, real, "CompositeExplicitAutograd")
        operator = getattr(getattr(torch.ops, C.namespace), name).default
        torch.library.register_fake(operator, fake, lib=self._library)
        torch.library.register_vmap(operator, batched, lib=self._library)
        return operator


def _function(name: str, *methods: Callable[..., Any]) -> Callable[..., Any]:
    names = ("forward", "setup_context", "backward", "jvp")
    members = {key: staticmethod(method) for key, method in zip(names, methods, strict=True)}
    function: Any = type(name, (torch.autograd.Function,), {**members, "generate_vmap_rule": True})
    return function.apply
