"""SciPy functions that were written without sight of the finite differences, with their true
Jacobians."""

import math

import numpy as np
from scipy import fft, integrate, interpolate, linalg, optimize, signal, sparse, special, stats
from scipy.sparse.linalg import cg
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation


def complex_step(formula):
    """Return the Jacobian function of a complex-analytic formula."""

    def truth(x):
        steps = 1e-30 * np.where(x == 0, 1.0, np.abs(x))
        return np.column_stack(
            [
                np.ravel(formula(x + 1j * h * e)).imag / h
                for h, e in zip(steps, np.eye(x.size), strict=False)
            ]
        )

    return truth


# SMOOTH: ordinary scales

WAITS = np.array([0.8, 2.3, 1.1, 4.7, 3.2, 0.4, 1.9, 2.8])


def gamma_likelihood(x):
    return -stats.gamma.logpdf(WAITS, x[0], scale=x[1]).sum()


def gamma_likelihood_truth(x):
    k, s = x
    return np.array(
        [[np.sum(special.digamma(k) - np.log(WAITS / s)), np.sum(k / s - WAITS / s**2)]]
    )


STRIKES = np.array([85.0, 100.0, 120.0])


def call_prices(x):
    spot, vol, rate, t = x
    d = (np.log(spot / STRIKES) + (rate + vol**2 / 2) * t) / (vol * math.sqrt(t))
    return spot * stats.norm.cdf(d) - STRIKES * math.exp(-rate * t) * stats.norm.cdf(
        d - vol * math.sqrt(t)
    )


def call_prices_truth(x):
    spot, vol, rate, t = x
    d = (np.log(spot / STRIKES) + (rate + vol**2 / 2) * t) / (vol * math.sqrt(t))
    density = spot * np.exp(-(d**2) / 2) / math.sqrt(2 * math.pi)
    bond = STRIKES * math.exp(-rate * t) * special.ndtr(d - vol * math.sqrt(t))
    return np.column_stack(
        [
            special.ndtr(d),
            density * math.sqrt(t),
            t * bond,
            density * vol / (2 * math.sqrt(t)) + rate * bond,
        ]
    )


def rate_matrix(k):
    return np.array([[-k[0], k[0], 0], [k[1], -k[1] - k[2], k[2]], [0, k[3], -k[3]]])


def channel_occupancy(x):
    return linalg.expm(1.5 * rate_matrix(x))[0]


def channel_occupancy_truth(x):
    return np.column_stack(
        [linalg.expm_frechet(1.5 * rate_matrix(x), 1.5 * rate_matrix(e))[1][0] for e in np.eye(4)]
    )


def chain_frequencies(x):
    return np.sqrt(linalg.eigvalsh_tridiagonal(x[:-1] + x[1:], -x[1:-1]))


def chain_frequencies_truth(x):
    stretch = np.diff(np.eye(x.size + 1)[:, 1:-1], axis=0)
    values, modes = np.linalg.eigh(stretch.T @ np.diag(x) @ stretch)
    return ((stretch @ modes) ** 2 / (2 * np.sqrt(values))).T


def oscillator_variance(x):
    drift = np.array([[0.0, 1.0], [-x[0], -x[1]]])
    return np.diag(linalg.solve_continuous_lyapunov(drift, -np.diag([0.0, x[2] ** 2]))).copy()


def oscillator_variance_formula(x):
    return x[2] ** 2 / (2 * x[1]) * np.array([1 / x[0], 1])


SITES = np.linspace(0.0, 4.0, 9)
GAPS = np.subtract.outer(SITES, SITES) ** 2


def process_evidence(x):
    kernel = x[0] ** 2 * np.exp(-GAPS / (2 * x[1] ** 2)) + x[2] ** 2 * np.eye(9)
    factor = linalg.cho_factor(kernel)
    y = np.sin(2 * SITES)
    return 0.5 * y @ linalg.cho_solve(factor, y) + np.log(np.diag(factor[0])).sum()


def process_evidence_formula(x):
    kernel = x[0] ** 2 * np.exp(-GAPS / (2 * x[1] ** 2)) + x[2] ** 2 * np.eye(9)
    y = np.sin(2 * SITES)
    return 0.5 * y @ np.linalg.solve(kernel, y) + 0.5 * np.log(np.linalg.det(kernel))


def filter_step(x):
    return signal.lfilter(x[:2], [1.0, x[2], x[3]], np.ones(20))


def filter_step_formula(x):
    y = [0.0, 0.0]
    for n in range(20):
        y.append(x[0] + x[1] * (n > 0) - x[2] * y[-1] - x[3] * y[-2])
    return np.array(y[2:])


QUERIES = np.array([0.3, 1.1, 1.9, 2.7])


def moving_nodes(x):
    return interpolate.KroghInterpolator(x[:4], x[4:])(QUERIES)


