"""Registers an expression with torch, for all that cannot take the direct way to its kernels:
torch.compile and export, torch.func, dispatch modes and tensor subclasses.

There a number is a 0-dim CPU tensor, and `numbers` has a bit for each operand that is one.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._extension import C
from .source import Formula, Pass


def _bits(flags: Sequence[object]) -> int:
    return sum(1 << i for i, flag in enumerate(flags) if flag)


def _batch_first(in_dims: Sequence[int | None], operands: Sequence[Tensor]) -> list[Tensor]:
    """Under vmap an elementwise operator is itself, once the batch dimensions line up."""
    rank = max(x.dim() - (dim is not None) for x, dim in zip(operands, in_dims, strict=True))
    return [
        x if dim is None else x.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - x.dim()))]
        for x, dim in zip(operands, in_dims, strict=True)
    ]


def _returning_a_tuple(operator: Any) -> Callable[..., tuple[Tensor, ...]]:
    """A closure, because autograd.Function would pass a default argument on by name."""
    return lambda *arguments: tuple(operator(*arguments))


class Registration:
    def __init__(self, formula: Formula, pass_for: Callable[[Pass, int], "C.Expression"]) -> None:
        self._formula, self._pass_for = formula, pass_for
        self._library = torch.library.Library(C.namespace, "FRAGMENT")
        arity = len(formula.inputs)
        # torch.compile's caches, and exported programs, know an operator by its name alone.
        name = f"{formula.name}_{hashlib.sha256(repr(formula).encode()).hexdigest()[:12]}"
        self.forward_op = self._define(name, Pass.VALUE, arity)
        derivative_ops = {
            Pass.GRADIENT: self._define(f"{name}_backward", Pass.GRADIENT, arity + 1),
            Pass.TANGENT: self._define(f"{name}_tangent", Pass.TANGENT, 2 * arity),
        }

        def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            *tensors, ctx.numbers = inputs
            ctx.save_for_backward(*tensors)
            ctx.save_for_forward(*tensors)
            ctx.set_materialize_grads(False)

        def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
            needed = _bits(ctx.needs_input_grad)
            if grad is None or not needed:
                return (None,) * (arity + 1)
            value = pass_for(Pass.VALUE, 0)
            return *value.gradients(ctx.saved_tensors, grad, needed, ctx.numbers), None

        def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
            # The operator has a place for every tangent, and ignores those that are not chosen.
            given = [
                x if t is None else t for x, t in zip(ctx.saved_tensors, tangents, strict=False)
            ]
            chosen = _bits([t is not None for t in tangents])
            return self.call(Pass.TANGENT, chosen, [*ctx.saved_tensors, *given], ctx.numbers)[0]

        def refuse(*_: Any) -> NoReturn:
            raise RuntimeError(
                f"add2.elementwise: `{formula.name}` has a first but no second derivative"
            )

        register_autograd = functools.partial(torch.library.register_autograd, lib=self._library)
        register_autograd(self.forward_op, backward, setup_context=save)
        # torch.func and forward mode know autograd.Function, but not register_autograd.
        self._functions = {
            Pass.VALUE: _function(name, lambda *xs: self.forward_op(*xs), save, backward, jvp)
        }
        for kind, operator in derivative_ops.items():
            register_autograd(operator, refuse)
            self._functions[kind] = _function(
                operator.__name__,
                _returning_a_tuple(operator),
                lambda ctx, inputs, output: None,
                refuse,
                refuse,
            )

    def call(self, kind: Pass, chosen: int, operands: list[Tensor], numbers: int) -> list[Tensor]:
        if kind is Pass.VALUE:
            return [self._functions[kind](*operands, numbers)]
        return list(self._functions[kind](*operands, numbers, chosen))

    def _define(self, name: str, kind: Pass, count: int) -> Any:
        arity = len(self._formula.inputs)
        all_inputs = 0 if kind is Pass.VALUE else (1 << arity) - 1

        def run(is_real: bool, *arguments: Any) -> Any:
            # The dispatcher leaves out trailing arguments that have their default.
            defaults = (0, all_inputs)
            numbers, chosen = arguments[count:] + defaults[len(arguments) - count :]
            operands = list(arguments[:count])
            if kind is Pass.TANGENT:
                operands[arity:] = [t for i, t in enumerate(operands[arity:]) if chosen >> i & 1]
            step = self._pass_for(kind, chosen)
            dtype = step.result_dtype(operands, numbers)
            device = next((x.device for x in operands if not x.is_cpu), operands[0].device)
            # The operand that is broadcast least gives its memory order.
            model = min(
                torch.broadcast_tensors(*operands),
                key=lambda x: sum(isinstance(s, int) and s == 0 for s in x.stride()),
            )
            outputs = [
                torch.empty_like(model, dtype=dtype, device=device)
                for _ in range(kind.outputs(chosen))
            ]
            if is_real:
                step.run_into(outputs, operands, numbers)
            return outputs[0] if kind is Pass.VALUE else outputs

        def batched(info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> Any:
            operands = _batch_first(in_dims[:count], arguments[:count])
            outputs = operator(*operands, *arguments[count:])
            return outputs, 0 if isinstance(outputs, Tensor) else [0] * len(outputs)

        tensors = ", ".join(f"Tensor x{i}" for i in range(count))
        rest = ") -> Tensor" if kind is Pass.VALUE else f", int chosen={all_inputs}) -> Tensor[]"
        schema = f"{name}({tensors}, int numbers=0{rest}"
        self._library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self._library.impl(name, functools.partial(run, True), "CompositeExplicitAutograd")
        operator = getattr(getattr(torch.ops, C.namespace), name).default
        torch.library.register_fake(operator, lambda *xs: run(False, *xs), lib=self._library)
        torch.library.register_vmap(operator, batched, lib=self._library)
        return operator


def _function(name: str, *methods: Callable[..., Any]) -> Callable[..., Any]:
    names = ("forward", "setup_context", "backward", "jvp")
    members = {key: staticmethod(method) for key, method in zip(names, methods, strict=True)}
    function: Any = type(name, (torch.autograd.Function,), {**members, "generate_vmap_rule": True})
    return function.apply
