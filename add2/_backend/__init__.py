"""`torch.compile(f, backend="add2")`. torch finds it through an entry point.

Dynamo traces the function into graphs of torch's operators, and each graph runs under `fuse`.
`rewrites` makes Dynamo record the operators that the function called. In the mode
"reduce-overhead", `replayed` also captures a graph's kernels in CUDA graphs.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from .._fused import FusedModel
from . import autograd_features, rewrites
from .flags import Contexts
from .replayed import Replayed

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

    return Replayed(graph, example_inputs, fused) if mode == "reduce-overhead" else fused


def _is_ours(wrapper: Any) -> bool:
    while hasattr(wrapper, "_torchdynamo_orig_backend"):
        wrapper = wrapper._torchdynamo_orig_backend
    return getattr(wrapper, "compiler_fn", wrapper) is compile_graph


# torch.compile loads its back end before it traces anything, so the first trace is covered too.
rewrites.prevent_for(_is_ours)
autograd_features.leave_untraced_for(_is_ours)
