"""A separate extension that is built on add2's headers. It needs ninja, and nvcc for a GPU."""

from pathlib import Path

import torch
from torch.utils import cpp_extension

import add2

here = Path(__file__).parent
gpu = torch.cuda.is_available()

# The engine's headers count on the last two.
FLAGS = ["-O3", "-fno-math-errno", "-ffp-contract=off", "-fno-strict-aliasing"]

cpp_extension.load(
    "distance",
    [str(here / "distance.cpp"), *([str(here / "distance_kernel.cu")] if gpu else [])],
    extra_include_paths=[add2.get_include()],
    extra_cflags=[*FLAGS, *(["-DADD2_WITH_CUDA"] if gpu else [])],
    is_python_module=False,
)

for device in ["cpu", "cuda"] if gpu else ["cpu"]:
    x = torch.randn(1000, 1000, device=device).T.requires_grad_()
    y = torch.randn(1000, device=device)
    distance = torch.ops.example.distance(x, y)
    distance.sum().backward()
    torch.testing.assert_close(distance, torch.hypot(x, y))
    torch.testing.assert_close(x.grad, x / distance)
    print(f"distance works on {device}")
