"""`autodiff` against differences and closed forms."""

import inspect
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpy_programs
import numpy_programs_fresh
import pytest
import torch
from helpers import gradients, uneven
from numpy_gradients import by_gradswap, is_right
from scipy import integrate, interpolate, linalg, ndimage, optimize, sparse, special
from torch import func
from torch.testing import assert_close

from gradswap import GradSwapError, autodiff, check, grad_from, identity

PROGRAMS = numpy_programs.PROGRAMS | numpy_programs_fresh.PROGRAMS
differentiable = grad_from(autodiff, numpy=True)
POINT = np.array([0.3, 1.2, 0.7])


def point():
    return torch.tensor(POINT, requires_grad=True)


def smooth(x):
    y = np.zeros(x.shape, x.dtype)
    y += special.erf(x) * x
    return y


def smooth_in_torch(x):
    return x.erf() * x


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    function, *points = PROGRAMS[name]
    assert is_right(by_gradswap, function, *points)
    inputs = tuple(torch.tensor(np.array(each, float)) for each in points)
    tangents = tuple(map(uneven, inputs))
    y, pushed = func.jvp(differentiable(function), inputs, tangents)
    assert np.array_equal(y, function(*[each.numpy().copy() for each in inputs]))
    pulled = by_gradswap(function, [each.numpy() for each in inputs], uneven(y).numpy())
    terms = np.concatenate([np.ravel(g * t.numpy()) for g, t in zip(pulled, tangents, strict=True)])
    assert abs((pushed * uneven(y)).sum() - terms.sum()) <= 1e-5 * np.abs(terms).sum()


VIEWS = ["{}", "{}.T", "{}[::-1]", "{}[:, ::-1]", "{}.reshape(-1).reshape(3, 3)", "np.flip({})"]
VALUES = [
    "np.sin({0})",
    "{0} * {1}",
    "{0} @ {1} / 3",
    "np.cumsum({0}, 0)",
    "{0}.copy()",
    "np.tanh({0})",
    "np.zeros((3, 3))",
]
WRITES = [
    "{0} += np.cos({1})",
    "{0} *= np.tanh({1})",
    "{0} -= {1} / 2",
    "{0}[1:] = {1}[:-1]",
    "{0}[0, 1] = float({1}[2, 2]) ** 2",
    "{0}[{1} > 0.123] = 0.5",
    "{0}[[0, 0, 2]] += {1}",
    "np.multiply({0}, np.sin({1}), out={0})",
    "np.fill_diagonal({0}, {1}[0].copy())",
]


@pytest.mark.parametrize("seed", range(60))
def test_random_program_with_views_and_writes(seed):
    rng, names, lines = np.random.default_rng(seed), ["v0"], ["v0 = np.sin(x)"]
    for _ in range(14):
        kind = (VIEWS, VALUES, WRITES)[rng.integers(3)]
        line = rng.choice(kind).format(*rng.choice(names, 2))
        if kind is not WRITES:
            names.append(f"v{len(names)}")
            line = f"{names[-1]} = {line}"
        lines.append(line)
    source = "\n    ".join(["def program(x):", *lines, f"return np.stack([x, {', '.join(names)}])"])
    exec(source, space := {"np": np, "__name__": "program"})
    assert is_right(by_gradswap, space["program"], rng.normal(size=(3, 3))), source


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: func.grad(lambda x: (f(x) * uneven(x)).sum()),
        func.jacrev,
        func.jacfwd,
        lambda f: func.vmap(func.grad(f)),
        lambda f: lambda x: gradients(func.vmap(f)(x), x)[0],
        lambda f: (
            lambda x: gradients(torch.compile(f, fullgraph=True, backend="aot_eager")(x), x)[0]
        ),
    ],
)
def test_transform(transform):
    assert_close(transform(differentiable(smooth))(point()), transform(smooth_in_torch)(point()))


def test_second_derivative_is_a_named_error():
    with pytest.raises(GradSwapError, match="second"):
        func.hessian(lambda x: differentiable(smooth)(x).sum())(point())