def moving_nodes_formula(x):
    return np.vander(QUERIES, 4) @ np.linalg.solve(np.vander(x[:4]), x[4:])


def debye_integrand(u):
    return u**4 * math.exp(u) / math.expm1(u) ** 2


def debye_heat(x):
    top = x[1] / x[0]
    return 9 * 8.314 * integrate.quad(debye_integrand, 0, top)[0] / top**3


def debye_heat_truth(x):
    top = x[1] / x[0]
    nodes, weights = np.polynomial.legendre.leggauss(40)
    area = top / 2 * weights @ [debye_integrand(top * (u + 1) / 2) for u in nodes]
    slope = 9 * 8.314 * (debye_integrand(top) / top**3 - 3 * area / top**4)
    return slope * np.array([[-top / x[0], 1 / x[0]]])


def power_spectrum(x):
    return np.abs(fft.rfft(x * np.hamming(x.size), 16)) ** 2


def power_spectrum_truth(x):
    dft = np.exp(-2j * np.pi * np.outer(np.arange(9), np.arange(x.size)) / 16) * np.hamming(x.size)
    return 2 * (np.conj(dft @ x)[:, None] * dft).real


def rotated_vector(x):
    return Rotation.from_rotvec(np.array(x[:3])).apply(np.array(x[3:]))


def rotated_vector_formula(x):
    angle = np.sqrt(x[:3] @ x[:3])
    axis, v = x[:3] / angle, x[3:]
    return (
        v * np.cos(angle)
        + np.cross(axis, v) * np.sin(angle)
        + axis * (axis @ v) * (1 - np.cos(angle))
    )


ANGLES = np.linspace(0.1, 1.2, 7)


def airy_pattern(x):
    u = 2 * np.pi * x[0] / x[1] * np.sin(ANGLES)
    return (2 * special.j1(u) / u) ** 2


def airy_pattern_truth(x):
    u = 2 * np.pi * x[0] / x[1] * np.sin(ANGLES)
    return np.outer(-8 * special.j1(u) * special.jv(2, u) / u, [1 / x[0], -1 / x[1]])


# SMOOTH: awkward scales and sharp features

WAVELENGTHS = np.linspace(656.24, 656.32, 9)


def narrow_line(x):
    return special.voigt_profile(WAVELENGTHS - x[0], x[1], x[2])


def narrow_line_truth(x):
    centre, sigma, gamma = x
    width = sigma * math.sqrt(2)
    z = (WAVELENGTHS - centre + 1j * gamma) / width
    w = special.wofz(z)
    dw = 2j / math.sqrt(math.pi) - 2 * z * w
    columns = np.column_stack([-dw / width, -(dw * z + w) / sigma, 1j * dw / width])
    return columns.real / (width * math.sqrt(math.pi))


def beta_near_one(x):
    return stats.beta.logpdf(x[0], x[1], x[2])


def beta_near_one_truth(x):
    p, a, b = x
    both = special.digamma(a + b)
    return np.array(
        [
            [
                (a - 1) / p - (b - 1) / (1 - p),
                math.log(p) - special.digamma(a) + both,
                math.log1p(-p) - special.digamma(b) + both,
            ]
        ]
    )


OMEGAS = 1e7 * np.array([0.998, 0.9995, 1.0002, 1.0006, 1.003])


def tuned_circuit(x):
    r, inductance, c = x
    return np.abs(signal.freqs([r * c, 0], [inductance * c, r * c, 1], OMEGAS)[1])


def tuned_circuit_formula(x):
    return x[0] / np.sqrt(x[0] ** 2 + (OMEGAS * x[1] - 1 / (OMEGAS * x[2])) ** 2)


VOLTS = np.array([0.45, 0.6, 0.75, 0.9])


def diode_current(x):
    leak, r, vt = x
    return vt / r * special.lambertw(leak * r / vt * np.exp((VOLTS + leak * r) / vt)).real - leak


def diode_current_truth(x):
    # Implicit function: vt log(1 + i / leak) + i r = volts.
    leak, r, vt = x
    i = diode_current(x)
    partials = np.column_stack([-vt * i / (leak * (leak + i)), i, np.log1p(i / leak)])
    return -partials / (vt / (leak + i) + r)[:, None]


def comet_anomaly(x):
    return optimize.brentq(lambda u: u - x[1] * math.sin(u) - x[0], -1, 4, xtol=1e-15, rtol=1e-15)


def comet_anomaly_truth(x):
    u = comet_anomaly(x)
    return np.array([[1.0, math.sin(u)]]) / (1 - x[1] * math.cos(u))


def argon_energy(x):
    # SI units: metres in, joules out.
    s = (3.4e-10 / pdist(x.reshape(4, 3))) ** 6
    return 4 * 1.65e-21 * np.sum(s**2 - s)


