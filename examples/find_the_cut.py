"""A model's first layer does not learn. Find the line, and repair it without editing the model."""

import copy

import torch
from digits import X, accuracy, fit
from torch import nn

import gradswap


class Hashing(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.classify = nn.Linear(64, 24), nn.Linear(24, 10)

    def forward(self, x):
        bits = (self.encode(x) > 0).float()
        return self.classify(bits)


torch.manual_seed(0)
model = Hashing()
cuts = gradswap.find_cuts(model, X[:8])
print(cuts)
print(f"as it is: {accuracy(fit(copy.deepcopy(model), epochs=30)):.1f}%")
with gradswap.override(cuts.rules):
    fit(model, epochs=30)
print(f"repaired: {accuracy(model):.1f}%")
