"""One step of SGD on sum(a*a + b*b), 10^6 elements: examples/train.py and its rivals."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import add2
from add2._extension import C
from results import Goal, Results, Row, argument_parser
from timing import Work, capture_stream, race, wall_clock

Loss = Callable[[Tensor, Tensor], Tensor]
MakeStep = Callable[[Tensor, Tensor], Work]

RATE = 0.01


class TutorialAdd(torch.autograd.Function):
    """As in the tutorials: the naive kernel, into an output made on the CPU and copied over."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        c = torch.empty(a.shape).to(a.device)
        C._naive_add(c, a, b)
        return c

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad


def eager_loss(a: Tensor, b: Tensor) -> Tensor:
    return (a * a + b * b).sum()


def tutorial_loss(a: Tensor, b: Tensor) -> Tensor:
    return TutorialAdd.apply(a * a, b * b).sum()


def our_step(a: Tensor, b: Tensor) -> Work:
    def step() -> None:
        gradients = torch.autograd.grad(add2.add_squares(a, b).sum(), (a, b))
        with torch.no_grad():
            add2.foreach_add_((a, b), gradients, alpha=-RATE)

    return step


def torch_step(loss_of: Loss, a: Tensor, b: Tensor) -> Work:
    optimizer = torch.optim.SGD([a, b], lr=RATE)

    def step() -> None:
        optimizer.zero_grad()
        loss_of(a, b).backward()
        optimizer.step()

    return step


def checked(make_step: MakeStep, device: str, graphed: bool) -> Work:
    a, b = (torch.randn(10**6, device=device, requires_grad=True) for _ in range(2))
    step = make_step(a, b)
    work: Work = step
    if graphed:
        torch.cuda.synchronize()
        with torch.cuda.stream(capture_stream()):
            step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=capture_stream()):
            step()

        # The default argument keeps the weights alive: the graph knows only their addresses.
        def replay(_: object = step) -> None:
            graph.replay()

        work = replay

    expected = 0.98 * a.detach()
    work()
    torch.testing.assert_close(a.detach(), expected)
    return work


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    device = options.device
    results = Results.start(device)

    def time(case: str, graphed: bool, rivals: dict[str, Loss], goal: Goal | None = None) -> None:
        makers: dict[str, MakeStep] = {"add2": our_step}
        makers |= {name: partial(torch_step, loss) for name, loss in rivals.items()}
        steps = {name: checked(make, device, graphed) for name, make in makers.items()}
        times = race({name: wall_clock(step, 50, device) for name, step in steps.items()}, 9)
        results.rows.append(Row("SGD step", case, times, goal=goal))

    if device == "cuda":
        time("a Python loop", False, {"eager": eager_loss, "tutorial": tutorial_loss})
        compiled = torch.compile(eager_loss)
        time("a CUDA graph", True, {"eager": eager_loss, "compile": compiled}, Goal(1, "compile"))
    else:
        time("a Python loop", False, {"eager": eager_loss})
    results.finish(options.json)


if __name__ == "__main__":
    main()
