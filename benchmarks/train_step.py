"""One step of SGD on sum(a*a + b*b), 10^6 elements: examples/train.py and its rivals."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import add2
from add2._extension import C
from results import Goal, Results, Row, argument_parser
from timing import Work, capture_stream, race, wall_clock

Loss = Callable[[Tensor, Tensor], Tensor]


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


def fused_loss(a: Tensor, b: Tensor) -> Tensor:
    return add2.add_squares(a, b).sum()


def checked_step(loss_of: Loss, device: str, graphed: bool = False) -> Work:
    a, b = (torch.randn(10**6, device=device, requires_grad=True) for _ in range(2))
    optimizer = torch.optim.SGD([a, b], lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        loss_of(a, b).backward()
        optimizer.step()

    work: Work = step
    if graphed:
        torch.cuda.synchronize()
        with torch.cuda.stream(capture_stream()):
            step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=capture_stream()):
            step()

        # The default argument keeps the weights alive: the graph knows only their addresses.
        def replay(_: object = optimizer) -> None:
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

    def time(case: str, steps: dict[str, Work], goal: Goal | None = None) -> None:
        times = race({name: wall_clock(step, 50, device) for name, step in steps.items()}, 9)
        results.rows.append(Row("SGD step", case, times, goal=goal))

    steps = {"add2": checked_step(fused_loss, device), "eager": checked_step(eager_loss, device)}
    if device == "cuda":
        steps["tutorial"] = checked_step(lambda a, b: TutorialAdd.apply(a * a, b * b).sum(), device)
    time("a Python loop", steps)
    if device == "cuda":
        losses: dict[str, Loss] = {
            "add2": fused_loss,
            "eager": eager_loss,
            "compile": torch.compile(eager_loss),
        }
        time(
            "a CUDA graph",
            {name: checked_step(loss, device, True) for name, loss in losses.items()},
            Goal(1, "compile"),
        )
    results.finish(options.json)


if __name__ == "__main__":
    main()
