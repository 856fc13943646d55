"""Estimators around real solvers: trust, cost, higher derivatives and randomness."""

import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import loky
import numpy as np
import pyro
import pytest
import scipy.sparse
import solver_cases
import solver_cases_fresh
import torch
from distributed import Client
from helpers import counted, expect, gradients, leaf, uneven
from scipy import integrate, ndimage, optimize
from scipy.sparse import csgraph
from torch import func
from torch.testing import assert_close

from gradswap import GradSwapError, check, grad_from
from gradswap.estimators import combinatorial, finite_difference, interpolate, smoothed

SMOOTH = solver_cases.SMOOTH | solver_cases_fresh.SMOOTH
LOOSE = solver_cases.LOOSE | solver_cases_fresh.LOOSE
SHARED = np.random.default_rng(0)


def differences(function, **options):
    """The decorated function, and a list of the arguments of its calls."""
    calls = []
    exact = lambda *args: calls.append(np.copy(args[0])) or function(*args)
    return grad_from(finite_difference(**options), numpy=True)(exact), calls


def wide(values):
    return leaf(values, torch.float64)


def error_of(function, point, truth):
    y = differences(function)[0](x := wide(point))
    scale = np.where(point != 0, np.abs(point), 1)
    expected = uneven(y).numpy().ravel() @ truth(point) * scale
    return np.linalg.norm(gradients(y, x)[0].numpy() * scale - expected) / np.linalg.norm(expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_function(name):
    assert error_of(*SMOOTH[name]) < 1e-3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LOOSE)
def test_loose_solver_is_roughly_right_or_refused(name):
    try:
        assert error_of(*LOOSE[name]) < (0.1 if name == "Nelder-Mead" else 0.5)
    except GradSwapError as error:
        assert "`args[0][" in str(error) and "tolerance" in str(error)


class TestCost:
    @pytest.mark.parametrize("size", [1, 10, 300])
    def test_plain_function(self, size):
        f, calls = differences(lambda x: np.cumsum(np.sin(x)) * np.exp(x.mean()))
        x = torch.randn(size, dtype=torch.float64, requires_grad=True)
        assert_close(gradients(f(x), x), gradients(x.sin().cumsum(0) * x.mean().exp(), x))
        assert len(calls) <= 2 * size + 20

    @pytest.mark.parametrize(
        "transform",
        [func.jacrev, func.jacfwd, lambda f: lambda x: torch.autograd.functional.jacobian(f, x)],
    )
    def test_jacobian_probes_once(self, transform):
        model = lambda p, xp, t: p[0] * xp.exp(-p[1] * t) * xp.sin(p[2] * t + p[3])
        t, x = torch.linspace(0, 5, 200).double(), torch.tensor([2.0, 0.3, 1.7, 0.4]).double()
        f, calls = differences(lambda p: model(p, np, t.numpy()))
        assert_close(transform(f)(x), func.jacrev(model)(x, torch, t))
        assert len(calls) <= 40

    def test_median_filter(self):
        f, calls = differences(lambda x: ndimage.median_filter(x, 3, mode="constant"), radius=1)
        x = torch.rand(128, 128, dtype=torch.float64, requires_grad=True)
        windows = torch.nn.functional.unfold(x[None], 3, padding=1)
        assert_close(
            gradients(f(x), x),
            gradients(windows.median(0).values.view(128, 128), x),
            atol=1e-5,
            rtol=0,
        )
        assert len(calls) <= 60

    @pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, torch.tensor])
    def test_sparsity(self, form):
        pattern = np.eye(99, 100) + np.eye(99, 100, 1)
        f, calls = differences(
            lambda x, k: k * x[1:] * np.sin(x[:-1]), sparsity={"args[0]": form(pattern)}
        )
        x, k = torch.randn(100, dtype=torch.float64, requires_grad=True), wide(2.0)
        assert_close(gradients(f(x, k), x, k), gradients(k * x[1:] * x[:-1].sin(), x, k))
        assert len(calls) <= 26


@pytest.mark.parametrize("step", [None, 1e-5])
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda x: ndimage.uniform_filter1d(x, 5), {"radius": 1}),
        (lambda x: ndimage.uniform_filter1d(x, 3, mode="wrap"), {"radius": 1}),
        (lambda x: x + (np.arange(40) == 7) * x[30], {"sparsity": np.eye(40)}),
    ],
)
def test_false_declaration_raises(function, options, step):
    with pytest.raises(GradSwapError, match=r"depends on `args\[0\]\[\d+\]`.*rules out"):
        differences(function, step=step, **options)[0](wide(np.linspace(1, 2, 40))).sum().backward()


def test_false_batching_and_misfit_declarations_raise():
    x = wide([[1.0, 2.0], [3.0, 5.0]])
    with pytest.raises(GradSwapError, match="`batching` that is not true"):
        grad_from(finite_difference(), batching="rows")(lambda x: x / x.sum(0))(x).sum().backward()
    for options, message in [
        ({"radius": 1}, "needs outputs of the shape"),
        ({"sparsity": np.eye(3)}, r"shape \(1, 4\)"),
    ]:
        with pytest.raises(GradSwapError, match=message):
            differences(np.sum, **options)[0](x).backward()


