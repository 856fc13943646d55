"""A network of leaky integrate-and-fire neurons learns through its spikes."""

import torch
from digits import accuracy, fit
from torch import nn

from gradswap import grad_from, surrogates


@grad_from(surrogates.atan())
def spike(voltage):
    return voltage > 0


class Network(nn.Module):
    def __init__(self, fire):
        super().__init__()
        self.fire, self.first, self.last = fire, nn.Linear(64, 32), nn.Linear(32, 10)

    def forward(self, x):
        current, voltage, count = self.first(x), 0, 0
        for _ in range(20):
            voltage = 0.9 * voltage + current
            fired = self.fire(voltage - 1)
            voltage, count = voltage - fired, count + fired
        return self.last(count / 5)


for name, fire in (
    ("with no gradient through spikes", lambda v: spike(v).detach()),
    ("with a surrogate gradient", spike),
):
    torch.manual_seed(0)
    print(f"{name}: {accuracy(fit(Network(fire), epochs=20)):.1f}%")
