"""Which calls of one of Dynamo's graphs are replayed, and by which CUDA graph."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._logging._internal import getArtifactLogger
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from .._extension import C
from .capture import ALIGNMENT, Capture

MAX_GRAPHS = 64  # In a process. The one that was used longest ago gives way.
_MAX_SEEN = 1024

_hints = getArtifactLogger("torch._dynamo.backends.add2", "perf_hints")
_lock = threading.RLock()  # Graphs share their memory, so a replay and its copies are one step.
_captures: OrderedDict[Hashable, Capture] = OrderedDict()


def _tensors_of(node: Node) -> list[Tensor]:
    return [x for x in tree_leaves(node.meta.get("example_value")) if isinstance(x, Tensor)]


def _is_number(x: Any) -> bool:
    """Dynamo passes a float that changes as a tensor on the CPU."""
    return not isinstance(x, Tensor) or (x.is_cpu and x.dim() == 0)


def _obstacle(graph: GraphModule, inputs: Sequence[Any]) -> str | None:
    if any(type(x) not in (Tensor, nn.Parameter, int, float, bool, torch.SymInt) for x in inputs):
        return "an argument is not a plain tensor or a number"
    modules = (x for x in graph.modules() if isinstance(x, GraphModule))
    nodes = [node for module in modules for node in module.graph.nodes]
    numbers = {x for x in nodes if x.op == "placeholder" and all(map(_is_number, _tensors_of(x)))}
    for node in nodes:
        if node.meta.get("unbacked_bindings") and not numbers.issuperset(node.all_input_nodes):
            return f"`{node.name}` reads a value or a size back from the GPU"
        for tensor in () if node in numbers else _tensors_of(node):
            if not tensor.is_cuda or tensor.layout != torch.strided:
                return f"`{node.name}` is not a dense tensor on a GPU"
    devices = {x.device for node in nodes if node not in numbers for x in _tensors_of(node)}
    return None if len(devices) == 1 else "it does not run on one GPU"


def _modes() -> tuple[Any, ...]:
    """What an operator's choice of kernel may depend on, beyond Dynamo's guards."""
    attention = torch.backends.cuda
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda"),
        torch.backends.cudnn.enabled,
        attention.flash_sdp_enabled(),
        attention.mem_efficient_sdp_enabled(),
        attention.cudnn_sdp_enabled(),
    )


class Replayed:
    """A call runs fused when it is first seen, is captured at the second time, and then replayed.

    Parameters, buffers and static caches are used where they lie. Other tensors are copied in.
    """

    def __init__(self, graph: GraphModule, inputs: Sequence[Any], run: Callable[..., Any]) -> None:
        self._run, self._seen = run, set[Hashable]()
        self._name = object()  # For keys, which must not keep the graph alive.
        self._numbers = [i for i, x in enumerate(inputs) if _is_number(x)]
        tensors = {i: x for i, x in enumerate(inputs) if not _is_number(x)}
        placeholders = list(graph.graph.find_nodes(op="placeholder"))
        self._resident = [
            i
            for i, x in tensors.items()
            if isinstance(x, nn.Parameter)
            or placeholders[i].meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
            or getattr(x, "_dynamo_static_input_type", None)
        ]
        self._copied = sorted(tensors.keys() - self._resident)
        # Batch norm writes its statistics without a new version.
        self._maybe_written = {
            i
            for i in self._copied
            if tensors[i].dim() == 1
            and any(
                x.name.startswith(("batch_norm", "instance_norm")) for x in placeholders[i].users
            )
        }
        self._needs_gradients = any(x.requires_grad for x in tensors.values())
        self._device = next((x.device for x in tensors.values()), torch.device("cuda"))
        self._is_possible = True
        if obstacle := _obstacle(graph, inputs):
            self._give_up(obstacle)

    def __call__(self, *args: Any) -> Any:
        if not self._is_possible or torch.cuda.is_current_stream_capturing():
            return self._run(*args)
        if self._needs_gradients and torch.is_grad_enabled():
            self._give_up("it needs gradients")
            return self._run(*args)
        key = self._key(args)
        with _lock:
            capture = _captures.get(key) or (key in self._seen and self._capture(key, args))
            if capture and capture.can_take(args):
                _captures.move_to_end(key)
                return capture.replay(args)
        return self._warm_up(key, args)

    def _key(self, args: Sequence[Any]) -> Hashable:
        return (
            self._name,
            torch.cuda.current_stream(self._device).cuda_stream,
            _modes(),
            C.placement([args[i] for i in self._resident], 0),
            C.placement([args[i] for i in self._copied], ALIGNMENT),
            # As text, since -0.0 equals 0.0 and NaN nothing.
            *[repr(x.item() if isinstance(x := args[i], Tensor) else x) for i in self._numbers],
        )

    def _warm_up(self, key: Hashable, args: Sequence[Any]) -> Any:
        """Kernels are compiled and checked here, which they cannot be during a capture."""
        numbers = [x for i in self._numbers if isinstance(x := args[i], Tensor)]
        modes, values = _modes(), [x.clone() for x in numbers]
        results = self._run(*args)
        if modes != _modes():
            self._give_up("it changes the gradient mode or autocast")
        elif not all(map(torch.equal, numbers, values)):
            self._give_up("it writes a tensor on the CPU")
        elif any(isinstance(x, Tensor) and x.requires_grad and x.grad_fn for x in results):
            self._give_up("it needs gradients")
        if len(self._seen) >= _MAX_SEEN:
            self._seen.clear()
        self._seen.add(key)
        return results

    def _capture(self, key: Hashable, args: Sequence[Any]) -> Capture | None:
        self._seen.discard(key)
        while len(_captures) >= MAX_GRAPHS:
            _captures.popitem(last=False)
        try:
            capture = Capture(self._run, args, self._copied, self._maybe_written, self._device)
        except RuntimeError as error:
            self._give_up(f"the capture failed: {str(error).splitlines()[0]}")
            return None
        # A graph goes with the first of its tensors, or with the compiled function.
        owners = [self, *(args[i].untyped_storage() for i in self._resident)]
        capture.watches = [weakref.ref(x, lambda _: _captures.pop(key, None)) for x in owners]
        _captures[key] = capture
        return capture

    def _give_up(self, reason: str) -> None:
        self._is_possible = False
        _hints.warning("add2 runs a graph fused, but does not replay it: %s", reason)
