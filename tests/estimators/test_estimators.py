"""Each estimator against closed forms, and its cost in calls."""

import itertools
import math

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import torch
import torch.nn.functional as F
from helpers import counted, expect, gradients, leaf, same_bits, uneven
from torch.testing import assert_close

from gradswap import GradSwapError, grad_from
from gradswap.estimators import combinatorial, finite_difference, interpolate, smoothed

ALL = [
    finite_difference(),
    finite_difference(method="backward"),
    interpolate(0.5),
    smoothed(0.01, 4000),
]


def swapped(rule, function, **options):
    """The decorated NumPy function, and a list of the arguments of each of its calls."""
    calls = []

    def exact(*args):
        calls.append([np.copy(each) for each in args])
        return function(*args)

    return grad_from(rule, numpy=True, **options)(exact), calls


@pytest.mark.parametrize("rule", ALL)
@pytest.mark.parametrize("batching", [None, "rows", "elementwise", {0: "rows"}, {0: "elementwise"}])
@pytest.mark.parametrize("numpy", [True, False])
def test_contract(rule, batching, numpy):
    batching = {"x": batching[0]} if isinstance(batching, dict) else batching
    exact = lambda x, w, k=3: x * w * k + x
    x = torch.randn(2, 2, dtype=torch.float64).T.requires_grad_()
    w = leaf([0.7] if batching != "rows" else [[0.7], [-0.4]], torch.float64)
    y = grad_from(rule, numpy=numpy, batching=batching)(exact)(x, w=w)
    same_bits(y, exact(x, w))
    tolerance = 0.4 if isinstance(rule, smoothed) else 1e-6
    assert_close(gradients(y, x, w), gradients(exact(x, w), x, w), rtol=0, atol=tolerance)


