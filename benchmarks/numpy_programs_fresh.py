"""NumPy and SciPy programs that were written without sight of `autodiff`."""

import math

import numpy as np
from scipy import fft, linalg, ndimage, optimize, signal, sparse, special, stats
from scipy.integrate import odeint, quad, simpson, solve_ivp
from scipy.interpolate import CubicSpline, RegularGridInterpolator
from scipy.sparse.linalg import spsolve
from scipy.spatial.distance import pdist, squareform


def sample(seed, *shape):
    return np.random.RandomState(seed).uniform(0.2, 1.2, shape)


def burgers_upwind(u0, viscosity):
    u = np.empty(len(u0) + 2)
    inner = u[1:-1]
    inner[:] = u0
    dx = 1.0 / len(u0)
    for _ in range(12):
        u[0], u[-1] = u[-2], u[1]
        dt = min(0.4 * dx / np.abs(u).max(), 0.2 * dx**2 / float(viscosity))
        slope = np.where(inner > 0, inner - u[:-2], u[2:] - inner) / dx
        inner += dt * (viscosity * np.diff(u, 2) / dx**2 - inner * slope)
    return inner


def plate_relaxation(source, edge):
    temp = np.zeros((6, 6))
    temp[0] = edge
    for _ in range(8):
        for i, j in np.ndindex(4, 4):
            around = temp[i, j + 1] + temp[i + 2, j + 1] + temp[i + 1, j] + temp[i + 1, j + 2]
            temp[i + 1, j + 1] += 1.3 * ((around + source[i, j] ** 2) / 4 - temp[i + 1, j + 1])
        temp[:, -1] = temp[:, -2]
    return np.hypot(*np.gradient(temp, 0.2))[1:-1, 1:-1]


def coating_reflectance(index, thickness):
    spectrum = []
    for wavelength in (450.0, 550.0, 650.0):
        total = np.eye(2, dtype=complex)
        for n, d in zip(index, thickness):
            phase = 2 * math.pi * n * d / wavelength
            c, s = math.cos(phase), math.sin(phase)
            total = total @ np.array([[c, 1j * s / n], [1j * n * s, c]])
        b, c = total.dot([1, complex(1.52, -0.01)])
        spectrum.append(abs((b - c) / (b + c)) ** 2)
    return np.array(spectrum)


def point_spread(aberrations):
    y, x = np.mgrid[-1:1:16j, -1:1:16j]
    r2 = x**2 + y**2
    inside = r2 < 0.8
    phase = np.tensordot(aberrations, np.stack([x, 2 * r2 - 1, x * y, (3 * r2 - 2) * y]), 1)
    pupil = np.zeros((16, 16), complex)
    pupil[inside] = np.exp(1j * phase[inside])
    image = np.abs(fft.fftshift(fft.fft2(pupil, s=(32, 32)))) ** 2
    image /= image.sum()
    return image[14:19, 14:19]


def fibre_soliton(envelope, fibre):
    dispersion, kerr = fibre
    omega = 2 * np.pi * np.fft.fftfreq(envelope.size, d=0.5)
    field = envelope.astype(np.complex128)
    for _ in range(10):
        field *= np.exp(0.05j * kerr * (field * field.conj()).real)
        field = np.fft.ifft(np.fft.fft(field) * np.exp(0.025j * dispersion * omega**2))
    return np.concatenate([np.abs(field), np.unwrap(np.angle(field))])


def american_put(market):
    spot, strike, rate, vol = map(float, market)
    steps = 15
    up = math.exp(vol * math.sqrt(1 / steps))
    p = (math.exp(rate / steps) - 1 / up) / (up - 1 / up)
    values = [max(strike - spot * up ** (2 * j - steps), 0.0) for j in range(steps + 1)]
    for n in reversed(range(steps)):
        for j in range(n + 1):
            hold = math.exp(-rate / steps) * (p * values[j + 1] + (1 - p) * values[j])
            values[j] = max(hold, strike - spot * up ** (2 * j - n))
    return values[0]


