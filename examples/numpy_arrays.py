"""NumPy arrays in, a NumPy array out: on the CPU's threads, or streamed through a GPU."""

import numpy as np
import torch

import add2

x = np.arange(20_000_000, dtype=np.int32)
y = 2 * x

print("on the CPU:     ", add2.add(x, y))
print("into float64:   ", add2.add(x, y, out=np.empty(x.shape, np.float64)))
if torch.cuda.is_available():
    print("through the GPU:", add2.streamed_add(x, y))
