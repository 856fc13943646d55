"""Fit the rates of a predator-prey model through `scipy.integrate.solve_ivp`."""

import numpy as np
import torch
from scipy.integrate import solve_ivp

from gradswap import estimators, grad_from

TIMES = np.linspace(0, 6, 25)


@grad_from(estimators.finite_difference(), numpy=True)
def simulate(rates):
    def change(t, state):
        prey, predators = state
        return [prey * (rates[0] - rates[1] * predators), predators * (rates[2] * prey - rates[3])]

    return solve_ivp(change, (0, 6), [2.0, 1.0], t_eval=TIMES, rtol=1e-6).y


torch.manual_seed(0)
truth = torch.tensor([1.1, 0.6, 0.4, 0.9])
observed = simulate(truth) + 0.02 * torch.randn(2, len(TIMES))
log_rates = torch.full((4,), -0.3, requires_grad=True)
optimizer = torch.optim.LBFGS([log_rates], max_iter=40, line_search_fn="strong_wolfe")


def loss():
    optimizer.zero_grad()
    (value := (simulate(log_rates.exp()) - observed).square().mean()).backward()
    return value


print(
    f"largest error in a rate, first guess: {100 * (log_rates.exp() / truth - 1).abs().max():.1f}%"
)
optimizer.step(loss)
print(f"largest error in a rate, fitted: {100 * (log_rates.exp() / truth - 1).abs().max():.1f}%")