def implied_volatility(prices, spot):
    def mispricing(vol, strike, price):
        d = (math.log(spot / strike) + 0.02 + vol**2 / 2) / vol
        bond = strike * math.exp(-0.02)
        return spot * stats.norm.cdf(d) - bond * stats.norm.cdf(d - vol) - price

    return np.array(
        [
            optimize.brentq(mispricing, 0.01, 2.0, args=quote, xtol=1e-14)
            for quote in zip([90, 100, 110], prices)
        ]
    )


def garch_likelihood(params, returns):
    omega, alpha, beta, dof = params
    variance = np.full_like(returns, returns.var(ddof=1))
    for t in range(1, len(returns)):
        shock = alpha * returns[t - 1] ** 2
        if returns[t - 1] < 0:
            shock *= 1.5
        variance[t] = omega + shock + beta * variance[t - 1]
    return -stats.t.logpdf(returns, df=dof, scale=np.sqrt(variance)).sum()


class YieldCurve:
    def __init__(self, tenors, rates):
        self.spline = CubicSpline(tenors, rates, bc_type="natural")

    def discount(self, t):
        return np.exp(-self.spline(t) * t)


def swap_rate(tenors, rates):
    curve = YieldCurve(tenors, rates)
    factors = curve.discount(np.arange(0.75, 8, 0.5))
    par = (factors[0] - factors[-1]) / (0.5 * factors[1:].sum())
    forward = curve.spline(3.3) + 3.3 * curve.spline(3.3, 1)
    return np.r_[par, forward]


def buffer_speciation(pka, totals):
    k1, k2 = 10.0**-pka

    def balance(logs):
        h, acid, anion, base = np.exp(logs)
        return [
            np.log(h * anion / (k1 * acid)),
            np.log(h * base / (k2 * anion)),
            (acid + anion + base) / totals[0] - 1,
            (anion + 2 * base + 1e-14 / h - h) / totals[1] - 1,
        ]

    solution = optimize.root(balance, np.log([1e-4, 0.01, 0.05, 0.02]), tol=1e-13)
    return -solution.x / math.log(10)


class Reactor:
    def __init__(self, energies, temperature):
        self.k = 50 * np.exp(-energies / (8.314e-3 * temperature))

    def __call__(self, t, c):
        dc = np.zeros(3)
        dc[0] = -self.k[0] * c[0] ** 2
        dc[2] = self.k[1] * c[1]
        dc[1] = -dc[0] - dc[2]
        return dc


def batch_yield(energies, temperature, feed):
    run = solve_ivp(
        Reactor(energies, temperature),
        (0, 4),
        feed,
        method="DOP853",
        t_eval=[1, 2, 4],
        rtol=1e-11,
        atol=1e-13,
    )
    return run.y[1] / run.y.sum(axis=0)


def oral_dose(params, dose):
    def model(y, t, ka, vmax, km, volume):
        gut, plasma = y
        return [-ka * gut, ka * gut / volume - vmax * plasma / (km + plasma)]

    times = np.linspace(0, 12, 13)
    plasma = odeint(model, [float(dose), 0], times, args=tuple(params), rtol=1e-12, atol=1e-12)
    return np.array([simpson(plasma[:, 1], x=times), plasma[:, 1].max()])


def projectile_range(launch, drag):
    def motion(t, s):
        speed = math.hypot(s[2], s[3])
        return s[2], s[3], -drag * speed * s[2], -9.81 - drag * speed * s[3]

    def ground(t, s):
        return s[1]

    ground.terminal = True
    speed, angle = launch[0], np.deg2rad(launch[1])
    start = [0, 1.8, speed * np.cos(angle), speed * np.sin(angle)]
    flight = solve_ivp(motion, (0, 20), start, events=ground, rtol=1e-11, atol=1e-11)
    return flight.y_events[0][0, 0]