@pytest.mark.parametrize("rule", ALL)
@pytest.mark.parametrize("shape", [(), (0,), (0, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_other_forms(rule, shape, dtype):
    x = torch.ones(shape, dtype=dtype, requires_grad=True)
    y = grad_from(rule, numpy=True)(lambda x: {"y": 2 * np.conj(x), "n": 3})(x)["y"]
    assert_close(
        gradients(y, x), gradients(2 * x.conj(), x), rtol=0.1, atol=0.05, check_stride=False
    )


@pytest.mark.parametrize("rule", [*ALL, combinatorial()])
def test_probes_run_only_in_backward_and_corrupt_nothing(rule):
    buffer, offsets, x = np.zeros(2), np.ones(2), leaf([0.3, 0.6])

    def careless(x, offsets):
        x *= 2
        offsets += 1
        return np.multiply(x, offsets, out=buffer)

    f, calls = swapped(rule, careless)
    y = f(x, offsets)
    assert len(calls) == 1
    assert_close(
        gradients(y, x)[0] if not isinstance(rule, combinatorial) else 4 * uneven(y),
        4 * uneven(y),
        rtol=0.1,
        atol=0,
    )
    assert all((each[1] == 1).all() for each in calls)
    expect(x, [0.3, 0.6])


@pytest.mark.parametrize("rule", ALL)
@pytest.mark.parametrize("batching", [None, "rows", "elementwise"])
def test_under_vmap(rule, batching):
    f, x = grad_from(rule, numpy=True, batching=batching)(lambda x: 3 * x), torch.randn(3, 2, 2)
    found = torch.vmap(torch.func.grad(lambda x: (f(x) * uneven(x)).sum()))(x)
    assert_close(
        found,
        3 * uneven(x[0]).expand(3, 2, 2),
        rtol=0,
        atol=0.4 if isinstance(rule, smoothed) else 1e-4,
    )


class TestFiniteDifference:
    @pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float64, 1e-6)])
    @pytest.mark.parametrize("name", ["square", "log", "sqrt", "exp", "sin"])
    @pytest.mark.parametrize("how", ["ufunc", "undeclared", "one at a time"])
    def test_default_accuracy(self, dtype, tolerance, name, how):
        x = torch.linspace(0, 10, 41) if name in ("exp", "sin") else torch.logspace(-3, 5, 41)
        x, ufunc = x.to(dtype).requires_grad_(), getattr(np, name)
        f = grad_from(finite_difference(), numpy=True)(
            ufunc if how == "ufunc" else lambda x: ufunc(x)
        )
        y = torch.stack([f(each) for each in x]) if how == "one at a time" else f(x)
        assert_close(
            gradients(y, x), gradients(getattr(torch, name)(x), x), rtol=tolerance, atol=1e-9
        )

    @pytest.mark.parametrize(
        ("function", "at", "slope"),
        [
            (torch.square, 3.0, 6),
            (torch.log, 1e-4, 1e4),
            (lambda x: np.square(x.astype(np.float32)), 3.1, 6.2),
            (lambda x: np.sin(x.astype(np.float32)).astype(float), 1.0, math.cos(1)),
            (lambda x: np.sin(x.astype(np.float32).astype(float)), 1.0, math.cos(1)),
            (lambda x: np.round(x**2, 7), 3.0, 6),
            (np.log, 1e-20, 1e20),
            (np.cos, 0.0, 0),
            (lambda x: x**3, 0.0, 0),
            (lambda x: np.maximum(x, 0), -0.2, 0),
            (lambda x: np.maximum(x - 1, 0), 0.8, 0),
            (lambda x: np.float64(2), 1.0, 0),
            (np.abs, 1e-9, 1),
            (lambda x: np.clip(x, 0, 1), 1.5, 0),
            *[(scipy.special.erf, at, 0) for at in (4.5, 5.0, 5.5, 6.0, 7.0)],
            *[(scipy.special.expit, at, 0) for at in (25.0, 30.0, 35.0, 50.0, -800.0)],
        ],
    )
    def test_step_follows_scale_and_precision(self, function, at, slope):
        exact, x = counted(function), leaf(at)
        grad_from(finite_difference(), numpy=function not in (torch.square, torch.log))(exact)(
            x
        ).backward()
        assert x.grad.item() == pytest.approx(slope, rel=1e-3, abs=1e-6) and exact.calls <= 70

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: x + np.random.default_rng().normal(),
            np.floor,
            lambda x: np.round(x, 1),
            np.sign,
            lambda x: np.sin(1e9 * x),
        ],
    )
    @pytest.mark.parametrize("size", [1, 300])
    def test_noise_and_steps_raise(self, function, size):
        x = (torch.rand(size) + 0.1).requires_grad_()
        with pytest.raises(GradSwapError, match="smoothed"):
            grad_from(finite_difference(), numpy=True)(function)(x).sum().backward()

    @pytest.mark.parametrize(
        ("method", "slopes", "calls"),
        [("central", [6, 6], 4), ("forward", [6.5, 6.25], 3), ("backward", [5.5, 5.75], 3)],
    )
    def test_given_steps_by_argument(self, method, slopes, calls):
        exact, a, b = counted(lambda a, b: a**2 + b**2), leaf(3.0), leaf(3.0)
        rule = finite_difference({"a": 0.5, "b": 0.25}, method=method)
        grad_from(rule)(lambda a, b: exact(a, b))(a, b).backward()
        assert [a.grad, b.grad] == slopes and exact.calls == 2 + calls

    @pytest.mark.parametrize("method", ["central", "forward", "backward"])
    @pytest.mark.parametrize("step", [None, 1e-5])
    def test_bounds(self, method, step):
        f, calls = swapped(finite_difference(step, method=method, bounds=(1, 2)), np.exp)
        x = leaf([1.0, 1 + 1e-9, 1.5, 2.0], torch.float64)
        assert_close(
            gradients(f(x), x),
            gradients(x.exp(), x),
            rtol=1e-8 if method == "central" else 1e-4,
            atol=0,
        )
        assert np.min(calls) >= 1 and np.max(calls) <= 2
        with pytest.raises(GradSwapError, match="outside its bounds"):
            f(x * 2).sum().backward()

    @pytest.mark.parametrize(("batching", "calls"), [(None, 600), ("rows", 1), ("elementwise", 2)])
    def test_cost(self, batching, calls):
        f, seen = swapped(finite_difference(1e-5), np.sin, batching=batching)
        x = torch.randn(100, 3, requires_grad=True)
        assert_close(gradients(f(x), x), gradients(x.sin(), x))
        assert len(seen) == 2 + calls

    def test_stacked_rows_are_bounded(self):
        f, seen = swapped(finite_difference(1e-5), lambda x: np.sin(x).sum(1), batching="rows")
        x = torch.randn(64, 100, requires_grad=True)
        assert_close(gradients(f(x), x), gradients(x.sin().sum(1), x))
        assert len(seen) < 10 and max(each[0].size for each in seen) <= 2**18

    def test_vmap_costs_what_each_instance_needs(self):
        f, seen = swapped(finite_difference(1e-5), np.linalg.norm)
        x = torch.randn(10, 3, requires_grad=True)
        assert_close(gradients(torch.vmap(f)(x), x), gradients(x.norm(dim=1), x))
        assert len(seen) == 10 * (2 + 6)

    def test_masked_outputs_are_harmless(self):
        x = leaf([1.0, 2.0])
        grad_from(finite_difference(), numpy=True)(lambda x: x + np.array([0, -np.inf]))(x)[
            0
        ].backward()
        expect(x.grad, [1, 0])


