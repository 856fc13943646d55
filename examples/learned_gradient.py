"""A small network learns a black box while the task runs, and lends the box its gradient."""

import numpy as np
import torch
from torch import nn

from gradswap import GradFrom, Rule


class Learned(Rule, nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 64), nn.SiLU(), nn.Linear(64, 2))
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.01)

    def observe(self, call):
        (x,), (y,) = call.tensors.values(), call.outputs.values()
        (self.net(x) - y).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def vjp(self, call, grad_output, wanted):
        _, pull_back = torch.func.vjp(self.net, call.tensors["angles"])
        return {"angles": pull_back(torch.as_tensor(grad_output))[0]}


def robot_arm(angles):
    """Where the hand ends up, read by a sensor with a coarse scale."""
    turns = np.cumsum(angles, -1)
    return np.stack([np.cos(turns).sum(-1), np.sin(turns).sum(-1)], -1).round(1)


torch.manual_seed(0)
arm = GradFrom(robot_arm, Learned(), numpy=True)
policy = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(policy.parameters(), 0.003)


def miss(noise=0.0):
    targets = 0.5 + 0.8 * torch.rand(128, 2)
    return (arm(policy(targets) + noise * torch.randn(128, 2)) - targets).norm(dim=1).mean()


print(f"distance from the target at first: {miss():.2f}")
for step in range(1200):
    optimizer.zero_grad()
    miss(noise=0.5 * (1 - step / 1200)).backward()
    assert all(
        weight.grad is None for weight in arm.parameters()
    )  # the task's loss never trains it
    optimizer.step()
print(f"distance from the target after training: {miss():.2f}")
