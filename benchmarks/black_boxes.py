"""The estimators: regret and speed beside PyEPO, tesseract-torch and bare loops."""

import itertools
import multiprocessing
import statistics
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from timing import optional, race, race_functions, ratio, stepper, table

from gradswap import estimators, grad_from


def grid_paths():
    """The 70 monotone paths across a 5 x 5 grid, as indicators of its 40 edges in PyEPO's order."""
    edges = []
    for row in range(5):
        edges += [(5 * row + column, 5 * row + column + 1) for column in range(4)]
        edges += [(5 * row + column, 5 * row + column + 5) for column in range(5) if row < 4]
    paths = np.zeros((70, 40), np.float32)
    for path, downs in zip(paths, itertools.combinations(range(8), 4), strict=True):
        nodes = np.cumsum([0] + [5 if move in downs else 1 for move in range(8)]).tolist()
        path[[edges.index(edge) for edge in itertools.pairwise(nodes)]] = 1
    return paths


PATHS = grid_paths()


def shortest(costs):
    return PATHS[(costs @ PATHS.T).argmin(-1)]


def shortest_path():
    """PyEPO's training tutorial."""
    if not (pyepo := optional("pyepo")):
        return
    from sklearn.model_selection import train_test_split

    class Grid(pyepo.model.opt.optModel):
        def _getModel(self):
            return None, list(range(40))

        def setObj(self, costs):
            self.costs = np.asarray(costs)

        def solve(self):
            path = shortest(self.costs)
            return path, float(path @ self.costs)

    data = pyepo.data.shortestpath.genData(2000, 5, (5, 5), 4, 0.5, seed=42)
    x, x_test, c, c_test = (
        torch.tensor(each).float()
        for each in train_test_split(*data, test_size=1000, random_state=42)
    )
    best = torch.from_numpy(shortest(c.numpy()))

    def train(make_solver, loss, seed, scale):
        torch.manual_seed(seed)
        model, solve = torch.nn.Linear(5, 40), make_solver()
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        start = time.perf_counter()
        for _ in range(20):
            for batch in torch.randperm(len(x)).split(32):
                optimizer.zero_grad()
                loss(solve(model(x[batch]) * scale), batch).backward()
                optimizer.step()
        seconds = time.perf_counter() - start
        taken, optimal = (
            (shortest(each.numpy()) * c_test.numpy()).sum()
            for each in (model(x_test).detach(), c_test)
        )
        return 100 * float(taken / optimal - 1), seconds

    def ours(**options):
        return lambda: grad_from(estimators.combinatorial(**options), numpy=True, batching="rows")(
            shortest
        )

    def on_solution(paths, batch):
        return F.l1_loss(paths, best[batch])

    def on_objective(paths, batch):
        return F.l1_loss((paths * c[batch]).sum(1), (best[batch] * c[batch]).sum(1))

    methods = {
        "Two-stage": (
            lambda: lambda costs: costs,
            lambda costs, batch: F.mse_loss(costs, c[batch]),
            1,
        ),
        "`combinatorial()`": (ours(), on_solution, 1),
        "`combinatorial()`, costs times 1e-3": (ours(), on_solution, 1e-3),
        "PyEPO, adaptive I-MLE": (
            lambda: pyepo.func.AIMLE(Grid(), n_samples=3, sigma=1.0),
            on_solution,
            1,
        ),
        "`combinatorial(lam=20, sigma=0)`": (ours(lam=20, sigma=0), on_objective, 1),
        "PyEPO, black box": (lambda: pyepo.func.DBB(Grid(), lambd=20), on_objective, 1),
    }
    runs = [
        {name: train(solver, loss, seed, scale) for name, (solver, loss, scale) in methods.items()}
        for seed in range(3)
    ]
    rows = []
    for name in methods:
        regrets, seconds = zip(*[run[name] for run in runs], strict=True)
        rows.append(
            [
                name,
                ", ".join(f"{each:.2f}" for each in regrets),
                f"{statistics.mean(regrets):.2f}",
                f"{statistics.median(seconds):.2f}",
            ]
        )
    table("Shortest path", ["Method", "Test regret %, seeds 0 to 2", "Mean", "Seconds"], rows)


