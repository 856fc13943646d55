"""SciPy functions on which the finite differences' thresholds were tuned, with their true Jacobians.

Each case is (function, point, truth), where truth(point) has shape (outputs, inputs).
"""

import numpy as np
from scipy import integrate, interpolate, linalg, optimize, signal, special, stats

RNG = np.random.default_rng(0)
TIMES = np.linspace(0, 15, 40)


def complex_step(function):
    return lambda x: np.stack(
        [np.ravel(function(x + 1e-30j * e)).imag / 1e-30 for e in np.eye(len(x))], 1
    )


def analytic(function, point):
    return function, np.asarray(point, float), complex_step(function)


def predator_and_prey(t, y, p):
    return [p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]]


def populations(p, **options):
    start = np.ones(2, p.dtype)
    return integrate.solve_ivp(
        predator_and_prey, (0, 15), start, t_eval=TIMES, args=(p,), **options
    ).y


def exact_populations(p):
    return populations(p, method="DOP853", rtol=1e-12, atol=1e-12)


OBSERVED = exact_populations(np.array([1.5, 1, 1, 3]))


def misfit(solve):
    return lambda p: ((solve(p) - OBSERVED) ** 2).sum()


def by_odeint(p):
    return integrate.odeint(predator_and_prey, [1, 1], TIMES, (p,), tfirst=True).T


def rates(seed):
    return np.array([1.5, 1, 1, 3]) * np.random.default_rng(seed).uniform(0.85, 1.15, 4)


def nelder_mead(p):
    return optimize.minimize(
        lambda z: ((z - p) ** 2 * [1, 3, 2]).sum(), np.ones(3), method="Nelder-Mead"
    ).x


B, A = signal.butter(6, 0.05)
SIGNAL, KNOTS, GRID = RNG.normal(size=200), np.linspace(0, 1, 12), np.linspace(6562.7, 6562.9, 50)
MATRIX = RNG.normal(size=(4, 4))


def spline(y):
    return interpolate.CubicSpline(KNOTS, y)(np.linspace(0, 1, 30))


SMOOTH = {
    "lfilter, by a": analytic(lambda a: signal.lfilter(B, a, SIGNAL), A),
    "norm.ppf near 1": (
        stats.norm.ppf,
        np.array([0.3, 0.99999]),
        lambda p: np.diag(1 / stats.norm.pdf(stats.norm.ppf(p))),
    ),
    "daily sine at Unix time": analytic(lambda t: np.sin(2 * np.pi * t / 86400), [1.7e9]),
    "daily sine on a trend": analytic(lambda t: np.sin(2 * np.pi * t / 86400) + t / 1e5, [1.7e9]),
    "narrow line": analytic(
        lambda p: p[2] * np.exp(-(((GRID - p[0]) / p[1]) ** 2) / 2), [6562.8, 0.02, 3]
    ),
    "narrow line on a slope": analytic(
        lambda p: np.exp(-(((6562.81 - p) / 0.02) ** 2) / 2) + p, [6562.8]
    ),
    "expm": analytic(lambda x: linalg.expm(x.reshape(4, 4)), MATRIX.ravel()),
    "solve": analytic(lambda x: linalg.solve(x.reshape(4, 4), np.arange(4)), MATRIX.ravel()),
    "rosen": (optimize.rosen, RNG.normal(size=20), lambda x: optimize.rosen_der(x)[None]),
    "gammaln over scales": (
        special.gammaln,
        np.logspace(-8, 6, 8),
        lambda x: np.diag(special.digamma(x)),
    ),
    "jv at 500": (
        lambda x: special.jv(2, x),
        np.array([0.1, 500]),
        lambda x: np.diag(special.jvp(2, x)),
    ),
    "spline": (spline, RNG.normal(size=12), lambda y: np.stack([spline(e) for e in np.eye(12)], 1)),
    "Arrhenius": analytic(
        lambda p: p[0] * np.exp(-p[1] / (1.38e-23 * np.arange(250, 400, 10))), [1e13, 1.2e-19]
    ),
    "brentq": (
        lambda p: optimize.brentq(lambda e: e - p[0] * np.sin(e) - p[1], 0, 7),
        np.array([0.5, 2 - 0.5 * np.sin(2)]),
        lambda p: np.array([[np.sin(2), 1]]) / (1 - 0.5 * np.cos(2)),
    ),
    "quad": (
        lambda p: integrate.quad(lambda t: np.exp(-p[0] * t) * np.cos(p[1] * t), 0, np.inf)[0],
        np.array([0.7, 2.0]),
        complex_step(lambda p: p[0] / (p[0] ** 2 + p[1] ** 2)),
    ),
    "odeint": (by_odeint, rates(0), complex_step(exact_populations)),
    "odeint misfit": (misfit(by_odeint), rates(1), complex_step(misfit(exact_populations))),
    "float32 inside": (
        lambda x: np.sin(x.astype(np.float32)).astype(float),
        np.array([1.0, 2.5]),
        lambda x: np.diag(np.cos(x)),
    ),
}
LOOSE = {
    "solve_ivp misfit": (misfit(populations), rates(2), complex_step(misfit(exact_populations))),
    "solve_ivp": (populations, rates(3), complex_step(exact_populations)),
    "Nelder-Mead": (nelder_mead, np.array([0.7, -1.3, 2.1]), lambda p: np.eye(3)),
    "four digits": (
        lambda p: p[0] ** 2 + 3 * float(f"{p[1]:.4f}"),
        np.array([1.3, 0.72]),
        lambda p: np.array([[2 * p[0], 3]]),
    ),
}
