"""Train at 2 to 4 bits with learned step sizes, against quantizing after training."""

import copy

import torch
from digits import X, accuracy, fit
from torch import nn

from gradswap import ops


class Quantizer(nn.Module):
    """Starts from the step that fits the first data best."""

    def __init__(self, bits, data):
        super().__init__()
        low = -(2 ** (bits - 1)) if data.min() < 0 else 0
        self.range = {"qmin": low, "qmax": low + 2**bits - 1}
        steps = data.abs().max() * torch.linspace(0.01, 1, 100)
        best = min(
            steps, key=lambda step: (ops.fake_quantize(data, step, **self.range) - data).norm()
        )
        self.log_step = nn.Parameter(best.log())

    def forward(self, x):
        return ops.fake_quantize(x, self.log_step.exp(), **self.range)


@torch.no_grad()
def quantized(model, bits):
    first, relu, last = copy.deepcopy(model)
    activations = Quantizer(bits, relu(first(X)))
    for layer in (first, last):
        nn.utils.parametrize.register_parametrization(
            layer, "weight", Quantizer(bits, layer.weight)
        )
    return nn.Sequential(first, relu, activations, last)


torch.manual_seed(0)
trained = fit(nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10)), epochs=40)
print(f"float32: {accuracy(trained):.1f}%")
for bits in (4, 3, 2):
    model = quantized(trained, bits)
    print(f"{bits} bits, quantized afterwards: {accuracy(model):.1f}%")
    print(f"{bits} bits, trained quantized: {accuracy(fit(model, epochs=30)):.1f}%")
