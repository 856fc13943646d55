"""NumPy and SciPy code as people write it, each with a point at which it is smooth."""

import cmath
import math
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import scipy.sparse as sp
from numpy import exp, sin
from scipy import fft, integrate, interpolate, linalg, ndimage, optimize, signal, special, stats
from scipy.sparse.linalg import cg, splu, spsolve
from scipy.spatial.distance import cdist

_RNG = np.random.default_rng(0)
V, W = _RNG.uniform(0.3, 1.5, (2, 6))
M, N = _RNG.normal(size=(2, 4, 4))
IMAGE, SIGNAL = _RNG.uniform(0.2, 1, (7, 8)), _RNG.normal(size=40)
GRID, TIGHT = np.linspace(0, 1, 6), {"rtol": 1e-10, "atol": 1e-12}
PROGRAMS = {}


def at(*point):
    def register(function):
        PROGRAMS[function.__name__] = (function, *point)
        return function

    return register


@at(V)
def heat(k):
    u = np.zeros(len(k))
    u[2] = 1.0
    for _ in range(10):
        u[1:-1] += 0.1 * k[1:-1] * (u[2:] - 2 * u[1:-1] + u[:-2])
    return u


@at(IMAGE)
def jacobi(source):
    u, new = np.zeros_like(source), np.zeros_like(source)
    for _ in range(5):
        new[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
        new += source**2
        u, new = new, u
    return u


@at(M)
def written_view(a):
    b = a.copy()
    row, flat = b.T[1], b.reshape(-1)
    row *= a[0]
    flat[::3] = np.sin(flat[::3])
    return b


@at(V)
def masked(x):
    y = x.copy()
    y[y > 1] = np.log(y[y > 1])
    y[[0, 2]] += x[[1, 1]]
    return y


@at(V)
def scalars(x):
    total = 0.0
    for each in x:
        total += math.exp(-float(each)) if each > 0.8 else math.atan2(each, 2.0)
    return max(total, 0.1) * min(x) + abs(x[0] - 3) ** 1.5


@at(V)
def newton(x):
    root = 1.0
    while abs(root**3 - x.sum()) > 1e-13:
        root -= (root**3 - x.sum()) / (3 * root**2)
    return root


@at(V)
def listed(x):
    steps = [x[0]]
    for each in x.tolist()[1:]:
        steps.append(steps[-1] * each + sum(steps))
    return np.array(sorted(steps))


@at(V)
def impedance(p):
    z = p[0] + 1 / (1j * GRID[1:] * p[1] + 1 / complex(p[2], p[3]))
    return np.abs(z) + np.angle(z) + z.imag + cmath.exp(1j * p[4]).real


@at(V)
def with_out(x):
    y = np.empty(6)
    np.multiply(x, x, out=y)
    np.add(y, sin(x), out=y, where=x > 0.8)
    np.add.at(y, [0, 0, 3], exp(x[:3]))
    return y


@at(M)
def eliminate(a):
    a = a + 5 * np.eye(4)
    for i in range(4):
        for j in range(i + 1, 4):
            a[j] -= a[j, i] / a[i, i] * a[i]
    a[[0, 1]] = a[[1, 0]]
    return a


@dataclass
class Spring:
    stiffness: float
    length: float = 1.0

    def force(self, x):
        return -self.stiffness * (x - self.length)


class Oscillator:
    def __init__(self):
        self.history = np.zeros(8)

    def __call__(self, p):
        spring, x, v = Spring(p[0]), p[1], p[2]
        for step in range(8):
            v = v + 0.1 * spring.force(x)
            x = self.history[step] = x + 0.1 * v
        return self.history.copy()


PROGRAMS["callable_object"] = (Oscillator(), V)


def _laplacian(k):
    return sp.diags([-k[1:-1], k[:-1] + k[1:], -k[1:-1]], [-1, 0, 1], format="csc")


@at(V)
def assembled(k):
    matrix = sp.lil_matrix((7, 7))
    for i, each in enumerate(k):
        matrix[i, i] += each
        matrix[i + 1, i + 1] += each
        matrix[i, i + 1] = matrix[i + 1, i] = -each
    return spsolve(matrix.tocsr()[1:, 1:], np.ones(6))


@at(V)
def triplets(k):
    rows, columns = [0, 1, 2, 0, 0, 1], [0, 1, 2, 0, 1, 2]
    matrix = sp.coo_matrix((k, (rows, columns))).tocsc()
    return splu(matrix @ matrix.T + sp.eye(3, format="csc")).solve(k[:3])


@at(V)
def predators(p):
    def change(t, y):
        return [p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]]

    return integrate.solve_ivp(change, (0, 3), p[4:], t_eval=[1, 2, 3], **TIGHT).y


