"""Reasons, visible in one of Dynamo's graphs, why no call of it can be replayed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

# An argument's copy would give other answers to these.
_ASK_FOR_ADDRESSES = ("data_ptr", "const_data_ptr", "storage_offset", "untyped_storage_size")


def is_number(x: Any) -> bool:
    """Dynamo passes a float that changes as a tensor on the CPU."""
    return not isinstance(x, Tensor) or (x.is_cpu and x.dim() == 0)


def _values_of(node: Node) -> list[Any]:
    return tree_leaves(node.meta.get("example_value"))


def _tensors_of(node: Node) -> list[Tensor]:
    return [x for x in _values_of(node) if isinstance(x, Tensor)]


def _uses_streams(node: Node) -> bool:
    return str(node.target).startswith("streams.") or any(
        isinstance(x, torch.Stream | torch.Event) for x in _values_of(node)
    )


def _nodes_of(graph: GraphModule) -> list[Node]:
    modules = (x for x in graph.modules() if isinstance(x, GraphModule))
    return [node for module in modules for node in module.graph.nodes]


def devices_of(graph: GraphModule) -> set[torch.device]:
    return {x.device for node in _nodes_of(graph) for x in _tensors_of(node) if x.is_cuda}


def find_obstacle(graph: GraphModule, inputs: Sequence[Any]) -> str | None:
    if any(type(x) not in (Tensor, nn.Parameter, int, float, bool, torch.SymInt) for x in inputs):
        return "an argument is not a plain tensor or a number"
    nodes = _nodes_of(graph)
    numbers = {x for x in nodes if x.op == "placeholder" and all(map(is_number, _tensors_of(x)))}
    for node in nodes:
        if node.meta.get("unbacked_bindings") and not numbers.issuperset(node.all_input_nodes):
            return f"`{node.name}` reads a value or a size back from the GPU"
        if _uses_streams(node):
            return f"`{node.name}` uses a stream or an event"
        if getattr(node.target, "__name__", node.target) in _ASK_FOR_ADDRESSES:
            return f"`{node.name}` asks where a tensor lies"
        for x in () if node in numbers else _tensors_of(node):
            if not x.is_cuda or x.layout != torch.strided or x.is_quantized or x.is_nested:
                return f"`{node.name}` is not a dense tensor on a GPU"
    return None if len(devices_of(graph)) == 1 else "it does not run on one GPU"