def huckel_bond_orders(onsite, hopping):
    n = len(onsite)
    hamiltonian = np.diag(onsite)
    for i, t in enumerate(hopping):
        hamiltonian[i, (i + 1) % n] = hamiltonian[(i + 1) % n, i] = -t
    energies, orbitals = linalg.eigh(hamiltonian)
    occupation = 2 * special.expit((np.median(energies) - energies) / 0.2)
    density = np.einsum("ik,k,jk->ij", orbitals, occupation, orbitals)
    return density[np.triu_indices(n, 1)]


def morse_cluster(positions):
    distance = squareform(pdist(positions))
    np.fill_diagonal(distance, 10.0)
    near = distance < 3.0
    energy = np.zeros_like(distance)
    energy[near] = np.expm1(-1.5 * (distance[near] - 0.7)) ** 2 - 1
    return 0.5 * energy.sum() - np.sqrt(np.exp(-2 * distance).sum(axis=1)).sum()


def truss_displacement(nodes, areas):
    stiffness = np.zeros((8, 8))
    for (a, b), area in zip([(0, 2), (1, 2), (1, 3), (2, 3), (0, 3)], areas):
        bar = nodes[b] - nodes[a]
        length = np.linalg.norm(bar)
        block = 200 * area * np.outer(bar, bar) / length**3
        dofs = [2 * a, 2 * a + 1, 2 * b, 2 * b + 1]
        stiffness[np.ix_(dofs, dofs)] += np.block([[block, -block], [-block, block]])
    return linalg.solve(stiffness[4:, 4:], [0, -1, 0.3, -2], assume_a="pos")


def darcy_pressure(log_permeability, inflow):
    k = np.exp(log_permeability)
    face = 2 / (1 / k[1:] + 1 / k[:-1])
    main = np.pad(face, (0, 1)) + np.pad(face, (1, 0))
    main[-1] += 2 * k[-1]
    matrix = sparse.diags([-face, main, -face], [-1, 0, 1], format="csc")
    rhs = np.full(k.size, 0.05)
    rhs[0] += inflow
    return spsolve(matrix, rhs)


def network_currents(resistance):
    tail, head = np.array([[0, 0, 1, 1, 2, 2, 3], [1, 2, 2, 3, 3, 4, 4]])
    weights = sparse.coo_matrix((1 / resistance, (tail, head)), shape=(5, 5)).tocsr()
    weights = weights + weights.T
    laplacian = sparse.diags(np.asarray(weights.sum(axis=1)).ravel()) - weights
    volts = np.append(spsolve(laplacian.tocsr()[:-1, :-1], np.eye(4)[0]), 0.0)
    return (volts[tail] - volts[head]) / resistance


def hanging_chain(masses, stiffness):
    def energy(q):
        points = np.vstack([[0, 0], q.reshape(-1, 2), [3, 0]])
        links = np.diff(points, axis=0)
        length = np.sqrt((links**2).sum(axis=1))
        pull = stiffness * links * (1 - 0.6 / length)[:, None]
        force = pull[:-1] - pull[1:]
        force[:, 1] += masses
        return 0.5 * stiffness * np.sum((length - 0.6) ** 2) + masses @ q[1::2], force.ravel()

    guess = np.array([0.7, -0.4, 1.5, -0.6, 2.3, -0.4])
    return optimize.minimize(energy, guess, jac=True, method="BFGS", options={"gtol": 1e-11}).x


def locate_beacon(ranges, anchors):
    def residual(p):
        return np.linalg.norm(anchors - p, axis=1) - ranges

    def jacobian(p):
        return (p - anchors) / np.linalg.norm(anchors - p, axis=1, keepdims=True)

    fit = optimize.least_squares(
        residual, anchors.mean(axis=0), jacobian, xtol=1e-15, ftol=1e-15, gtol=1e-15
    )
    return np.append(fit.x, fit.cost)


