"""`autodiff` and `implicit`: how often they are right, and what they cost."""

import tracemalloc
import types
import warnings

import numpy as np
import numpy_programs
import numpy_programs_fresh
import scipy.sparse as sp
import torch
from scipy import ndimage
from scipy.sparse.linalg import spsolve
from timing import optional, race, ratio, stepper, table

from gradswap import autodiff, grad_from, implicit


def _in_torch(function, points, upstream):
    inputs = [torch.tensor(each, requires_grad=True) for each in points]
    found = torch.autograd.grad(function(*inputs), inputs, torch.tensor(upstream))
    return [each.numpy() for each in found]


def by_gradswap(function, points, upstream):
    return _in_torch(grad_from(autodiff, numpy=True)(function), points, upstream)


def by_wrap_numpy(function, points, upstream):
    torch.compiler.reset()
    compiled = torch.compile(torch.compiler.wrap_numpy(function), backend="eager", fullgraph=True)
    return _in_torch(compiled, points, upstream)


def by_mygrad(function, points, upstream):
    inputs = [optional("mygrad").tensor(each) for each in points]
    (function(*inputs) * upstream).sum().backward()
    return [each.grad for each in inputs]


def by_autograd(function, points, upstream):
    """With the edit that it asks for: `np` is `autograd.numpy`."""
    numpy = optional("autograd.numpy")
    if isinstance(function, types.FunctionType):
        space = dict(function.__globals__, np=numpy)
        for name, each in [*space.items(), ("_function", function)]:
            if isinstance(each, types.FunctionType) and each.__globals__ is function.__globals__:
                space[name] = types.FunctionType(
                    each.__code__, space, name, each.__defaults__, each.__closure__
                )
        function = space.get("_function", function)
    return optional("autograd").grad(lambda xs: numpy.sum(function(*xs) * upstream))(points)


def is_right(way, function, *points):
    """Whether a VJP matches central differences along three random directions."""
    rng, points = np.random.default_rng(0), [np.array(each, float) for each in points]
    upstream = rng.normal(size=np.shape(function(*[each.copy() for each in points])))
    gradients = way(function, [each.copy() for each in points], upstream)

    def agrees(step):
        steps = [step * rng.normal(size=x.shape) * (abs(x) + 1e-3 * abs(x).max()) for x in points]
        up, down = (
            np.asarray(function(*[x + sign * step for x, step in zip(points, steps, strict=True)]))
            for sign in (1, -1)
        )
        terms = upstream * (up - down) / 2
        found = sum(np.sum(each * step) for each, step in zip(gradients, steps, strict=True))
        return abs(found - terms.sum()) <= 1e-4 * np.abs(terms).sum()

    # The larger step is for optimizers, whose results are only good to about 1e-8.
    return any(all(agrees(step) for _ in range(3)) for step in (1e-5, 1e-3))


def numpy_corpus():
    ways = {"gradswap.autodiff": by_gradswap, "torch.compiler.wrap_numpy": by_wrap_numpy}
    ways |= {"MyGrad": by_mygrad} if optional("mygrad") else {}
    ways |= {"autograd": by_autograd} if optional("autograd") else {}
    rows = []
    for half, corpus in (("built on", numpy_programs), ("fresh", numpy_programs_fresh)):
        for name, way in ways.items():
            outcomes = []
            for program in corpus.PROGRAMS.values():
                try:
                    with warnings.catch_warnings(action="ignore"):
                        outcomes.append(is_right(way, *program))
                except Exception:
                    outcomes.append(None)
            rows.append([half, name, *map(outcomes.count, (True, None, False))])
    table("Unedited NumPy and SciPy", ["Programs", "Way", "Right", "Raised", "Wrong"], rows)


def stencil(k, steps=50):
    u = np.zeros(k.shape)
    u[0] = 1.0
    for _ in range(steps):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        u[1:-1, 1:-1] += 0.1 * k[1:-1, 1:-1] * (around - 4 * u[1:-1, 1:-1])
    return u


def edges(image):
    smooth = ndimage.gaussian_filter(image, 2.0)
    return np.hypot(ndimage.sobel(smooth, 0), ndimage.sobel(smooth, 1))


def poisson(k):
    line, eye = sp.diags([-1.0, 2.0, -1.0], [-1, 0, 1], k.shape), sp.eye(len(k))
    matrix = sp.kron(line, eye) + sp.kron(eye, line) + sp.diags(k.ravel())
    return spsolve(matrix.tocsc(), np.ones(k.size))


def numpy_costs():
    rows = []
    for function, side, args in [
        *[(each, side, ()) for each in (stencil, edges, poisson) for side in (100, 316)],
        (stencil, 100, (500,)),
    ]:
        x = (torch.rand(side, side, dtype=torch.float64) + 0.5).requires_grad_()
        swapped = grad_from(autodiff, numpy=True)(function)
        step = stepper(swapped, (x, *args), torch.randn_like(swapped(x, *args)))
        array = x.numpy(force=True)
        plain = lambda function=function, array=array, args=args: function(array, *args)  # noqa: E731
        times = race({"plain": plain, "gradient": step}, rounds=5, warm=5)
        tracemalloc.start()
        step()
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        name = function.__name__ + "".join(f", {each} steps" for each in args)
        rows.append(
            [name, x.numel(), times["gradient"] / 1e3, times["gradient"] / times["plain"], peak]
        )
    table("The cost of autodiff", ["Function", "Inputs", "ms", "Plain calls", "Peak MB"], rows)


def implicit_costs():
    if not (torchopt := optional("torchopt")):
        return

    def residual(y, x, weights):
        return y - torch.tanh(weights @ y + x)

    def solve(x, weights):
        y = torch.zeros_like(x)
        for _ in range(25):
            y = torch.tanh(weights @ y + x)
        return y

    theirs = torchopt.diff.implicit.custom_root(residual, argnums=1)(lambda _, *rest: solve(*rest))
    ours, rows = grad_from(implicit(residual))(solve), []
    for size in (5, 50, 200, 300, 2000):
        x, upstream = torch.randn(2, size, dtype=torch.float64)
        inputs = (x.requires_grad_(), 0.4 * torch.randn(size, size).double() / size**0.5)
        steps = {
            "ours": stepper(ours, inputs, upstream),
            "theirs": stepper(theirs, (torch.zeros_like(x), *inputs), upstream),
        }
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            torch.testing.assert_close(steps["ours"](), steps["theirs"](), rtol=1e-3, atol=1e-3)
            times = race(steps, rounds=5)
        rows.append([size, times["ours"], times["theirs"], ratio(times["theirs"], times["ours"])])
    table("implicit", ["Unknowns", "gradswap", "TorchOpt", "Gain"], rows)


SECTIONS = [numpy_corpus, numpy_costs, implicit_costs]
