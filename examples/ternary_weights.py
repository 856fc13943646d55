"""Fine-tune a trained model with weights of -1, 0 and 1, against rounding them afterwards."""

import torch
from digits import accuracy, fit
from torch import nn

import gradswap

torch.manual_seed(0)
model = fit(nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)), epochs=30)
print(f"float32: {accuracy(model):.1f}%")

handle = gradswap.apply(model, gradswap.ops.ternary, to="*.weight")
print(f"ternary, rounded afterwards: {accuracy(model):.1f}%")
fit(model, epochs=30)
handle.bake()
assert len(model[0].weight.unique()) == 3
print(f"ternary, fine-tuned: {accuracy(model):.1f}%")
