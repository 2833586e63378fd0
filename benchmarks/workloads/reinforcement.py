"""Proximal policy optimization with continuous actions. Random numbers stand for the simulator."""

import torch
from torch import Tensor, nn

from .common import Setup, Workload, tanh_network, trained_state

OBSERVATIONS, ACTIONS = 48, 12
DISCOUNT, GAE_LAMBDA, CLIP = 0.99, 0.95, 0.2


class ActorCritic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.policy = tanh_network([OBSERVATIONS, 256, 256, ACTIONS])
        self.value = tanh_network([OBSERVATIONS, 256, 256, 1])
        self.log_scale = nn.Parameter(torch.zeros(ACTIONS))

    def forward(self, observation: Tensor, action: Tensor | None = None) -> tuple[Tensor, ...]:
        """An action (sampled unless given), its log-probability, the entropy and the value."""
        centre = self.policy(observation)
        distribution = torch.distributions.Normal(centre, self.log_scale.expand_as(centre).exp())
        if action is None:
            action = distribution.sample()
        log_prob, entropy = distribution.log_prob(action).sum(-1), distribution.entropy().sum(-1)
        return action, log_prob, entropy, self.value(observation).squeeze(-1)


def estimate_advantages(rewards: Tensor, values: Tensor, continues: Tensor) -> Tensor:
    advantages = torch.empty_like(rewards)
    running, next_value = torch.zeros_like(rewards[0]), values[-1]
    for t in reversed(range(len(rewards))):
        error = rewards[t] + DISCOUNT * next_value * continues[t] - values[t]
        running = error + DISCOUNT * GAE_LAMBDA * continues[t] * running
        advantages[t], next_value = running, values[t]
    return advantages


def ppo(setup: Setup) -> Workload:
    """A step is a rollout in many environments, and then an update from each of its quarters."""
    shape = setup.size((16, 1024), (4, 8))
    agent = setup.fuse(ActorCritic())
    optimizer = setup.optimizer(torch.optim.Adam, agent.parameters(), lr=3e-4, eps=1e-5)

    def roll_out() -> list[Tensor]:
        observations = torch.randn(*shape, OBSERVATIONS, device=setup.device)
        rewards = torch.randn(shape, device=setup.device)
        continues = (torch.rand(shape, device=setup.device) < 0.98).float()
        moves = [agent(observation) for observation in observations]
        actions, log_probs, _, values = (torch.stack(x) for x in zip(*moves, strict=True))
        advantages = estimate_advantages(rewards, values, continues)
        columns = observations, actions, log_probs, advantages, advantages + values
        return [column.flatten(0, 1) for column in columns]

    def update(minibatch: list[Tensor]) -> Tensor:
        observations, actions, old_log_probs, advantages, returns = minibatch
        _, log_probs, entropy, values = agent(observations, actions)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratio = torch.exp(log_probs - old_log_probs)
        gain = torch.minimum(advantages * ratio, advantages * ratio.clamp(1 - CLIP, 1 + CLIP))
        loss = 0.25 * (values - returns).square().mean() - gain.mean() - 0.01 * entropy.mean()
        loss.backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def step() -> list[Tensor]:
        with torch.no_grad():
            rollout = roll_out()
        order = torch.randperm(len(rollout[0]), device=setup.device)
        return [update([column[rows] for column in rollout]) for rows in order.chunk(4)]

    return Workload(step, trained_state(agent))
