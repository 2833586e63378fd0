"""Compiles add2 on first use, with nothing installed: python -m examples.jit_build"""

import torch

import add2.jit

module = add2.jit.load()  # Minutes the first time, then a moment.

device = "cuda" if torch.cuda.is_available() else "cpu"
a, b = torch.rand(1000, device=device), torch.rand(1000, device=device)
assert torch.equal(module.add(a, b), a + b)
print(f"compiled, and added on {device}")
