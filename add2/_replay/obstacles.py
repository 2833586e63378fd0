"""Reasons, visible in one of Dynamo's graphs, why no call of it can be replayed."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from . import recording
from .counters import Reason

# An argument's copy would give other answers to these.
_ASK_FOR_ADDRESSES = ("data_ptr", "const_data_ptr", "storage_offset", "untyped_storage_size")
# cuDNN keeps the state of their dropout outside the generator, where a rehearsal would advance it.
_RECURRENT_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def is_number(x: Any) -> bool:
    """Dynamo passes a float that changes as a tensor on the CPU."""
    return not isinstance(x, Tensor) or (x.dim() == 0 and not recording.supports(x.device))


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
    devices = {x.device for node in _nodes_of(graph) for x in _tensors_of(node)}
    return set(filter(recording.supports, devices))


def line_of(node: Node) -> str:
    """The innermost line outside torch that led to the node."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    lines = [":".join(x) for x in frames if not x[0].startswith(torch.__path__[0])]
    return lines[-1] if lines else ""


def find_obstacle(graph: GraphModule, inputs: Sequence[Any]) -> Reason | None:
    if any(type(x) not in (Tensor, nn.Parameter, int, float, bool, torch.SymInt) for x in inputs):
        return Reason("an argument is not a plain tensor or a number")
    if any(isinstance(x, Tensor) and is_number(x) and x.requires_grad for x in inputs):
        return Reason("a scalar on the CPU needs a gradient")
    nodes = _nodes_of(graph)
    numbers = {x for x in nodes if x.op == "placeholder" and all(map(is_number, _tensors_of(x)))}
    for node in nodes:
        if fault := _fault_of(node, numbers):
            return Reason(f"`{node.name}` {fault}", line_of(node))
    if len(devices_of(graph)) != 1:
        return Reason("it does not run on one GPU")
    return None if recording.has_native_allocator() else Reason("torch's allocator is replaced")


def _fault_of(node: Node, numbers: set[Node]) -> str | None:
    if node.meta.get("unbacked_bindings") and not numbers.issuperset(node.all_input_nodes):
        return "reads a value or a size back from the GPU"
    if _uses_streams(node):
        return "uses a stream or an event"
    if (name := getattr(node.target, "__name__", node.target)) in _ASK_FOR_ADDRESSES:
        return "asks where a tensor lies"
    if name in _RECURRENT_LAYERS:
        return "is a recurrent layer"
    for x in () if node in numbers else _tensors_of(node):
        is_dense = x.layout == torch.strided and not x.is_quantized and not x.is_nested
        if not is_dense or not recording.supports(x.device):
            return "is not a dense tensor on a GPU"
    return None
