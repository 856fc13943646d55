"""A model with each kind of decorated function. Stored fixtures name this module: only add to it."""

import functools

import numpy as np
import torch
from torch import nn

import gradswap
from gradswap import (
    GradFrom,
    GradSwapError,
    check,
    estimators,
    grad_from,
    identity,
    native,
    ops,
    registry,
    surrogates,
    vjp,
)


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
    trained = [each for each in model.parameters() if each.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, [x, *trained], upstream)]


class Everything(nn.Module):
    """Every public callable: on its own, and under another rule, which stores its parts."""

    def __init__(self):
        super().__init__()
        position = torch.tensor([[0.3, 0.6]])
        self.operations = [
            (ops.argmax_onehot, ()),
            (ops.ceil, ()),
            (ops.floor, ()),
            (ops.heaviside, ()),
            (ops.rank, ()),
            (ops.round, ()),
            (ops.sign, ()),
            (ops.sort, ()),
            (ops.topk_mask, (2,)),
            (ops.fake_quantize, (0.5,)),
            (ops.crop, (position, 2)),
        ]
        # The outer rule serves the last argument, so the operation's own rule still runs.
        self.stacked = [grad_from(native, wrt=-1)(each) for each, _ in self.operations]
        self.quantize_vectors = ops.vector_quantize
        factories = [getattr(surrogates, name) for name in SURROGATES]
        self.fixed = [grad_from(factory(0.5))(ops.heaviside) for factory in factories]
        self.learned = nn.ModuleList(
            GradFrom(ops.heaviside, factory(nn.Parameter(torch.tensor(0.5))))
            for factory in factories
        )
        self.layer = GradFrom(nn.Linear(3, 3).requires_grad_(False), nn.PReLU())
        self.named = Named()
        self.uncalled = [
            *factories,
            *[getattr(estimators, name) for name in ESTIMATORS],
            *[GradFrom, GradSwapError, check, grad_from, vjp, registry.clear, registry.info],
            GradSwapError("stored"),
            registry.Info(1, 2, 3),
        ]

    def forward(self, x):
        results = [self.quantize_vectors(x, torch.eye(3), rotation=True)[0]]
        for (operation, args), stacked in zip(self.operations, self.stacked, strict=True):
            keywords = {"qmin": -8, "qmax": 7} if operation is ops.fake_quantize else {}
            given = x.outer(x.cos())[None, None] if operation is ops.crop else x
            results += [f(given, *args, **keywords).flatten() for f in (operation, stacked)]
        results += [part(x) for part in (*self.fixed, *self.learned, self.layer)]
        return torch.cat([*results, self.named(x).flatten()])


SURROGATES = "atan clipped_identity fast_sigmoid sigmoid triangle".split()
ESTIMATORS = "combinatorial finite_difference interpolate smoothed".split()


def cube_jacobian(x):
    return np.diag(3 * x**2)


def cube_jvp(tangent, x):
    return 3 * x**2 * tangent


def cube_residual(solution, x):
    return solution**3 - x


def by_output(x, *, output):
    return x * output


class Doubling(gradswap.Rule):
    def vjp(self, call, grad_output, wanted):
        return dict.fromkeys(wanted, 2 * grad_output)


class Later(nn.Module):
    """The public callables that 0.2.0 added."""

    def __init__(self):
        super().__init__()
        differences = estimators.finite_difference
        self.parts = [
            grad_from(gradswap.autodiff, numpy=True)(cube),
            grad_from(gradswap.autodiff(max_calls=50))(np.tanh),
            grad_from(gradswap.implicit(cube_residual))(np.cbrt),
            grad_from(gradswap.jacobian(cube_jacobian), numpy=True)(cube),
            grad_from(vjp(cube_vjp, jvp=cube_jvp))(cube),
            grad_from(Doubling())(torch.round),
            grad_from(by_output)(torch.sign),
            grad_from(differences(radius=0, retries=1), numpy=True)(cube),
            grad_from(differences(sparsity=np.eye(3, dtype=bool), method="complex"), numpy=True)(
                cube
            ),
            ops.quantize,
            ops.ternary,
            grad_from(torch.sin)(ops.quantize),
            grad_from(torch.sin)(ops.ternary),
        ]
        self.layer = nn.Linear(3, 3)
        self.handle = gradswap.apply(
            self.layer, functools.partial(ops.quantize, bits=3), to="weight"
        )
        self.uncalled = [
            *[
                gradswap.apply,
                gradswap.find_cuts,
                gradswap.override,
                gradswap.Rule,
                ops.sample_onehot,
            ],
            grad_from(estimators.smoothed(bounds=(0, 1), retries=2))(np.floor),
            grad_from(estimators.combinatorial(bounds=(0, None)))(np.signbit),
        ]

    def forward(self, x):
        return torch.stack([part(x) for part in (*self.parts, self.layer)])