class TestInterpolate:
    def test_batches_of_points_match_grid_sample(self):
        table = torch.randn(6, 6)
        f, seen = swapped(
            interpolate(), lambda p: table.numpy()[tuple(p.astype(int).T)], batching="rows"
        )
        points = torch.cat([torch.rand(20, 2) * 4, torch.tensor([[0.0, 2.5]])]).requires_grad_()
        sampled = F.grid_sample(
            table[None, None], points.flip(-1)[None, None] / 2.5 - 1, align_corners=True
        )
        assert_close(gradients(f(points), points), gradients(sampled.flatten(), points))
        assert len(seen) == 3

    def test_steps_and_grid_lines(self):
        f, seen = swapped(interpolate(0.1), lambda x: np.square(x).sum())
        x = leaf([0.7, -0.25, 0.0, 0.3])
        f(x).backward()
        expect(x.grad, [1.5, -0.5, 0.1, 0.7], rtol=1e-5, atol=1e-5)
        assert len(seen) <= 17

    def test_gradient_does_not_depend_on_what_else_is_asked(self):
        f, a, b = (
            grad_from(interpolate())(lambda a, b: a.floor() * b.floor()),
            leaf(0.5),
            leaf(2.25),
        )
        assert torch.autograd.grad(f(a, b), a)[0] == torch.autograd.grad(f(a, b), (a, b))[0] == 2.25


class TestSmoothed:
    @pytest.mark.parametrize("batching", [None, "elementwise"])
    def test_unbiased_within_its_standard_error(self, batching):
        f, x = (
            grad_from(smoothed(0.5, 50), batching=batching)(lambda x: x > 0),
            leaf([-0.6, 0.0, 0.3]),
        )
        draws = torch.stack([gradients(f(x), x)[0] for _ in range(100)])
        (expected,) = gradients(torch.special.ndtr(x / 0.5), x)
        assert ((draws.mean(0) - expected).abs() < 3 * draws.std(0) / 10).all()
        assert (draws.std(0) < (0.25 if batching else 0.4)).all()

    def test_rademacher_is_exact_for_an_elementwise_parabola(self):
        x = leaf([1.0, -2.0])
        grad_from(smoothed(0.5, 1, noise="rademacher"))(np.square)(x).sum().backward()
        expect(x.grad, [2, -4])

    def test_seeds(self):
        x = torch.randn(1000, requires_grad=True)
        f, seen = swapped(smoothed(samples=4), np.floor)
        draw = lambda seed: (torch.manual_seed(seed), gradients(f(x), x)[0])[1]
        assert (
            torch.equal(draw(1), draw(1))
            and not torch.equal(draw(1), draw(2))
            and len(seen) == 4 * 10
        )
        state = torch.get_rng_state()
        own = [
            grad_from(smoothed(generator=torch.Generator().manual_seed(5)))(np.floor)
            for _ in range(2)
        ]
        assert torch.equal(*[gradients(f(x), x)[0] for f in own]) and torch.equal(
            state, torch.get_rng_state()
        )


def assign(costs, maximize=False):
    solution = np.zeros_like(costs)
    solution[scipy.optimize.linear_sum_assignment(costs, maximize)] = 1
    return solution


