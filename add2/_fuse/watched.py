"""The built-in functions of torch's that the recorder must hear of. See kernel/capture/builtins.h.

Functions that read or write a tensor need no entry: the tensor or its storage reports those. But an
optimizer's pending lists have no guards, so the two that read without an operator are here. So is
the count of references, which those lists would raise and `swap_tensors` checks.
"""

import operator
from collections.abc import Iterator

import torch

from .._extension import C

_EVERYWHERE = {
    C.Effect.TAKES_ADDRESS: "TensorBase.data_ptr TensorBase.tolist TensorBase._use_count",
    C.Effect.ORDERS_WORK: "set_flush_denormal StorageBase._write_file",
    C.Effect.RUNS_BACKWARD: "_ImperativeEngine.run_backward",
}
_WITH_CUDA = {
    C.Effect.SETS_STREAM: "_cuda_setStream _accelerator_setStream Stream.__enter__ Stream.__exit__",
    C.Effect.ORDERS_WORK: """
        Stream.record_event Stream.wait_stream Stream.synchronize Stream.query Event.record
        _CudaEventBase.record _CudaStreamBase.synchronize _CudaStreamBase.query _cuda_synchronize
        _accelerator_synchronizeDevice _cuda_beginAllocateCurrentThreadToPool
        _cuda_endAllocateToPool
    """,
    C.Effect.USES_GRAPH: "_CUDAGraph.capture_begin _CUDAGraph.capture_end _CUDAGraph.replay",
}


def builtins() -> Iterator[tuple[object, "C.Effect"]]:
    """Raises AttributeError if this torch lacks one."""
    has_cuda = torch.backends.cuda.is_built()
    for effect, names in [*_EVERYWHERE.items(), *(_WITH_CUDA.items() if has_cuda else ())]:
        for name in names.split():
            yield operator.attrgetter(name)(torch._C), effect
    # Releases differ in their kinds of graph, and in the steps into which they split a capture.
    for kind, graph in vars(torch._C).items():
        if kind.lower().endswith(("cudagraph", "acceleratorgraph")) and isinstance(graph, type):
            for name in vars(graph):
                if "capture" in name or "replay" in name:
                    yield getattr(graph, name), C.Effect.USES_GRAPH
