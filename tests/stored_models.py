"""A model with each kind of decorated function. Stored fixtures name this module: only add to it."""

import functools

import numpy as np
import torch
from torch import nn

from gradswap import GradFrom, estimators, grad_from, identity, native, ops, surrogates, vjp


@grad_from(lambda x: torch.tanh(2 * x))
def binarize(x):
    return x.sign()


def cube(x):
    return x**3


def cube_vjp(grad, x):
    return 3 * x**2 * grad


class Named(nn.Module):
    """Everything in it is stored by name, so it opens under any Python."""

    def __init__(self):
        super().__init__()
        self.slope = nn.Parameter(torch.tensor(1.5))
        self.parts = [
            binarize,
            ops.round,
            grad_from(torch.sin)(ops.sign),
            grad_from(identity, wrt=0)(torch.floor),
            grad_from(native)(torch.relu),
            grad_from(surrogates.atan(3.0), fuse=True)(np.sign),
            grad_from(vjp(cube_vjp), numpy=True)(cube),
            grad_from(estimators.finite_difference(bounds=(-9, 9)))(np.sin),
            grad_from(estimators.interpolate(0.5), batching="elementwise")(
                functools.partial(np.round, decimals=1)
            ),
            grad_from(estimators.smoothed(0.5, 4, generator=torch.Generator().manual_seed(0)))(
                np.floor
            ),
            grad_from(estimators.combinatorial(lam=2.0, sigma=0))(np.signbit),
        ]
        self.child = GradFrom(
            nn.ReLU(), surrogates.sigmoid(nn.Parameter(torch.tensor(2.0))), defer=True
        )

    @grad_from(lambda self, x: self.slope * x)
    def method(self, x):
        return x.round()

    def forward(self, x):
        return torch.stack([part(x) for part in (*self.parts, self.child, self.method)])


class WithLambdas(Named):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.parts += [
            grad_from(torch.sin)(binarize),
            grad_from(lambda x: (self.gain * x).tanh())(lambda x: x.sign()),
            grad_from(vjp(lambda grad, x: 2 * grad))(lambda x, shift=1: x + shift),
        ]


def results(model):
    x = torch.tensor([-1.2, 0.3, 0.8], requires_grad=True)
    y = model(x)
    upstream = torch.arange(y.numel()).reshape(y.shape).cos()
    return [y.detach(), *torch.autograd.grad(y, [x, *model.parameters()], upstream)]