@pytest.mark.parametrize(
    "x", [torch.tensor(0.4), torch.zeros(0, 2), torch.arange(6.0).reshape(2, 3).T / 4]
)
def test_input_in_another_form(x):
    x = x.requires_grad_()
    assert_close(gradients(differentiable(smooth)(x=x), x), gradients(smooth_in_torch(x), x))


def test_library_function_passed_directly():
    a = torch.randn(3, 3, dtype=torch.float64, requires_grad=True)
    assert_close(gradients(grad_from(autodiff)(linalg.expm)(a), a), gradients(a.matrix_exp(), a))


def test_decorated_function_inside_keeps_its_rule():
    rounded = grad_from(identity, numpy=True)(np.round)
    y = differentiable(lambda x: rounded(3 * x) ** 2)(x := point())
    assert_close(gradients(y, x)[0], uneven(y) * 6 * (3 * x).round())


def test_numba_function_gets_differences():
    cube = pytest.importorskip("numba").njit(lambda x: x**3)
    assert is_right(by_gradswap, lambda x: np.sin(cube(2 * x)), POINT)


def test_check_lists_the_calls_that_fell_back():
    zoomed = differentiable(lambda x: ndimage.zoom(x, 2))
    assert "`scipy.ndimage.zoom` at " in (report := str(check(zoomed, point())))
    assert "about 18 calls" in report


def test_max_calls():
    zoomed = grad_from(autodiff(max_calls=10), numpy=True)(lambda x: ndimage.zoom(x, 2))
    with pytest.raises(GradSwapError, match="max_calls=10"):
        zoomed(point()).sum().backward()


def through_text(x):
    return x * float(f"{x[0]:.17g}")


def through_bytes(x):
    return np.frombuffer(x.tobytes()) * 2


def with_the_error_caught(x):
    try:
        return np.frombuffer(x.tobytes()) * 2
    except Exception:
        return x * 2


@pytest.mark.parametrize("function", [through_text, through_bytes, with_the_error_caught])
def test_lost_gradient_names_the_line_and_the_way_out(function):
    lines, first = inspect.getsourcelines(function)
    line = first + next(at for at, each in enumerate(lines) if "return" in each)
    with pytest.raises(GradSwapError, match=rf"test_autodiff.py:{line}, .*decorate it"):
        differentiable(function)(point()).sum().backward()


def test_random_draws_are_those_of_the_call():
    y = differentiable(lambda x: x * np.random.normal(size=3))(x := point())
    state = np.random.get_state()[1:3]
    assert_close(gradients(y, x)[0], uneven(y) * y / x)
    np.testing.assert_equal(np.random.get_state()[1:3], state)


def test_threads_see_the_real_libraries():
    def gradient(scale):
        assert type(np.zeros(1)) is np.ndarray and type(smooth(POINT)) is np.ndarray
        return gradients(differentiable(smooth)(scale * (x := point())), x)

    with ThreadPoolExecutor(4) as pool:
        for scale, found in enumerate(pool.map(gradient, range(24))):
            assert_close(found, gradients(smooth_in_torch(scale * (x := point())), x))


@pytest.mark.parametrize("method", ["RK45", "LSODA", "BDF"])
def test_solve_ivp_at_default_tolerances_matches_the_sensitivity_equations(method):
    def change(t, y, p):
        return np.array([y[0] * (p[0] - p[1] * y[1]), y[1] * (p[2] * y[0] - 1)])

    def with_sensitivities(t, both):
        (a, b), p = both[:2], POINT
        in_state = np.array([[p[0] - p[1] * b, -p[1] * a], [p[2] * b, p[2] * a - 1]])
        in_rates = np.array([[a, -a * b, 0], [0, 0, a * b]])
        return np.append(change(t, both[:2], p), in_state @ both[2:].reshape(2, 3) + in_rates)

    exact = integrate.solve_ivp(
        with_sensitivities, (0, 20), [2, 1, *[0] * 6], rtol=1e-10, atol=1e-12
    )
    final = differentiable(
        lambda p: integrate.solve_ivp(change, (0, 20), [2, 1], method, args=(p,)).y[:, -1]
    )
    np.testing.assert_allclose(func.jacrev(final)(point()).detach().ravel(), exact.y[2:, -1], 1e-3)