def argon_energy_formula(x):
    atoms = x.reshape(4, 3) / 3.4e-10
    i, j = np.triu_indices(4, 1)
    square = np.sum((atoms[i] - atoms[j]) ** 2, axis=1)
    return 4 * 1.65e-21 * np.sum(square**-6 - square**-3)


SMOOTH = {
    "gamma_likelihood": (gamma_likelihood, np.array([2.4, 1.3]), gamma_likelihood_truth),
    "call_prices": (call_prices, np.array([102.0, 0.24, 0.03, 0.75]), call_prices_truth),
    "channel_occupancy": (
        channel_occupancy,
        np.array([1.2, 0.4, 2.1, 0.7]),
        channel_occupancy_truth,
    ),
    "chain_frequencies": (
        chain_frequencies,
        np.array([1.0, 2.5, 1.7, 3.1, 0.8, 2.2]),
        chain_frequencies_truth,
    ),
    "oscillator_variance": (
        oscillator_variance,
        np.array([4.0, 0.3, 0.8]),
        complex_step(oscillator_variance_formula),
    ),
    "process_evidence": (
        process_evidence,
        np.array([1.1, 0.9, 0.15]),
        complex_step(process_evidence_formula),
    ),
    "filter_step": (
        filter_step,
        np.array([0.2, 0.1, -1.4, 0.7]),
        complex_step(filter_step_formula),
    ),
    "moving_nodes": (
        moving_nodes,
        np.array([0.0, 0.9, 2.1, 3.0, 1.0, 2.2, 0.7, 1.6]),
        complex_step(moving_nodes_formula),
    ),
    "debye_heat": (debye_heat, np.array([77.0, 343.0]), debye_heat_truth),
    "power_spectrum": (power_spectrum, np.sin(1.3 * np.arange(10)) + 0.2, power_spectrum_truth),
    "rotated_vector": (
        rotated_vector,
        np.array([0.4, -0.9, 0.6, 1.0, 2.0, -0.5]),
        complex_step(rotated_vector_formula),
    ),
    "airy_pattern": (airy_pattern, np.array([0.9, 0.633]), airy_pattern_truth),
    "narrow_line": (narrow_line, np.array([656.283, 0.011, 0.004]), narrow_line_truth),
    "beta_near_one": (beta_near_one, np.array([0.99996, 850.0, 1.7]), beta_near_one_truth),
    "tuned_circuit": (
        tuned_circuit,
        np.array([1.0, 1e-4, 1e-10]),
        complex_step(tuned_circuit_formula),
    ),
    "diode_current": (diode_current, np.array([2e-13, 15.0, 0.0285]), diode_current_truth),
    "comet_anomaly": (comet_anomaly, np.array([2e-4, 0.9992]), comet_anomaly_truth),
    "argon_energy": (
        argon_energy,
        1e-10 * np.array([0.0, 0.0, 0.0, 3.9, 0.2, -0.1, 1.8, 3.3, 0.3, 2.0, 1.0, 3.0]),
        complex_step(argon_energy_formula),
    ),
}


# LOOSE: solvers at their default tolerances


def sensitivities(rhs, start, times):
    """Return the Jacobian function of y(times), from the forward sensitivity equations."""

    def truth(x):
        n = len(start)

        def augmented(t, z):
            y, s = z[:n], z[n:].reshape(x.size, n)
            ds = [
                np.imag(rhs(t, y + 1e-40j * row, x + 1e-40j * e)) * 1e40
                for row, e in zip(s, np.eye(x.size), strict=False)
            ]
            return np.concatenate([rhs(t, y, x), *ds])

        scale = np.r_[np.ones(n), np.repeat(1 / np.abs(x), n)]
        z = integrate.solve_ivp(
            augmented,
            (0, times[-1]),
            np.r_[start, np.zeros(n * x.size)],
            method="LSODA",
            t_eval=times,
            rtol=1e-12,
            atol=1e-15 * scale,
        ).y
        return z[n:].reshape(x.size, -1).T

    return truth


def predation(t, y, p):
    return [p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]]


def predators_rk45(x):
    return integrate.solve_ivp(
        predation, (0, 10), [10.0, 5.0], t_eval=[2.5, 5, 7.5, 10], args=(x,)
    ).y


def robertson(t, y, k):
    a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return [c - a, a - b - c, b]


def robertson_bdf(x):
    return integrate.solve_ivp(robertson, (0, 40), [1.0, 0.0, 0.0], method="BDF", args=(x,)).y[
        :, -1
    ]


def seir(t, y, p):
    new = p[0] * y[0] * y[2]
    return [-new, new - p[1] * y[1], p[1] * y[1] - p[2] * y[2]]


def epidemic_lsoda(x):
    return integrate.solve_ivp(
        seir, (0, 90), [0.99, 0.0, 0.01], method="LSODA", t_eval=[20, 45, 90], args=(x,)
    ).y


