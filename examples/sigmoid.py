"""A custom activation with a custom backward pass, as a function, a Function and a module."""

import torch

import add2

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.tensor([-100.0, -1.0, 0.0, 1.0, 100.0], device=device, requires_grad=True)

for sigmoid in (add2.sigmoid, add2.SigmoidFunction.apply, add2.Sigmoid()):
    y = sigmoid(x)
    (slope,) = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(y, torch.sigmoid(x))
    torch.testing.assert_close(slope, add2.sigmoid_backward(torch.ones_like(y), y))

print("sigmoid:", y.detach(), "\nslope:  ", slope)