@pytest.mark.parametrize("rule", [autodiff, autodiff(max_calls=7)])
def test_stored_under_its_public_name(rule):
    torch.save(rule, file := io.BytesIO())
    assert b"_autodiff" not in file.getvalue()
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False).max_calls == rule.max_calls


def written(view):
    def function(x):
        y = np.outer(x, x)
        view(y)[:1] += x
        return y

    return function


def view_read_after_a_write(x):
    y = np.zeros((3, 3))
    diagonal = np.einsum("ii->i", y)
    y += x**2
    return diagonal


def sparse_data(x):
    matrix = sparse.csr_matrix(np.ones((3, 3)))
    matrix.data[:3] = x
    matrix.data *= x[0]
    return matrix @ x


def counted_callback(x):
    history = []
    return optimize.brentq(lambda t: history.append(t) or t**3 - x[0], 0, 5)


@pytest.mark.parametrize(
    "function",
    [
        written(lambda y: np.einsum("ii->i", y)[None]),
        written(lambda y: np.einsum("ij->ji", y)),
        written(np.require),
        written(np.real_if_close),
        written(lambda y: np.nan_to_num(y, copy=False)),
        view_read_after_a_write,
        sparse_data,
        counted_callback,
        lambda x: np.ma.array(x, mask=[0, 1, 0]).mean(),
        lambda x: np.fromiter((each * each for each in x), float),
        lambda x: np.random.default_rng(0).normal(x, x[0]),
    ],
)
def test_awkward_code_is_right(function):
    assert is_right(by_gradswap, function, POINT)


def cached(key):
    cache = {}

    def function(x):
        if key(x) not in cache:
            cache[key(x)] = np.sin(x)
        return cache[key(x)] * x

    return function


class Remembering:
    last = None

    def __call__(self, x):
        if self.last is None or not np.allclose(self.last, x):
            self.last, self.sine = x.copy(), np.sin(x)
        return self.sine * x


def saved_by_a_callback(x):
    saved = {}

    def residual(t):
        saved["y"] = t * x[1]
        return t - x[0]

    optimize.brentq(residual, 0, 5)
    return saved["y"]


def history_of_a_callback(x):
    history = []
    optimize.brentq(lambda t: history.append((t, t * x[1])) or t - x[0], 1e-3, 5)
    return history[0][1]


def shared_with_an_object(x):
    values = np.ones(3)
    table = interpolate.RegularGridInterpolator((np.arange(3.0),), values)
    values[:] = x
    return table([0.5])


def shared_with_a_matrix(x):
    matrix = sparse.csr_matrix((data := np.ones(3), [0, 1, 2], [0, 1, 2, 3]))
    data[:] = x
    return matrix @ np.ones(3)


@pytest.mark.parametrize(
    "function",
    [
        cached(str),
        cached(lambda x: round(float(x[0]), 10)),
        Remembering(),
        saved_by_a_callback,
        history_of_a_callback,
        shared_with_an_object,
        shared_with_a_matrix,
        lambda x: x.astype(object).astype(float) * x,
        lambda x: np.array(x, dtype=str).astype(float) * x,
        lambda x: np.mean(np.ma.masked_less(x, 0.6) ** 2),
        lambda x: (np.ma.masked_less(POINT, 0.6) * x).sum(),
        lambda x: np.asarray(np.matrix(np.diag(x) + 1) * np.matrix(np.diag(x))),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_value_that_travels_without_its_gradient_is_refused(function):
    y = differentiable(function)(x := point())
    with pytest.raises(GradSwapError):
        gradients(y, x)