@at(V)
def epidemic(p):
    def change(y, t, beta, gamma):
        s, i = y
        return -beta * s * i, beta * s * i - gamma * i

    return integrate.odeint(change, [0.9, 0.1], GRID * 4, args=(p[0], p[1]), **TIGHT)


@at(V)
def fitted(y):
    fit = optimize.least_squares(
        lambda p: p[0] * np.exp(p[1] * GRID) - y,
        [1.0, 0.0],
        "3-point",
        xtol=1e-15,
        ftol=1e-15,
        gtol=1e-15,
    )
    return fit.x


@at(V)
def minimum(p):
    def gradient(z):
        return np.exp(z) + 2 * (z - p[:2])

    def objective(z):
        return np.sum(np.exp(z) + (z - p[:2]) ** 2)

    found = optimize.minimize(objective, np.zeros(2), jac=gradient, tol=1e-12)
    return np.append(found.x, found.fun)


def _spd(a):
    return a @ a.T + np.eye(len(a))


_ON_VECTORS = {
    "reductions": lambda x: np.array([x.prod(), x.std(ddof=1), np.median(x), np.ptp(x), x.max()]),
    "cumulative": lambda x: np.cumsum(x) * np.cumprod(x) + np.maximum.accumulate(x),
    "differences": lambda x: np.gradient(x**2, GRID)[1:] + np.diff(x),
    "percentile": lambda x: np.percentile(x, [30, 75]) * np.average(x, weights=x[::-1]),
    "polynomial": lambda x: np.polyval(x, GRID) + np.polyfit(GRID, x, 2)[0],
    "interp": lambda x: np.interp(x / 1.6, GRID, x**2),
    "where": lambda x: np.where(x > 0.8, np.sqrt(x - 0.8), np.clip(x, 0.4, 0.7)),
    "rolled": lambda x: np.roll(x, 1) * np.pad(x, 1, "edge")[2:] + np.tile(x[:2], 3),
    "stacked": lambda x: np.c_[x, x**2].T @ np.r_[1.0, x[1:]],
    "outer": lambda x: np.outer(x, x) + np.subtract.outer(x, x) ** 2 + np.kron(x[:2], x[:3]),
    "cross": lambda x: np.cross(x[:3], x[3:]) / np.linalg.norm(x),
    "sorted": lambda x: np.sort(x) * x[np.argsort(-x)],
    "histogram": lambda x: np.bincount([0, 1, 1, 2, 0, 1], weights=x**2),
    "vectorized": lambda x: np.vectorize(lambda each: math.sin(each) if each < 1 else each**2)(x),
    "folded": lambda x: reduce(lambda a, b: a * b + 1, x) + math.fsum(each**2 for each in x),
    "piecewise": lambda x: np.piecewise(x, [x < 0.8], [np.sin, lambda t: t**3]),
    "seeded": lambda x: x * np.random.default_rng(1).normal(size=6),
    "bessel": lambda x: special.jv(1.5, x) * special.i0(x) + special.betainc(2, x, 0.4),
    "softmax": lambda x: special.softmax(x) * special.logsumexp(x) + special.gammaln(x),
    "normal": lambda x: stats.norm.logpdf(GRID, x[0], x[1]) + stats.norm.cdf(x),
    "frozen": lambda x: stats.gamma(x[0] + 1, scale=x[1]).pdf(GRID + 0.1),
    "moments": lambda x: stats.skew(x) + stats.zscore(x) + stats.entropy(x),
    "spline": lambda x: interpolate.CubicSpline(GRID, x)([0.13, 0.5, 0.97]),
    "interp1d": lambda x: interpolate.interp1d(GRID, GRID**2, "cubic")(x / 1.6),
    "trapezoid": lambda x: integrate.trapezoid(x**2, GRID) + integrate.simpson(x, x=GRID),
    "quad": lambda x: integrate.quad(lambda t: math.exp(-x[0] * t * t), x[1], x[2] + 2)[0],
    "quad_to_infinity": lambda x: integrate.quad(lambda t, a: np.exp(-a * t), 0, np.inf, (x[0],))[
        0
    ],
    "brentq": lambda x: optimize.brentq(lambda e: e - x[0] / 2 * math.sin(e) - x[1], 0, 4),
    "root": lambda x: optimize.root(lambda y: y**3 + y - x + y[::-1] / 4, x, tol=1e-13).x,
    "fsolve": lambda x: optimize.fsolve(lambda y, a: np.exp(y) + y - a, GRID, (x,), xtol=1e-13),
    "spsolve": lambda x: spsolve(_laplacian(x), np.ones(5)),
    "sparse_product": lambda x: (_laplacian(x) * 2 + sp.identity(5)) @ x[1:],
    "conjugate_gradients": lambda x: cg(_laplacian(x), x[1:], rtol=1e-13)[0],
    "toeplitz": lambda x: linalg.toeplitz(x) @ x,
    "banded": lambda x: linalg.solve_banded((1, 1), np.array([x, x + 4, -x]), W),
}
_ON_MATRICES = {
    "expm": linalg.expm,
    "solve": lambda a: np.linalg.solve(_spd(a), a[0]) * np.linalg.det(a),
    "cholesky": lambda a: linalg.cho_solve(linalg.cho_factor(_spd(a)), N[0]),
    "eigenvalues": lambda a: np.linalg.eigvalsh(_spd(a)) + np.linalg.svd(a, compute_uv=False),
    "eigenvectors": lambda a: np.linalg.eigh(_spd(a))[1][:, -1] ** 2,
    "lstsq": lambda a: np.linalg.lstsq(a[:, :2], a[:, 3], rcond=None)[0],
    "sqrtm": lambda a: linalg.sqrtm(_spd(a)) + np.linalg.inv(a + 5 * np.eye(4)),
    "einsum": lambda a: np.einsum("ij,jk,ik->i", a, N, a) + np.tensordot(a, a, 2),
    "covariance": lambda a: np.cov(a) + np.corrcoef(a),
    "distances": lambda a: cdist(a, N) + np.linalg.norm(a[:, None] - N, axis=-1),
    "along_axis": lambda a: np.apply_along_axis(lambda row: row / row.std(), 1, a),
}
_ON_IMAGES = {
    "gaussian_filter": partial(ndimage.gaussian_filter, sigma=1.2),
    "blur_width": lambda a: ndimage.gaussian_filter(a, 0.6 + a[0, 0] / 4),
    "edges": lambda a: np.hypot(ndimage.sobel(a, 0), ndimage.sobel(a, 1) + 1),
    "kernel": lambda a: ndimage.convolve(a, a[:3, :3], mode="wrap"),
    "convolve2d": lambda a: signal.convolve2d(a, M[:3, :2], mode="same"),
    "median_filter": lambda a: ndimage.median_filter(a, 3),
    "zoom": lambda a: ndimage.zoom(a, 1.5),
    "spectrum": lambda a: np.abs(np.fft.fftshift(np.fft.fft2(a))) ** 2,
}
_ON_SIGNALS = {
    "lowpass": lambda x: fft.irfft(fft.rfft(x) * np.exp(-fft.rfftfreq(40) * 9), 40),
    "lfilter": lambda x: signal.lfilter(*signal.butter(3, 0.2), x),
    "filtfilt": lambda x: signal.filtfilt(*signal.butter(2, 0.3), x),
    "moving_average": lambda x: np.convolve(x, np.ones(4) / 4, "same") + fft.dct(x),
    "envelope": lambda x: np.abs(signal.hilbert(signal.savgol_filter(x, 7, 2))),
    "welch": lambda x: signal.welch(x, nperseg=16)[1],
}
for _table, _point in [
    (_ON_VECTORS, V),
    (_ON_MATRICES, M),
    (_ON_IMAGES, IMAGE),
    (_ON_SIGNALS, SIGNAL),
]:
    PROGRAMS |= {name: (function, _point) for name, function in _table.items()}
