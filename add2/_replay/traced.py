"""What is known about one of Dynamo's graphs, whichever weights it is called with."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from . import casts
from .counters import Reason
from .effects import Effects, find_effects
from .obstacles import devices_of, find_obstacle, is_number


class TracedGraph:
    """The lists are of the positions of arguments.

    Parameters, buffers and static caches are resident: they are used where they lie. Other tensors
    are transient, and are copied in unless `buffers.can_copy` says that they must stay in place.
    """

    effects: Effects  # Set by `analyze`.

    def __init__(self, graph: GraphModule, inputs: Sequence[Any], run: Callable[..., Any]) -> None:
        self.run, self._graph = run, graph
        self.numbers = [i for i, x in enumerate(inputs) if is_number(x)]
        self.tensors = [i for i in range(len(inputs)) if i not in self.numbers]
        placeholders = list(graph.graph.find_nodes(op="placeholder"))
        self.resident = [i for i in self.tensors if _is_resident(inputs[i], placeholders[i].meta)]
        self.transient = [i for i in self.tensors if i not in self.resident]
        self.differentiable = [i for i in self.tensors if inputs[i].requires_grad]
        self.castable = [i for i in self.differentiable if inputs[i].dtype == torch.float32]
        self.weights = [i for i in self.resident if casts.may_be_cached(inputs[i])]
        self.has_subgraphs = any(isinstance(x, GraphModule) for x in graph.children())
        self.rehearsed: set[Hashable] = set()
        self.is_analyzed = False
        self.obstacle = find_obstacle(graph, inputs)  # Why no call of it can be replayed.
        if not self.obstacle:
            (self.device,) = devices_of(graph)

    def analyze(self, args: Sequence[Any]) -> None:
        try:
            self.effects = find_effects(self._graph, args, self.numbers)
        except Exception as error:
            self.obstacle = Reason(f"it does not run on fake tensors: {error!r}".split("\n")[0])
        else:
            if not self.effects.written.isdisjoint(self.numbers):
                self.obstacle = Reason("it may write a tensor on the CPU")
        self.is_analyzed = True  # Only now may another thread rely on the outcome.


def _is_resident(x: Tensor, meta: dict[str, Any]) -> bool:
    is_static = meta.get("tensor_dict", {}).get("_dynamo_static_input_type") or getattr(
        x, "_dynamo_static_input_type", None
    )
    return isinstance(x, nn.Parameter) or (bool(is_static) and not x.requires_grad)
