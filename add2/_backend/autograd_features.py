"""Gives checkpoints and custom autograd functions their eager meaning.

Dynamo traces both for AOTAutograd. Run as they are, a checkpoint's node does not restore the random
state, and a function's backward pass cannot be differentiated again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.exc import unimplemented
from torch._dynamo.variables import higher_order_ops
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from .._fused import FusedModel


def leave_untraced_for(is_ours: Callable[[Any], bool]) -> None:
    """Breaks the graph at those that a graph cannot hold exactly, wherever a break is allowed."""

    def is_reentrant(kwargs: dict[str, Any]) -> bool:
        """Such a checkpoint accumulates its weights' gradients itself, and so in another order."""
        return "use_reentrant" not in kwargs or kwargs["use_reentrant"].as_python_constant()

    def wrap(variable: type[Any], is_inexact: Callable[[dict[str, Any]], bool]) -> None:
        original = variable.call_function

        def call_function(self: Any, tx: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            root = tx.output.root_tx
            may_break = not (root.one_graph or tx.error_on_graph_break)
            is_outermost = tx.output.current_tracer.parent is None
            if is_ours(tx.output.compiler_fn) and may_break and is_outermost and is_inexact(kwargs):
                why = "add2 runs this call uncompiled, so that its gradients are eager's."
                unimplemented(gb_type="add2", context=variable.__name__, explanation=why, hints=[])
            return original(self, tx, args, kwargs)

        variable.call_function = call_function

    wrap(higher_order_ops.CheckpointHigherOrderVariable, is_reentrant)
    wrap(higher_order_ops.AutogradFunctionApplyVariable, lambda _: True)


def restore(graph: GraphModule) -> None:
    """Mends those that were traced."""
    for module in graph.modules():
        if not isinstance(module, GraphModule):
            continue
        for node in module.graph.nodes:
            if mended := _MENDED.get(getattr(node.target, "__name__", "")):
                node.target = mended
                module.recompile()


def _checkpoint(body: GraphModule, /, *args: Any, **options: Any) -> Any:
    if context_fn := body.meta.get("_checkpoint_context_fn"):
        options["context_fn"] = context_fn
    # The body's own __call__ would print the exception with which a recomputation stops early.
    return checkpoint(FusedModel(body.forward), *args, **options)


def _apply_function(*args: Any, **options: Any) -> Any:
    results = torch.ops.higher_order.autograd_function_apply(*args, **options)
    for node in {getattr(x, "grad_fn", None) for x in tree_leaves(results)}:
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            node.register_prehook(_refuse_create_graph)
    return results


def _refuse_create_graph(_: Any) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "add2: an autograd.Function that was traced into a graph has no second derivative. "
            "Compile without fullgraph=True, or use add2.fuse."
        )


_MENDED: dict[str, Callable[..., Any]] = {
    "tag_activation_checkpoint": _checkpoint,
    "autograd_function_apply": _apply_function,
}
