"""CuPy and Numba arrays are added where they are, and come back as their own kind."""

import importlib.util

import numpy as np
import torch

import add2

x = np.arange(8, dtype=np.float32)
print("NumPy:", add2.add(x, x[::-1]))

if torch.cuda.is_available() and importlib.util.find_spec("cupy"):
    import cupy

    on_gpu = cupy.asarray(x)
    print("CuPy: ", add2.add(on_gpu, on_gpu[::-1]).get())

if torch.cuda.is_available() and importlib.util.find_spec("numba"):
    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs what NumPy 2.5 dropped.
    from numba import cuda

    on_gpu = cuda.to_device(x)
    print("Numba:", add2.add(on_gpu, 7).copy_to_host())
