"""`torch.compile(f, backend="add2")`. torch finds it through an entry point.

Dynamo's graph calls the very operators that the function would, so it is simply run under `fuse`.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from .._fused import FusedModel
from .replayed import Replayed

_MODES = (None, "default", "reduce-overhead")


def compile_graph(
    graph: GraphModule,
    example_inputs: list[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    if mode not in _MODES:
        raise ValueError(f"add2: `mode` must be 'default' or 'reduce-overhead', not {mode!r}")
    if options:
        raise ValueError(f"add2: the back end has no options, but was given {', '.join(options)}")
    fused = FusedModel(graph)
    return Replayed(graph, example_inputs, fused) if mode == "reduce-overhead" else fused
