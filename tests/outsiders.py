"""Ways to read and write a tensor that are not an operator on the calling thread.

Each takes a tensor and returns a function of no arguments, so that an alias or a CUDA graph can be
made long before it is used. None changes the tensor's version.
"""

import functools
import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import torch

from add2._paths import cache_dir


@functools.cache
def extension():
    from torch.utils.cpp_extension import load

    source = Path(__file__).with_name("native") / "outsider.cpp"
    folder = cache_dir(f"outsider-{torch.__version__}")
    return load("outsider", [str(source)], ["-O0"], build_directory=str(folder))


def in_a_thread(work, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work, *args).result()


def span(x):
    """All the memory from a tensor's first element to its last, which is always safe to write."""
    length = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return x.data.as_strided((length if x.numel() else 0,), (1,))


def array_of(x):
    """Its bytes, in NumPy or through the CUDA array interface, as CuPy and Numba take them."""
    raw = span(x).view(torch.uint8)
    if x.is_cpu:
        return raw.numpy()
    described = SimpleNamespace(__cuda_array_interface__=raw.__cuda_array_interface__, owner=raw)
    return torch.as_tensor(described)


def graph_of(work):
    """On the CPU there are no graphs, and so `work` stands for its own replay."""

    def replay_for(x):
        if x.is_cpu:
            return lambda: work(x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(capture_stream()):
            gc.disable()  # Collecting an earlier graph during the capture would invalidate it.
            graph.capture_begin()
            try:
                result = work(x)
            finally:
                graph.capture_end()
                gc.enable()
        return lambda: (graph.replay(), result, x)[1]

    return replay_for


@functools.cache
def capture_stream():
    return torch.cuda.Stream()


def write_array(x):
    array = array_of(x)
    # On a GPU the array is a tensor. From another thread, its operators are as unseen as CuPy's.
    return lambda: in_a_thread(array.__setitem__, ..., 0x3C)


def write_dlpack(x):
    alias = torch.from_dlpack(span(x))
    return lambda: in_a_thread(alias.fill_, 2)


def step_optimizer(x):
    if not x.is_floating_point():
        return lambda: None
    weight = span(x)
    weight.grad = torch.ones_like(weight)
    return torch.optim.Adam([weight], lr=0.25, fused=True).step


WRITERS = {
    "extension": lambda x: lambda: extension().write(x),
    "thread": lambda x: lambda: in_a_thread(lambda: span(x).mul_(2)),
    "foreach in a thread": lambda x: lambda: in_a_thread(torch._foreach_add_, [span(x)], 1),
    "array": write_array,
    "dlpack": write_dlpack,
    "data": lambda x: lambda: span(x).add_(1),
    "optimizer": step_optimizer,
    "graph": graph_of(lambda x: span(x).mul_(2)),
}


def read_array(x):
    array = array_of(x)
    return lambda: in_a_thread(lambda: torch.as_tensor(array).clone().view(x.dtype))


def read_graph(x):
    replay = graph_of(lambda x: x.detach() * 2)(x)
    return lambda: replay().clone()


READERS = {
    "extension": lambda x: lambda: extension().read(x),
    "thread": lambda x: lambda: in_a_thread(lambda: x.detach() * 2),
    "array": read_array,
    "data": lambda x: lambda: x.data * 2,
    "graph": read_graph,
}
