"""Minimises sum(a² + b²) by SGD. Each step scales a and b by 0.98, and so the loss by 0.98²."""

import argparse
import sys
from collections.abc import Callable

import torch
from torch import Tensor

import add2

RATE = 0.01
REPORT_EVERY = 100  # Reading the loss waits for the GPU.


@add2.fuse
def squares(a: Tensor, b: Tensor) -> Tensor:
    """The tutorials' operator, written in PyTorch: one kernel, and one more for both gradients."""
    return a * a + b * b


def make_step(size: int, device: str, fused: bool = False) -> Callable[[], Tensor]:
    """A function that takes one step, and returns the loss from before it."""
    a, b = (torch.randn(size, device=device, requires_grad=True) for _ in range(2))
    operator = squares if fused else add2.add_squares

    def step() -> Tensor:
        loss = operator(a, b).sum()
        gradients = torch.autograd.grad(loss, (a, b))
        with torch.no_grad():
            add2.foreach_add_((a, b), gradients, alpha=-RATE)  # What torch.optim.SGD does.
        return loss.detach()

    if fused:  # A kernel is checked at its first use, which cannot be inside a capture.
        squares(*(x.detach().requires_grad_() for x in (a, b))).sum().backward()
    return graphed(step) if device == "cuda" else step


def graphed(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Python takes far longer to launch a step's kernels than they run. A graph does not."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Capturing runs nothing.
        loss = step()

    # The default argument keeps the parameters alive: the graph knows only their addresses.
    def replay(_: object = step) -> Tensor:
        graph.replay()
        return loss

    return replay


def show_progress(done: int, steps: int, loss: float) -> None:
    bar = ("#" * (30 * done // steps)).ljust(30)
    print(f"\r[{bar}] {done}/{steps} loss {loss:.6e}", end="", file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000, help="at most: it stops at zero loss")
    parser.add_argument("--size", type=int, default=10**6)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--fuse", action="store_true", help="use @add2.fuse, not add2.add_squares")
    options = parser.parse_args()
    if options.steps < 1 or options.size < 1:
        parser.error("--steps and --size must be positive")

    step = make_step(options.size, options.device, options.fuse)
    for done in range(1, options.steps + 1):
        loss = step()
        if done == 1:
            print(f"step 1: loss {loss.item():.6e}")
        if done % REPORT_EVERY == 0 or done == options.steps:
            show_progress(done, options.steps, loss.item())
            if loss == 0:
                break
    print(file=sys.stderr)
    print(f"step {done}: loss {loss.item():.6e}")


if __name__ == "__main__":
    main()