TESSERACT = """
import sys
import numpy as np
from pydantic import BaseModel
from tesseract_core.runtime import Array, Differentiable, Float64
from tesseract_core.runtime.experimental import finite_difference_vjp

class InputSchema(BaseModel):
    x: Differentiable[Array[(None,), Float64]]

class OutputSchema(BaseModel):
    y: Differentiable[Array[(None,), Float64]]

def apply(inputs):
    return OutputSchema(y=sys.modules["black_boxes"].SERVED[-1](np.array(inputs.x)))

def vector_jacobian_product(inputs, vjp_inputs, vjp_outputs, cotangent_vector):
    return finite_difference_vjp(apply, inputs, vjp_inputs, vjp_outputs, cotangent_vector)
"""


SERVED = []  # the function that the text above calls


@contextmanager
def served_by_tesseract(function):
    import tesseract_torch
    from tesseract_core import Tesseract

    SERVED.append(function)
    with tempfile.TemporaryDirectory() as folder:
        (api := Path(folder, "tesseract_api.py")).write_text(TESSERACT)
        served = Tesseract.from_tesseract_api(api, output_path=Path(folder))
        yield lambda x: tesseract_torch.apply_tesseract(served, {"x": x})["y"]


def sine(x):
    return np.sin(x)


def busy(x, seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return np.sin(x)


def differences(function, **options):
    return grad_from(estimators.finite_difference(), numpy=True, **options)(function)


def finite_differences():
    x = torch.randn(256, dtype=torch.float64, requires_grad=True)
    upstream, rows = torch.randn_like(x), []
    if optional("tesseract_torch"):
        with served_by_tesseract(sine) as served:
            ways = {
                "nothing declared": differences(sine),
                "elementwise": differences(sine, batching="elementwise"),
                "theirs": served,
            }
            times = race_functions(ways, [x], rounds=9)
        rows += [
            [
                f"256 elements, {name}",
                "tesseract-torch",
                times[name],
                times["theirs"],
                ratio(times["theirs"], times[name]),
            ]
            for name in list(ways)[:2]
        ]

    def bare_loop():
        point, weights, gradient = x.detach().numpy(), upstream.numpy(), np.empty(256)
        for _ in range(1 + 5):  # the value, and as many calls as calibration makes here
            busy(point, 1e-4)
        for index in range(256):
            up, down = point.copy(), point.copy()
            up[index] += 1e-6
            down[index] -= 1e-6
            gradient[index] = weights @ (busy(up, 1e-4) - busy(down, 1e-4)) / 2e-6
        return gradient

    ours = stepper(differences(busy), [x, 1e-4], upstream)
    np.testing.assert_allclose(ours()[1][0], bare_loop(), atol=1e-6)
    times = race({"ours": ours, "bare": bare_loop})
    rows.append(
        [
            "A 100 µs function",
            "a bare NumPy loop",
            times["ours"],
            times["bare"],
            ratio(times["bare"], times["ours"]),
        ]
    )

    small = x.detach()[:32].requires_grad_()
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        steps = {
            each: stepper(differences(busy, executor=each), [small, 0.02], upstream[:32])
            for each in (pool, None)
        }
        times = race(steps, rounds=3, warm=0)
    rows.append(
        [
            "A 20 ms function on two processes",
            "no executor",
            times[pool],
            times[None],
            ratio(times[None], times[pool]),
        ]
    )
    table("Finite differences (µs)", ["Case", "Against", "gradswap", "Other", "Gain"], rows)

    rows = []
    for samples in (2_000, 20_000):
        step = stepper(
            grad_from(estimators.smoothed(0.1, samples), numpy=True)(sine), [x], upstream
        )
        microseconds = race({"": step}, rounds=3, warm=0)[""]
        tracemalloc.start()
        step()
        rows.append([2 * samples, microseconds / 1e3, tracemalloc.get_traced_memory()[1] / 1e6])
        tracemalloc.stop()
    table("Growth of `smoothed`, 256 elements", ["Probes", "ms", "Peak MB in arrays"], rows)


SECTIONS = [shortest_path, finite_differences]