def test_complex_steps():
    f, calls = differences(lambda x: np.sin(1e3 * x).cumsum(), method="complex")
    x = torch.randn(30, dtype=torch.float64, requires_grad=True)
    assert_close(
        gradients(f(x), x), gradients((1e3 * x).sin().cumsum(0), x), rtol=1e-12, atol=1e-10
    )
    assert sum(np.iscomplexobj(each) for each in calls) == 30
    with pytest.raises(GradSwapError, match="imaginary part"):
        differences(lambda x: x + np.abs(x), method="complex")[0](x).sum().backward()


@pytest.mark.parametrize(
    "second",
    [
        func.hessian,
        lambda f: func.jacrev(func.jacrev(f)),
        lambda f: lambda x: torch.autograd.functional.hessian(f, x),
    ],
)
@pytest.mark.parametrize("point", [[0.7, -1.3, 2.0], [0.0, 0.0, 1e-3]])
def test_second_derivatives(second, point):
    model = lambda x, xp: xp.exp(x[0] * x) + xp.sin(x[2] * x[1]) * x
    loss = lambda f: lambda x: (f(x) - 1.5).square() @ uneven(x)
    x, f = torch.tensor(point).double(), differences(lambda x: model(x, np))[0]
    assert_close(
        second(loss(f))(x), second(loss(lambda x: model(x, torch)))(x), rtol=1e-4, atol=1e-4
    )


def test_one_input_hides_no_step_in_another():
    price, quantity = wide(2.5), wide(3.2)
    with pytest.raises(GradSwapError, match=r"flat between steps in `args\[1\]`"):
        differences(lambda a, b: a * round(float(b)))[0](price, quantity).backward()


def test_slope_that_rounding_hides_at_a_fine_step():
    grad_from(finite_difference())(lambda x: 1e6 + x)(x := leaf(0.3)).backward()
    assert x.grad == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("rule", [finite_difference(), interpolate(0.1), smoothed(0.01, 200)])
def test_nan_at_the_call_gives_a_nan_gradient(rule):
    x = leaf([-1.0, 4.0])
    grad_from(rule, batching="elementwise")(torch.sqrt)(x).sum().backward()
    expect(x.grad, [np.nan, 0.25], rtol=0.2, atol=0)


def test_probes_of_a_flat_output_keep_their_sign():
    f, calls = differences(lambda x: 3.0)
    f(x := wide([1.5, 1, -1, 3])).backward()
    assert not x.grad.any() and (np.sign(calls) == [1, 1, -1, 1]).all()


def test_retries():
    def flaky(x):
        if random.SystemRandom().random() < 0.02 and len(calls) > 1:
            raise OSError("the licence server is busy")
        return x**2

    f, calls = differences(flaky, retries=5)
    x = torch.randn(100, requires_grad=True)
    assert_close(gradients(f(x), x), gradients(x**2, x))