def distance_modulus(cosmology, redshifts):
    hubble, matter, w = cosmology

    def inverse_rate(z):
        return 1 / math.sqrt(matter * (1 + z) ** 3 + (1 - matter) * (1 + z) ** (3 + 3 * w))

    comoving = np.array(
        [quad(inverse_rate, 0, z, epsabs=1e-12, epsrel=1e-12)[0] for z in redshifts]
    )
    return 5 * np.log10((1 + redshifts) * comoving * 299792.458 / hubble) + 25


def kalman_likelihood(noise, observations):
    move = np.array([[1, 0.5], [0, 1]])
    state, cov, total = np.zeros(2), np.eye(2), 0.0
    for z in observations:
        state = move @ state
        cov = move @ cov @ move.T + np.diag(noise[:2] ** 2)
        s = cov[0, 0] + noise[2] ** 2
        gain, miss = cov[:, 0] / s, z - state[0]
        state += gain * miss
        cov -= np.outer(gain, cov[0])
        total -= 0.5 * (math.log(2 * math.pi * s) + miss**2 / s)
    return float(total)


def mixture_likelihood(data, means, factors):
    columns = []
    for mean, entries in zip(means, factors):
        lower = np.zeros((2, 2))
        lower[np.tril_indices(2)] = entries
        columns.append(stats.multivariate_normal(mean, lower @ lower.T).logpdf(data))
    return special.logsumexp(np.column_stack(columns), b=[0.3, 0.7], axis=1).mean()


def canonical_correlations(table):
    scores = stats.zscore(table, axis=0)
    left, right = np.hsplit(scores, 2)
    q_left = linalg.qr(left, mode="economic")[0]
    q_right = linalg.qr(right, mode="economic")[0]
    return np.arctanh(linalg.svdvals(q_left.T @ q_right))


def corner_response(image):
    smooth = ndimage.gaussian_filter(image, 0.8, mode="nearest")
    gx, gy = (ndimage.sobel(smooth, axis=axis) for axis in (1, 0))
    xx, yy, xy = [ndimage.uniform_filter(p, 3) for p in (gx * gx, gy * gy, gx * gy)]
    response = xx * yy - xy**2 - 0.05 * (xx + yy) ** 2
    return np.sort(response, axis=None)[-5:]


def registration_error(image, pose):
    angle, dx, dy = pose.tolist()
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    grid = np.indices((4, 4)).reshape(2, -1).T - 1.5
    lookup = RegularGridInterpolator((np.arange(6), np.arange(6)), image)
    warped = lookup(grid @ turn.T + [2.5 + dx, 2.5 + dy]).reshape(4, 4)
    return 1 - np.corrcoef(warped.flatten(), image[1:5, 1:5].flatten())[0, 1]


def vibration_envelope(trace, cutoff):
    b, a = signal.butter(2, float(cutoff))
    clean = signal.filtfilt(b, a, signal.detrend(trace))
    envelope = np.abs(signal.hilbert(clean))
    return 20 * np.log10(np.convolve(envelope, np.ones(4) / 4, mode="valid"))


def regulator_response(plant, weights):
    a = np.array([[0, 1], [-plant[0], -plant[1]]])
    b = np.array([[0], [1 / plant[2]]])
    riccati = linalg.solve_continuous_are(a, b, np.diag(weights), np.eye(1))
    closed = a - b @ b.T @ riccati
    return np.array([linalg.expm(closed * t)[0, 0] for t in (0.5, 1.0, 2.0)])


def bucket_runoff(rain, params):
    soil = {"store": 0.4 * params[0], "flow": []}
    for today in rain:
        soil["store"] += today
        spill = max(0, soil["store"] - params[0])
        drain = params[1] * math.pow(min(soil["store"] / params[0], 1), params[2])
        soil["store"] -= spill + drain
        soil["flow"].append(spill + drain)
    return np.interp([2.5, 5.25, 8.75, 10.5], np.arange(len(rain)), np.cumsum(soil["flow"]))


