"""The classic first custom operator: c = a + b into a preallocated tensor, and its modern form."""

import torch

import add2

device = "cuda" if torch.cuda.is_available() else "cpu"
n = 1024 * 1024
a, b = torch.rand(n, device=device), torch.rand(n, device=device)

c = torch.empty(n, device=device)
add2.torch_launch_add2(c, a, b, n)
torch.ops.add2.torch_launch_add2(c, a, b, n)  # The same, as a registered operator.

assert torch.equal(c, a + b) and torch.equal(add2.add(a, b), a + b)
print(f"added {n:,} elements on {device}, with torch's bits")