FEATURES = np.cos(np.outer(np.arange(1, 21), [0.7, 1.9, 3.1]))
LABELS = np.sign(FEATURES @ [1.0, -0.6, 0.3] + 0.6 * np.sin(5.0 * np.arange(20)))
SIGNED = LABELS[:, None] * FEATURES


def ridge_logistic_lbfgsb(x):
    def loss(w):
        return np.logaddexp(0, -SIGNED @ w).sum() + 0.5 * x @ w**2

    return optimize.minimize(loss, np.zeros(3), method="L-BFGS-B").x


def ridge_logistic_truth(x):
    w = np.zeros(3)
    for _ in range(30):
        p = special.expit(-SIGNED @ w)
        hessian = (SIGNED.T * (p * (1 - p))) @ SIGNED + np.diag(x)
        w = w - np.linalg.solve(hessian, x * w - SIGNED.T @ p)
    return -np.linalg.solve(hessian, np.diag(w))


SUBSTRATE = np.array([0.2, 0.5, 1.0, 2.0, 4.0, 8.0])


def enzyme_least_squares(x):
    return optimize.least_squares(lambda p: p[0] * SUBSTRATE / (p[1] + SUBSTRATE) - x, [1, 1]).x


def enzyme_truth(x):
    # Newton's method with the full Hessian, then the implicit function theorem.
    p = enzyme_least_squares(x)
    for _ in range(8):
        d = p[1] + SUBSTRATE
        g = SUBSTRATE / d
        r = p[0] * g - x
        jac = np.column_stack([g, -p[0] * g / d])
        mixed = -r @ (g / d)
        hessian = jac.T @ jac + [[0, mixed], [mixed, 2 * p[0] * r @ (g / d**2)]]
        p = p - np.linalg.solve(hessian, jac.T @ r)
    return np.linalg.solve(hessian, jac.T)


STATIONS = np.array([0.15, 0.4, 0.7, 1.0])


def cooling_fin_bvp(x):
    m, biot, base = x
    solution = integrate.solve_bvp(
        lambda s, y: np.vstack([y[1], m**2 * y[0]]),
        lambda a, b: np.array([a[0] - base, b[1] + biot * b[0]]),
        np.linspace(0, 1, 5),
        np.ones((2, 5)),
    )
    return solution.sol(STATIONS)[0]


def cooling_fin_formula(x):
    m, biot, base = x
    u = m * (1 - STATIONS)
    return base * (m * np.cosh(u) + biot * np.sinh(u)) / (m * np.cosh(m) + biot * np.sinh(m))


SECOND = sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(14, 14)) * 15**2
ACROSS = sparse.kron(SECOND, sparse.identity(14), format="csr")
ALONG = sparse.kron(sparse.identity(14), SECOND, format="csr")
SOURCE = np.outer(np.linspace(0.2, 1, 14) ** 2, np.exp(-(np.linspace(-1, 2, 14) ** 2))).ravel()
WELLS = [31, 77, 104, 160]


def aquifer_cg(x):
    return cg(x[0] * ACROSS + x[1] * ALONG + x[2] * sparse.identity(196), SOURCE)[0][WELLS]


def aquifer_formula(x):
    matrix = x[0] * ACROSS.toarray() + x[1] * ALONG.toarray() + x[2] * np.eye(196)
    return np.linalg.solve(matrix, SOURCE)[WELLS]


LOOSE = {
    "predators_rk45": (
        predators_rk45,
        np.array([1.1, 0.4, 0.4, 0.1]),
        sensitivities(predation, [10.0, 5.0], [2.5, 5, 7.5, 10]),
    ),
    "robertson_bdf": (
        robertson_bdf,
        np.array([0.04, 3e7, 1e4]),
        sensitivities(robertson, [1.0, 0.0, 0.0], [40]),
    ),
    "epidemic_lsoda": (
        epidemic_lsoda,
        np.array([0.45, 0.2, 0.12]),
        sensitivities(seir, [0.99, 0.0, 0.01], [20, 45, 90]),
    ),
    "ridge_logistic_lbfgsb": (
        ridge_logistic_lbfgsb,
        np.array([0.5, 1.2, 0.8]),
        ridge_logistic_truth,
    ),
    "enzyme_least_squares": (
        enzyme_least_squares,
        np.array([0.47, 0.83, 1.45, 1.82, 2.41, 2.55]),
        enzyme_truth,
    ),
    "cooling_fin_bvp": (
        cooling_fin_bvp,
        np.array([3.2, 0.6, 80.0]),
        complex_step(cooling_fin_formula),
    ),
    "aquifer_cg": (aquifer_cg, np.array([1.0, 0.35, 4.0]), complex_step(aquifer_formula)),
}
