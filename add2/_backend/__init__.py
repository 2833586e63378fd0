"""`torch.compile(f, backend="add2")`. torch finds it through an entry point.

Dynamo traces the function into graphs of torch's operators, and each graph runs under `fuse`.
`rewrites` makes Dynamo record the operators that the function called. In the mode
"reduce-overhead", the graph is also replayed as CUDA graphs: see add2/_replay/.
"""

import logging
from collections.abc import Callable
from typing import Any

from torch._guards import TracingContext
from torch.fx import GraphModule

from .._fused import FusedModel
from .._replay.counters import Counts, counts_of
from .._replay.flags import Contexts
from .._replay.replayed import Replayed
from .._replay.traced import TracedGraph
from . import autograd_features, rewrites

_MODES = (None, "default", "reduce-overhead")


def compile_graph(
    graph: GraphModule,
    example_inputs: list[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,  # torch.compile's label for a region. It changes nothing here.
) -> Callable[..., Any]:
    if mode not in _MODES:
        raise ValueError(f"add2: `mode` must be 'default' or 'reduce-overhead', not {mode!r}")
    if options:
        raise ValueError(f"add2: the back end has no options, but was given {', '.join(options)}")
    run = fused_graph(graph)
    if mode != "reduce-overhead":
        return run
    traced = TracedGraph(graph, example_inputs, run)
    return Replayed(traced, _counts_of_traced_function(), logging.WARNING)


def _counts_of_traced_function() -> Counts:
    context = TracingContext.try_get()
    if not context or not context.traced_code:
        return counts_of("a graph", "")
    code = context.traced_code[0]
    return counts_of(code.co_name, f"{code.co_filename}:{code.co_firstlineno}")


def fused_graph(graph: GraphModule) -> Callable[..., Any]:
    rewrites.restore_constructors(graph)
    autograd_features.restore(graph)

    @FusedModel
    def fused(*args: Any) -> Any:
        contexts = Contexts()
        try:
            return graph.forward(*args)
        except BaseException:
            contexts.restore()  # A traced `with` block is two plain calls, which an error parts.
            raise

    return fused


class ExactBackend:
    """Another back end for which Dynamo is to record eager's operators derives from this."""


def _is_ours(wrapper: Any) -> bool:
    while hasattr(wrapper, "_torchdynamo_orig_backend"):
        wrapper = wrapper._torchdynamo_orig_backend
    backend = getattr(wrapper, "compiler_fn", wrapper)
    return backend is compile_graph or isinstance(backend, ExactBackend)


# torch.compile loads its back end before it traces anything, so the first trace is covered too.
rewrites.prevent_for(_is_ours)
autograd_features.leave_untraced_for(_is_ours)