PROGRAMS = {
    "burgers_upwind": (burgers_upwind, sample(1, 14) - 0.55, np.array(0.01)),
    "plate_relaxation": (plate_relaxation, sample(2, 4, 4), sample(3, 6)),
    "coating_reflectance": (
        coating_reflectance,
        np.array([1.38, 2.1, 1.63]),
        np.array([95.0, 120.0, 78.0]),
    ),
    "point_spread": (point_spread, np.array([0.3, 0.7, -0.4, 0.5])),
    "fibre_soliton": (fibre_soliton, 1 / np.cosh(np.linspace(-3, 3.3, 16)), np.array([-1.0, 1.2])),
    "american_put": (american_put, np.array([100.0, 104.0, 0.05, 0.27])),
    "implied_volatility": (implied_volatility, np.array([17.1, 10.4, 6.0]), np.array(101.0)),
    "garch_likelihood": (garch_likelihood, np.array([0.02, 0.1, 0.75, 6.0]), sample(4, 24) - 0.7),
    "swap_rate": (
        swap_rate,
        np.array([0.5, 1.1, 2.0, 5.0, 10.0]),
        np.array([0.021, 0.024, 0.029, 0.033, 0.036]),
    ),
    "buffer_speciation": (buffer_speciation, np.array([3.0, 4.4]), np.array([0.08, 0.09])),
    "batch_yield": (
        batch_yield,
        np.array([11.0, 14.0]),
        np.array(340.0),
        np.array([1.0, 0.1, 0.05]),
    ),
    "oral_dose": (oral_dose, np.array([0.9, 1.4, 3.0, 30.0]), np.array(250.0)),
    "projectile_range": (projectile_range, np.array([28.0, 41.0]), np.array(0.02)),
    "huckel_bond_orders": (huckel_bond_orders, sample(5, 6), sample(6, 6) + 0.5),
    "morse_cluster": (morse_cluster, 1.5 * sample(7, 6, 3)),
    "truss_displacement": (
        truss_displacement,
        np.array([[0.1, 0.1], [0.2, 1.1], [1.3, 0.2], [1.1, 1.2]]),
        sample(8, 5),
    ),
    "darcy_pressure": (darcy_pressure, sample(9, 12), np.array(0.7)),
    "network_currents": (network_currents, 100 * sample(10, 7)),
    "hanging_chain": (hanging_chain, np.array([1.0, 1.6, 0.7]), np.array(12.0)),
    "locate_beacon": (
        locate_beacon,
        np.array([4.25, 5.37, 6.41, 5.0]),
        np.array([[1.0, 1.0], [9.0, 2.0], [8.0, 9.0], [1.0, 8.0]]),
    ),
    "distance_modulus": (distance_modulus, np.array([70.0, 0.3, -0.95]), np.array([0.1, 0.5, 1.4])),
    "kalman_likelihood": (kalman_likelihood, np.array([0.2, 0.1, 0.4]), sample(11, 12).cumsum()),
    "mixture_likelihood": (
        mixture_likelihood,
        2 * sample(12, 10, 2),
        2 * sample(13, 2, 2),
        sample(14, 2, 3),
    ),
    "canonical_correlations": (canonical_correlations, sample(15, 10, 4)),
    "corner_response": (corner_response, sample(16, 7, 7)),
    "registration_error": (registration_error, sample(17, 6, 6), np.array([0.13, 0.31, -0.27])),
    "vibration_envelope": (vibration_envelope, sample(18, 32), np.array(0.35)),
    "regulator_response": (regulator_response, np.array([2.0, 0.3, 1.5]), np.array([5.0, 0.8])),
    "bucket_runoff": (bucket_runoff, 10 * sample(19, 12), np.array([25.0, 5.0, 1.8])),
    "log_softmax": (special.log_softmax, 3 * sample(20, 3, 4)),
}
