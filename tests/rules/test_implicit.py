"""`implicit` against autograd through a converged iteration."""

import pickle

import numpy as np
import pytest
import torch
from helpers import gradients, uneven
from scipy import optimize
from torch import func
from torch.testing import assert_close

from gradswap import GradSwapError, grad_from, implicit


def iterate(x, gain=0.5):
    y = x
    for _ in range(60):
        y = torch.tanh(gain * y.roll(1, -1) + x)
    return y


def in_torch(y, x, gain=0.5):
    return y - torch.tanh(gain * y.roll(1, -1) + x)


def in_numpy(y, x):
    return y - np.tanh(0.5 * np.roll(y, 1) + x)


def by_scipy(x):
    return optimize.fixed_point(lambda y: y - in_numpy(y, x), x, xtol=1e-14, method="iteration")


SOLVERS = [
    grad_from(implicit(in_torch))(iterate),
    grad_from(implicit(in_torch), numpy=True)(by_scipy),
    grad_from(implicit(in_numpy), numpy=True)(by_scipy),
]


def point(size=3):
    return torch.linspace(-1, 2, size, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("size", [1, 3, 50, 3000])
def test_gradient_and_tangent(solver, size):
    x = point(size)
    assert_close(gradients(solver(x), x), gradients(iterate(x), x))
    assert_close(*(func.jvp(each, (x,), (uneven(x),)) for each in (solver, iterate)))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    "transform",
    [
        func.jacrev,
        func.jacfwd,
        lambda f: func.hessian(lambda x: (f(x) ** 2 * uneven(x)).sum()),
        lambda f: lambda x: func.vmap(func.jacrev(f))(torch.stack([x, -2 * x])),
        lambda f: lambda x: gradients(torch.compile(f, fullgraph=True, backend="aot_eager")(x), x),
    ],
)
def test_transform(solver, transform):
    assert_close(transform(solver)(point()), transform(iterate)(point()), rtol=1e-6, atol=1e-6)


def test_several_arguments_in_float32():
    x, gain = point().float(), torch.tensor(0.3, requires_grad=True)
    assert_close(gradients(SOLVERS[0](x, gain=gain), x, gain), gradients(iterate(x, gain), x, gain))


@pytest.mark.parametrize(
    ("residual", "message"),
    [
        (lambda y, x: y - x, "no root"),
        (lambda y, x: in_torch(y, x).sum(), "one equation for each unknown"),
        (lambda y, x: in_torch(y, x)[[0, 0, 1]], "singular"),
    ],
)
def test_bad_equation(residual, message):
    with pytest.raises(GradSwapError, match=message):
        grad_from(implicit(residual))(iterate)(point()).sum().backward()


def test_parameter_that_the_residual_reads_is_never_dropped_in_silence():
    gain = torch.nn.Parameter(torch.tensor(0.5, dtype=torch.float64))
    solver = grad_from(implicit(lambda y, x: in_torch(y, x, gain)))(lambda x: iterate(x, gain))
    with pytest.raises(GradSwapError, match="gain"):
        solver(point()).sum().backward()


def test_stored_under_its_public_name():
    stored = pickle.dumps(implicit(in_torch))
    assert b"_autodiff" not in stored
    solver, x = grad_from(pickle.loads(stored))(iterate), point()
    assert_close(gradients(solver(x), x), gradients(iterate(x), x))


def test_system_too_hard_for_a_krylov_solve():
    matrix = torch.linalg.qr(torch.randn(150, 150).double()).Q * torch.logspace(0, -5, 150)
    solve, x = lambda x: torch.linalg.solve(matrix, x), point(150)
    solver = grad_from(implicit(lambda y, x: matrix @ y - x))(solve)
    assert_close(gradients(solver(x), x), gradients(solve(x), x))
