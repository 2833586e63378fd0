"""Keeps Dynamo from replacing an operator with others that round differently.

Dynamo traces `a.add_(b, alpha=c)` as `a.add_(b * c)`, and a few other operators likewise. A back
end cannot undo that, because the user may have written the second form, and Dynamo's switch for it
is incomplete and global. So Dynamo's handlers are wrapped, and each wrapper asks which back end
the trace is for. Every other back end gets the original handler.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy
from torch._dynamo.convert_frame import CatchErrorsWrapper
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables import ConstantVariable, TorchInGraphFunctionVariable
from torch._dynamo.variables.tensor import SymNodeVariable, TensorVariable
from torch._prims_common import dtype_to_type
from torch.fx import GraphModule

# Each rewritten operator, with the position (if it has one) and the name of its Scalar parameter.
_METHODS = {"add_": "alpha", "addcmul_": "value", "addcdiv_": "value"}
_FUNCTIONS: dict[Callable[..., Any], tuple[int | None, str]] = {
    torch.addcdiv: (None, "value"),
    torch.full: (1, "fill_value"),
    torch._foreach_lerp_: (2, "weight"),
    torch._foreach_pow: (0, "self"),
}

_Test = Callable[[Any], bool]


def prevent_for(is_ours: _Test) -> None:
    """`is_ours` is given Dynamo's wrapper of the back end that a trace is for."""
    for name in _METHODS:
        _keep_method(name, is_ours)
    for function in _FUNCTIONS:
        _keep_function(function, is_ours)
    _skip_optimizers(is_ours)


def restore_constructors(graph: GraphModule) -> None:
    """Dynamo traces `torch.tensor` of tensors or symbols as a reference implementation."""
    for module in graph.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.find_nodes(op="call_function", target=torch._refs.tensor):
                node.target = torch.tensor
                module.recompile()


def _keep_method(name: str, is_ours: _Test) -> None:
    # Earlier versions of Dynamo look a handler up by its name, and later ones in a table.
    entry = getattr(TensorVariable, "tp_methods", {}).get(name)
    original = entry.handler if entry else getattr(TensorVariable, f"method_{name}", None)
    if original is None:
        return

    def handler(self: Any, tx: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(tx.output.compiler_fn):
            return original(self, tx, *args, **kwargs)
        call = functools.partial(self.call_method, tx, name)
        return _trace_whole(tx, call, name, list(args), kwargs, _METHODS[name])

    if entry:
        entry.handler = handler
    else:
        setattr(TensorVariable, f"method_{name}", handler)


def _keep_function(function: Callable[..., Any], is_ours: _Test) -> None:
    handlers = TorchInGraphFunctionVariable._get_handlers()
    original, (position, name) = handlers.get(function), _FUNCTIONS[function]
    if original is None:
        return

    def handler(variable: Any, tx: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(tx.output.compiler_fn):
            return original(variable, tx, *args, **kwargs)
        call = functools.partial(variable.call_function, tx)
        where = position if position is not None and position < len(args) else name
        return _trace_whole(tx, call, function, list(args), kwargs, where)

    handlers[function] = handler


def _trace_whole(
    tx: Any,
    call: Callable[..., Any],
    target: object,
    args: list[Any],
    kwargs: dict[str, Any],
    where: int | str,
) -> Any:
    """Records one node for the operator. A handler that returns None leaves that to Dynamo.

    If the Scalar is a tensor or a symbol, Dynamo would break the graph or specialize on its value.
    The result's shape and dtype do not depend on the value, so the operator is traced with a
    constant, and its node is then given the real argument.
    """
    scalar = args[where] if isinstance(where, int) else kwargs.get(where)
    scalar = None if scalar is None else scalar.realize()
    kind: Any
    if isinstance(scalar, SymNodeVariable):
        kind = scalar.python_type()
    elif isinstance(scalar, TensorVariable) and scalar.ndim == 0:
        kind = dtype_to_type(scalar.dtype)
    else:
        return None
    # Inside a higher-order operator, the scalar has to become an input of the subgraph.
    tracer = tx.output.current_tracer
    proxy = scalar.as_proxy()
    if tracer.parent is not None:
        proxy = tracer.maybe_lift_tracked_freevar_to_input(proxy)
    arguments: Any = args if isinstance(where, int) else kwargs
    arguments[where] = ConstantVariable.create(kind(1))
    result = call(args, kwargs)
    node = next(x for x in reversed(tracer.graph.nodes) if x.target == target)
    (node.update_arg if isinstance(where, int) else node.update_kwarg)(where, proxy.node)
    return result


def _skip_optimizers(is_ours: _Test) -> None:
    """Traced, torch's optimizers compute their step sizes in tensors and not in Python's doubles.

    Their frames therefore run uncompiled. The code is not marked, so other back ends compile it.
    """
    original: Any = CatchErrorsWrapper.__call__
    skip = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)

    @functools.wraps(original)
    def convert(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        module = str(frame.f_globals.get("__name__"))
        # swa_utils has the wrapper around an averaged model, whose calls are to be compiled.
        is_optimizer = module.startswith("torch.optim.") and module != "torch.optim.swa_utils"
        if is_optimizer and is_ours(self):
            return ConvertFrameReturn(frame_exec_strategy=skip, apply_to_code=False)
        return original(self, frame, *args, **kwargs)

    CatchErrorsWrapper.__call__ = convert  # type: ignore[method-assign]
