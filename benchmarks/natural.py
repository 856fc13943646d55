"""Fifty approximations as people write them, none of which draws random numbers."""

import dataclasses
import math
from functools import partial
from types import SimpleNamespace

import einops
import numpy as np
import torch
import torch.nn.functional as F
from rivals import detach_trick
from torch import nn

from gradswap import ops, surrogates

SETTINGS = {"beta": 5.0, "kind": "sigmoid"}


@dataclasses.dataclass
class Config:
    temperature: float = 0.5
    bits: int = 4


CONFIG = Config()
SCHEDULE = SimpleNamespace(sharpness=np.float64(3.0), epoch=7)


class Neuron(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha, self.threshold, self.config = 2.0, 1.0, CONFIG
        self.width = nn.Parameter(torch.tensor(0.7))
        self.gain = nn.Parameter(torch.linspace(0.5, 1.5, 8))
        self.register_buffer("temperature", torch.tensor(0.3))
        self.register_buffer("levels", torch.linspace(-1, 1, 5))
        self.norm, self.calls = nn.LayerNorm(8), 0

    @property
    def slope(self):
        return self.alpha * 2

    def scaled(self, x):
        return (x - self.threshold) * self.alpha

    def attribute(self, x):
        return torch.atan(math.pi / 2 * self.alpha * x) / math.pi + 0.5

    def through_a_property(self, x):
        return torch.sigmoid(self.slope * x)

    def through_a_helper(self, x):
        return self.scaled(x).sigmoid()

    def nested_config(self, x):
        return F.softmax(x / self.config.temperature, dim=-1)

    def learned_width(self, x):
        return torch.tanh(x / F.softplus(self.width))

    def per_channel(self, x):
        return torch.sigmoid(x * self.gain.view(1, -1).to(x.dtype))

    def buffer(self, x):
        return (x / self.temperature).softmax(-1)

    def soft_levels(self, x):
        weights = (-(x.unsqueeze(-1) - self.levels).abs() / self.temperature).softmax(-1)
        return weights @ self.levels

    def by_mode(self, x):
        return x.tanh() if self.training else F.hardtanh(x)

    def submodule(self, x):
        return self.norm(x).tanh()

    def learned_step(self, x):
        step = self.width.abs()
        return ops.round((x / step).clamp(-8, 7)) * step

    def counting(self, x):
        self.calls += 1
        return x / (1 + x.abs())

    def by_name(self, x):
        return getattr(torch, SETTINGS["kind"])(x * getattr(self, "beta", 4.0))

    def keeps_its_last(self, x):
        self.last = torch.sigmoid(x)
        return self.last


class SuperSpike:
    def __init__(self, beta):
        self.beta = beta

    def __call__(self, x):
        return x / (1 + self.beta * x.abs())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def bi_real(x):
    out = torch.where(x < -1, -torch.ones_like(x), x * x + 2 * x)
    out = torch.where(x < 0, out, -x * x + 2 * x)
    return torch.where(x < 1, out, torch.ones_like(x))


def soft_round(x, alpha=5.0):
    middle = torch.floor(x) + 0.5
    return middle + torch.tanh(alpha * (x - middle)) / (2 * math.tanh(alpha / 2))


def in_steps(x):
    y = x * 2
    y += 1
    y /= 3
    return y.clamp_(0, 1)


def fourier_round(x):
    total = x
    for n in range(1, 6):
        total = total - (-1) ** (n + 1) * torch.sin(2 * math.pi * n * x) / (math.pi * n)
    return total


def sinkhorn(x):
    x = x / CONFIG.temperature
    for _ in range(4):
        x = x - x.logsumexp(-1, keepdim=True)
        x = x - x.logsumexp(-2, keepdim=True)
    return x.exp()


def grouped(x):
    groups = einops.rearrange(x, "b (g c) -> b g c", g=2)
    scale = einops.reduce(groups.abs(), "b g c -> b g 1", "max")
    return einops.rearrange((groups / scale).tanh() * scale, "b g c -> b (g c)")


def checked(x):
    assert x.dim() == 2 and x.is_floating_point(), x.shape
    rows, columns = x.shape
    return x.reshape(rows, 2, columns // 2).softmax(-1).flatten(1)


def in_float32(x):
    with torch.no_grad():
        scale = x.abs().amax(dim=1, keepdim=True).clamp(min=1e-5)
    return (x.float() / scale).tanh().type_as(x)


def soft_argmax(x):
    places = torch.arange(x.size(-1), device=x.device, dtype=x.dtype)
    return (F.softmax(x * 10, -1) * places).sum(-1, keepdim=True).expand_as(x)


def first_column_fixed(x):
    y = torch.zeros_like(x)
    y[:, 1:] = x[:, 1:].tanh()
    return y


def halves(x):
    value, gate = x.chunk(2, dim=-1)
    return torch.cat([value * gate.sigmoid(), gate], dim=-1)


def by_mask(x):
    y = x.clone()
    y[x.abs() > 1] = 0
    return y


def approximations():
    neuron, alpha = Neuron(), torch.tensor(2.0, requires_grad=True)
    methods = """attribute through_a_property through_a_helper nested_config learned_width per_channel
    buffer soft_levels by_mode submodule learned_step counting by_name keeps_its_last""".split()
    functions = [bi_real, soft_round, in_steps, fourier_round, sinkhorn, grouped, checked]
    functions += [in_float32, soft_argmax, first_column_fixed, halves, by_mask]
    return {
        **{name: getattr(neuron, name) for name in methods},
        **{each.__name__: each for each in functions},
        "torch.tanh": torch.tanh,
        "partial": partial(F.softplus, beta=3),
        "nn.Sigmoid": nn.Sigmoid(),
        "nn.Hardtanh": nn.Hardtanh(),
        "nn.PReLU": nn.PReLU(),
        "nn.Softmax": nn.Softmax(dim=-1),
        "a network": nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 8)),
        "a network in evaluation": nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), nn.GELU()).eval(),
        "a network with batch norm": nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)),
        "a callable object": SuperSpike(10.0),
        "a surrogate": surrogates.fast_sigmoid(),
        "a learned surrogate": surrogates.atan(nn.Parameter(torch.tensor(2.0))),
        "a dict of settings": lambda x: torch.sigmoid(SETTINGS["beta"] * x),
        "a dataclass": lambda x: x.clamp(-(2 ** (CONFIG.bits - 1)), 2 ** (CONFIG.bits - 1) - 1),
        "NumPy's numbers": lambda x: torch.erf(SCHEDULE.sharpness * x / np.sqrt(2)),
        "a schedule": lambda x: torch.tanh(x * min(10, 1.1**SCHEDULE.epoch)),
        "a tensor in a closure": lambda x: torch.sigmoid(alpha * x),
        "a helper in another module": detach_trick(torch.round, torch.sin),
        "a nested spike": lambda x: x * ops.heaviside(x.abs() - 0.5),
        "a nested quantizer": lambda x: ops.fake_quantize(x.tanh(), 0.1, qmin=-8, qmax=7),
        "einsum": lambda x: torch.einsum("bi,bj,bj->bi", x, x.softmax(-1), x),
        "a distribution": lambda x: torch.distributions.Normal(0.0, 0.5).cdf(x),
        "a number from the data": lambda x: torch.tanh(x / x.abs().max().item()),
        "a hand-written Function": lambda x: Reversed.apply(x).tanh(),
    }
