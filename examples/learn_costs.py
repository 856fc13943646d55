"""Learn the costs of an assignment problem from its solutions alone, through SciPy's solver."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn

from gradswap import estimators, grad_from


@grad_from(estimators.combinatorial(), numpy=True)
def assign(costs):
    solution = np.zeros_like(costs)
    solution[linear_sum_assignment(costs)] = 1
    return solution


def solve(model, features):
    return torch.vmap(assign)(model(features).unflatten(1, (5, 5)))


def report(name):
    features = torch.randn(500, 4)
    print(f"{name}: {100 * (solve(model, features) * solve(truth, features)).sum() / 2500:.1f}%")


torch.manual_seed(0)
truth, model = nn.Linear(4, 25).requires_grad_(False), nn.Linear(4, 25)
report("jobs assigned correctly before training")
optimizer = torch.optim.Adam(model.parameters(), 0.03)
for _ in range(200):
    features = torch.randn(32, 4)
    optimizer.zero_grad()
    nn.functional.l1_loss(solve(model, features), solve(truth, features)).backward()
    optimizer.step()
report("jobs assigned correctly after training")
