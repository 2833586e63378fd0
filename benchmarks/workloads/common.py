"""What every job is given, what it returns, and the training loop that most of them share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")

# It takes a model or a function, and returns what to use in its place.
Fuse = Callable[[Any], Any]
# It takes an optimizer's class and arguments, and returns the optimizer.
MakeOptimizer = Callable[..., torch.optim.Optimizer]


def stock_optimizer(kind: MakeOptimizer, *args: Any, **options: Any) -> torch.optim.Optimizer:
    return kind(*args, **options)


@dataclass(frozen=True)
class Setup:
    device: str
    tiny: bool
    fuse: Fuse
    optimizer: MakeOptimizer

    def size(self, full: T, tiny: T) -> T:
        return tiny if self.tiny else full

    def autocast(self, dtype: torch.dtype = torch.bfloat16) -> torch.autocast:
        return torch.autocast(self.device, dtype)


@dataclass(frozen=True)
class Workload:
    step: Callable[[], list[Tensor]]  # One whole step, which returns its outputs.
    state: Callable[[], list[Tensor]] = list  # What steps change: weights, statistics or fields.


def trained_state(*models: nn.Module) -> Callable[[], list[Tensor]]:
    return lambda: [x for model in models for x in model.state_dict().values()]


def training(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    compute_loss: Callable[[], Tensor],
    max_norm: float | None = 1.0,
) -> Workload:
    model.train()
    weights = trainable(model)

    def step() -> list[Tensor]:
        loss = compute_loss()
        loss.backward()
        if max_norm is not None:
            nn.utils.clip_grad_norm_(weights, max_norm)
        optimizer.step()
        optimizer.zero_grad()
        return [loss.detach()]

    return Workload(step, trained_state(model))


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def tanh_network(widths: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Linear(widths[0], widths[1])]
    for index in range(1, len(widths) - 1):
        layers += [nn.Tanh(), nn.Linear(widths[index], widths[index + 1])]
    return nn.Sequential(*layers)