def test_fitting_an_odeint_model_with_lbfgs():
    f, truth = (
        differences(lambda p: solver_cases.by_odeint(p)[:, :12])[0],
        torch.tensor([1.5, 1, 1, 3]).double(),
    )
    observed, x = f(truth), (truth * 1.1).log().requires_grad_()
    optimizer = torch.optim.LBFGS([x], max_iter=60, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        (value := (f(x.exp()) - observed).square().sum()).backward()
        return value

    optimizer.step(loss)
    assert_close(x.exp(), truth, rtol=1e-3, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_nuts_samples_an_odeint_model():
    times = np.linspace(0, 4, 10)
    logistic = lambda p: integrate.odeint(lambda y, t: p[0] * y * (1 - y / p[1]), 0.2, times)[:, 0]
    f = grad_from(finite_difference(), numpy=True)(logistic)
    observed = f(torch.tensor([1.5, 2.0])) + 0.05 * torch.randn(10)

    def model():
        p = pyro.sample("p", pyro.distributions.LogNormal(torch.zeros(2), 1).to_event(1))
        pyro.sample(
            "y",
            pyro.distributions.Normal(f(p), 0.05, validate_args=False).to_event(1),
            obs=observed,
        )

    sampler = pyro.infer.MCMC(pyro.infer.NUTS(model), 60, 60, disable_progbar=True)
    sampler.run()
    expect(sampler.get_samples()["p"].mean(0), [1.5, 2], rtol=0.1, atol=0)


@pytest.fixture(scope="module", params=["none", "threads", "spawn", "fork", "loky", "dask"])
def executor(request):
    if request.param == "none":
        yield None
    elif request.param == "dask":
        with Client(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as client:
            yield client.get_executor()
    else:
        make = {"threads": ThreadPoolExecutor, "loky": loky.ProcessPoolExecutor}.get(request.param)
        with (
            make(2)
            if make
            else ProcessPoolExecutor(2, multiprocessing.get_context(request.param)) as pool
        ):
            yield pool


def draws_from_a_global(x):
    return x * SHARED.normal(size=x.shape)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:::distributed", "ignore:.*fork")
class TestEveryExecutor:
    @pytest.mark.parametrize(
        "simulate",
        [
            lambda x, rng: x * rng.normal(size=2),
            lambda x, rng: draws_from_a_global(x),
            lambda x, rng: x * np.random.normal(size=2),
            lambda x, rng: x * random.random(),
            lambda x, rng: x * torch.randn(2).numpy(),
        ],
    )
    @pytest.mark.parametrize("rule", [finite_difference(), interpolate()])
    def test_gradient_is_that_of_this_draw(self, executor, simulate, rule):
        rng, x = np.random.default_rng(1), wide([0.5, 2.0])
        f = grad_from(rule, numpy=True, executor=executor)(simulate)
        y, _ = f(x, rng), f(x, rng)
        states = lambda: str(
            [
                rng.bit_generator.state,
                SHARED.bit_generator.state,
                np.random.get_state()[1:],
                type(executor).__module__.startswith("distributed")
                or random.getstate(),  # Dask draws too
                torch.get_rng_state().tolist(),
            ]
        )
        before = states()
        assert_close(gradients(y, x)[0], uneven(y) * (y / x).detach())
        assert states() == before

    def test_items_draw_their_own_numbers(self, executor):
        rng = np.random.default_rng(2)
        f = grad_from(smoothed(1.0, 4), numpy=True, executor=executor)(lambda x: x + rng.normal())
        y = torch.vmap(f)(x := torch.zeros(5, dtype=torch.float64, requires_grad=True))
        assert y.tolist() == np.random.default_rng(2).normal(size=5).tolist()
        assert gradients(y, x)[0].isfinite().all()

    def test_torch_code_runs_as_it_does_at_home(self, executor):
        weight, large = leaf([3.0]), torch.ones(300, 300)

        def uses_autograd(x):
            assert not torch.is_grad_enabled()
            with torch.enable_grad():
                z = torch.as_tensor(x).requires_grad_()
                return torch.autograd.grad((weight * z**3).sum() * (large @ large).mean() / 300, z)[
                    0
                ]

        for numpy in (True, False):
            f, x = (
                grad_from(finite_difference(1e-5), numpy=numpy, executor=executor)(uses_autograd),
                wide([2.0]),
            )
            expect(torch.autograd.grad(f(x), x)[0], [36])


def shortest_path(costs):
    """On a complete graph, from the first node to the last."""
    assert (costs > 0).all()
    _, previous = csgraph.dijkstra(costs, indices=0, return_predecessors=True)
    path, node = np.zeros_like(costs), len(costs) - 1
    while node:
        path[previous[node], node], node = 1, previous[node]
    return path


def assign(costs):
    solution = np.zeros_like(costs)
    solution[optimize.linear_sum_assignment(costs)] = 1
    return solution, costs[solution == 1].sum()


class TestCombinatorial:
    def test_dijkstra_learns(self):
        f, logs = (
            grad_from(combinatorial(), numpy=True)(shortest_path),
            torch.zeros(4, 4, requires_grad=True),
        )
        target, optimizer = torch.diag(torch.ones(3), 1), torch.optim.Adam([logs], 0.1)
        for _ in range(60):
            optimizer.zero_grad()
            (f(logs.exp()) - target).abs().sum().backward()
            optimizer.step()
        assert torch.equal(f(logs.exp()), target)

    @pytest.mark.parametrize("share", [0.2, 0.7])
    def test_a_huge_cost_is_like_an_infinite_one(self, share):
        costs, forbidden, found = (
            torch.rand(9, 9),
            (torch.rand(9, 9) < share).fill_diagonal_(False),
            [],
        )
        for huge in (1e6, np.inf):
            torch.manual_seed(1)
            x = costs.masked_fill(forbidden, huge).requires_grad_()
            found += gradients(grad_from(combinatorial(), numpy=True)(assign)(x)[0], x)
        assert found[0].any() and torch.equal(*found)

    def test_optimal_value(self):
        x = torch.randn(4, 4, requires_grad=True)
        solution, value = grad_from(combinatorial(), numpy=True)(assign)(x)
        assert_close(torch.autograd.grad(3 * value, x)[0], 3 * solution)
        with pytest.raises(GradSwapError, match="optimal value"):
            grad_from(combinatorial(), numpy=True)(lambda c: (assign(c)[0], c.max()))(x)[
                1
            ].backward()


@pytest.mark.parametrize("rule", [smoothed(1.0, bounds=(0, 1)), combinatorial(bounds=(0, 1))])
def test_bounds(rule):
    exact = counted(lambda x: x if ((x >= 0) & (x <= 1)).all() else None)
    assert gradients(grad_from(rule)(exact)(x := leaf([0.1, 0.9])), x)[0].any() and exact.calls > 2


def test_check_gives_an_estimates_noise_and_finds_a_hopeless_step():
    assert "two estimates differ by 1" in str(
        check(grad_from(smoothed())(lambda x: x.sum()), torch.randn(4096))
    )
    too_fine = grad_from(finite_difference(1e-7), numpy=True)(
        lambda x: x + 1e-6 * np.sin(7.4e7 * x) / 1
    )
    assert not check(too_fine, torch.tensor([1.0, 2.0]).double()).ok
