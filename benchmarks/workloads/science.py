"""Scientific computing in fp32: a graph network, a physics-informed network and a fluid solver."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .common import Setup, Workload, tanh_network, training


def train_graph_attention(setup: Setup) -> Workload:
    """Three GAT layers classify the nodes of a random graph that is as large as ogbn-arxiv."""
    from torch_geometric.nn import GAT

    nodes, edges = setup.size((169_343, 1_166_243), (40, 160))
    model = GAT(128, 128, num_layers=3, out_channels=40, heads=4, dropout=0.5, norm="batch_norm")
    model = setup.fuse(model.to(setup.device))
    features, labels = torch.randn(nodes, 128), torch.randint(40, (nodes,))
    edge_index = torch.randint(nodes, (2, edges))
    labelled = torch.randperm(nodes)[: nodes // 2]

    def compute_loss() -> Tensor:
        return F.cross_entropy(model(features, edge_index)[labelled], labels[labelled])

    optimizer = setup.optimizer(torch.optim.Adam, model.parameters(), lr=0.01)
    return training(model, optimizer, compute_loss, max_norm=None)


class BurgersSolution(nn.Module):
    """Whatever its weights, it starts as -sin(pi x), and is zero at x = -1 and x = 1."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.network = tanh_network([2, *[width] * 5, 1])

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        correction = self.network(torch.cat((x, t), dim=1))
        return correction * t * (1 - x.square()) - (math.pi * x).sin()


def train_physics_informed(setup: Setup) -> Workload:
    """The loss is the residual of Burgers' equation, so it holds the model's own derivatives."""
    points, viscosity = setup.size(131_072, 64), 0.01 / math.pi
    model = setup.fuse(BurgersSolution(setup.size(128, 16)))

    def derivative(of: Tensor, by: Tensor) -> Tensor:
        (result,) = torch.autograd.grad(of, by, torch.ones_like(of), create_graph=True)
        return result

    def compute_loss() -> Tensor:
        x = torch.empty(points, 1, device=setup.device).uniform_(-1, 1).requires_grad_()
        t = torch.rand(points, 1, device=setup.device, requires_grad=True)
        u = model(x, t)
        slope = derivative(u, x)
        residual = derivative(u, t) + u * slope - viscosity * derivative(slope, x)
        return residual.square().mean()

    return training(
        model, setup.optimizer(torch.optim.Adam, model.parameters()), compute_loss, max_norm=None
    )


# A grid's interior, and its neighbours in the four directions. Rows go north, and columns east.
_INNER, _BEFORE, _AFTER = slice(1, -1), slice(0, -2), slice(2, None)
HERE = _INNER, _INNER
WEST, EAST, SOUTH, NORTH = (_INNER, _BEFORE), (_INNER, _AFTER), (_BEFORE, _INNER), (_AFTER, _INNER)


def advance_cavity(u: Tensor, v: Tensor, pressure: Tensor, sweeps: int) -> Tensor:
    """One time step of Navier-Stokes in a box with a moving lid, by finite differences, in place.

    It returns the largest change in `u`, which tells a solver when to stop.
    """
    spacing, viscosity = 2 / (len(u) - 1), 0.1
    dt = 0.1 * spacing**2 / viscosity  # The explicit scheme is stable up to 0.25.

    def d_dx(field: Tensor) -> Tensor:
        return (field[EAST] - field[WEST]) / (2 * spacing)

    def d_dy(field: Tensor) -> Tensor:
        return (field[NORTH] - field[SOUTH]) / (2 * spacing)

    def neighbours(field: Tensor) -> Tensor:
        return field[EAST] + field[WEST] + field[NORTH] + field[SOUTH]

    source = (d_dx(u) + d_dy(v)) / dt - d_dx(u) ** 2 - 2 * d_dy(u) * d_dx(v) - d_dy(v) ** 2
    for _ in range(sweeps):  # Jacobi's method for the pressure.
        previous = pressure.clone()
        pressure[HERE] = neighbours(previous) / 4 - spacing**2 / 4 * source
        pressure[:, 0] = pressure[:, 1]
        pressure[:, -1] = pressure[:, -2]
        pressure[0] = pressure[1]
        pressure[-1] = 0

    old_u, old_v = u.clone(), v.clone()
    for new, old, gradient in ((u, old_u, d_dx), (v, old_v, d_dy)):
        new[HERE] = (
            old[HERE]
            - dt / spacing * old_u[HERE] * (old[HERE] - old[WEST])
            - dt / spacing * old_v[HERE] * (old[HERE] - old[SOUTH])
            - dt * gradient(pressure)
            + viscosity * dt / spacing**2 * (neighbours(old) - 4 * old[HERE])
        )
        for wall in (0, -1):
            new[wall] = 0
            new[:, wall] = 0
    u[-1] = 1
    return (u - old_u).abs().max()


def simulate_cavity(setup: Setup) -> Workload:
    side, sweeps = setup.size((4096, 20), (17, 2))
    fields = [torch.rand(side, side) / 1000 for _ in range(3)]
    advance = setup.fuse(advance_cavity)
    return Workload(lambda: [advance(*fields, sweeps)], lambda: fields)
