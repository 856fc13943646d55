"""A module with an argmax, and a branch that returns a constant."""

import torch
from torch import nn

from gradswap import grad_from, native


class Dial(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = nn.Parameter(-torch.arange(10.0) / 10)

    @grad_from(lambda self: self.scores.softmax(0) @ torch.arange(10.0))
    def position(self):
        return self.scores.argmax()

    @grad_from(native)
    def forward(self, floor):
        gap = floor - self.position()
        return gap**2 if gap > 0 else 0.0  # without `native`, backward would fail here


dial = Dial()
print(f"shortfall before training: {dial(7).sqrt():.0f}")
optimizer = torch.optim.SGD(dial.parameters(), 0.01)
for _ in range(100):
    optimizer.zero_grad()
    dial(7).backward()
    optimizer.step()
print(f"shortfall after training: {dial(7).sqrt():.0f}")