class TestCombinatorial:
    @pytest.mark.parametrize("maximize", [False, True])
    def test_black_box_formula(self, maximize):
        costs, sign = torch.randn(4, 4, requires_grad=True), -1 if maximize else 1
        y = grad_from(combinatorial(maximize=maximize, lam=5.0, sigma=0), numpy=True)(assign)(
            costs, maximize
        )
        moved = assign((costs + sign * 5 * uneven(y)).detach().numpy(), maximize)
        assert_close(gradients(y, costs)[0], sign * (torch.from_numpy(moved) - y) / 5)

    def test_noise_has_its_closed_form(self):
        rule = combinatorial(lam=0.5, sigma=1.0, samples=5000)
        costs = leaf([-0.2, 0.2])
        grad_from(rule, numpy=True)(lambda c: c == c.min())(costs)[0].backward()
        change = float(torch.special.ndtr(torch.tensor([-0.1, 0.4]) / 2**0.5).diff()) / -0.5
        expect(costs.grad, [change, -change], rtol=0, atol=0.03)

    @pytest.mark.parametrize(
        ("scale", "maximize"), itertools.product([0, 1e-3, 1, 1e3], [False, True])
    )
    def test_learns_at_any_scale(self, scale, maximize):
        f = grad_from(combinatorial(maximize=maximize), numpy=True)(assign)
        costs, target = (torch.randn(4, 4) * scale).requires_grad_(), torch.eye(4).flip(0)
        optimizer = torch.optim.Adam([costs], 0.1 * (scale or 1), eps=1e-12)
        for _ in range(60):
            optimizer.zero_grad()
            (f(costs, maximize) - target).square().sum().backward()
            optimizer.step()
        assert torch.equal(f(costs, maximize), target)

    def test_zero_upstream_gives_zero_for_its_row(self):
        f = grad_from(combinatorial(), batching="rows")(lambda c: c == c.amin(1, keepdim=True))
        costs = torch.randn(2, 3, requires_grad=True)
        (f(costs)[0] * 10 * f(costs)[0].detach()).sum().backward()
        assert costs.grad[0].any() and not costs.grad[1].any()

    def test_solution_of_another_shape_raises(self):
        with pytest.raises(GradSwapError, match="indicator"):
            grad_from(combinatorial())(torch.argmin)(leaf([1.0, 2.0])).backward()


@pytest.mark.parametrize(
    "make",
    [
        lambda: interpolate(0),
        lambda: finite_difference({"x": -1}),
        lambda: finite_difference(method="sideways"),
        lambda: finite_difference(bounds=3),
        lambda: smoothed(math.nan),
        lambda: smoothed(samples=0),
        lambda: smoothed(noise="pink"),
        lambda: combinatorial(lam=0),
        lambda: combinatorial(sigma=-1),
    ],
)
def test_bad_options(make):
    with pytest.raises(GradSwapError, match="must be"):
        make()


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (finite_difference({"y": 1.0}), {}, "entries for `y`"),
        (finite_difference([1.0, 1.0, 1.0]), {}, "does not broadcast"),
        (finite_difference(1e-12), {}, "too small to change `x`"),
        (smoothed(1e-12), {}, "too small to change `x`"),
        (finite_difference(), {"batching": "rows"}, "does not fit"),
    ],
)
def test_options_that_do_not_fit_the_call(rule, options, message):
    with pytest.raises(GradSwapError, match=message):
        grad_from(rule, **options)(lambda x: x.sum())(leaf([1.0, 2.0])).backward()


@pytest.mark.parametrize(
    ("function", "at", "dtype"),
    [
        (lambda x: torch.stack([x[0] ** 2, x[1].log()]), [1e3, 1e-3], torch.float32),
        (lambda x: x[0].log() + x[1], [1e-2, 1e-5], torch.float32),
        (lambda x: x[0].log() + x[1], [1e-6, 0.1 + 0.2 - 0.3], torch.float64),
        (torch.sqrt, [1e-2, 1e5], torch.float32),
        (torch.sin, [1, 2, 3, 100, 300, 4, 5], torch.float32),
        (lambda x: x**3, [0, 1, 2], torch.float64),
        (lambda x: x.softmax(0), [-math.inf, 1, 2], torch.float64),
        (torch.tanh, [math.inf, 1], torch.float64),
    ],
)
def test_one_coordinate_hides_no_other(function, at, dtype):
    x = leaf(at, dtype)
    found = gradients(grad_from(finite_difference())(function)(x), x)
    assert_close(found, gradients(function(x), x), rtol=1e-2, atol=1e-6)


@pytest.mark.parametrize(
    ("rule", "function", "x"),
    [
        (finite_difference(1e-3), lambda x: 1e6 + x, leaf(1e6)),
        (interpolate(), torch.floor, leaf(600, torch.bfloat16)),
    ],
)
def test_a_step_lost_in_rounding_raises(rule, function, x):
    with pytest.raises(GradSwapError):
        grad_from(rule)(function)(x).backward()


def test_array_options_under_vmap():
    f = grad_from(finite_difference(bounds=(np.zeros((2, 1)), None)), batching="rows")(np.sin)
    x = torch.rand(3, 2, 2, requires_grad=True)
    assert_close(gradients(torch.vmap(f)(x), x), gradients(x.sin(), x))
