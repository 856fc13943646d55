"""Finite differences on real SciPy functions, beside other libraries that choose their own steps."""

import warnings

import numpy as np
import scipy.differentiate
import solver_cases
import solver_cases_fresh
import torch
from black_boxes import served_by_tesseract
from timing import optional, table

from gradswap import GradSwapError, estimators, grad_from


def by_gradswap(function, point, upstream):
    x = torch.tensor(point, requires_grad=True)
    y = grad_from(estimators.finite_difference(), numpy=True)(function)(x)
    return torch.autograd.grad(y, x, torch.tensor(upstream))[0].numpy()


def by_scipy(function, point, upstream):
    return (
        upstream
        @ scipy.differentiate.jacobian(lambda x: np.apply_along_axis(function, 0, x), point).df
    )


def by_numdifftools(function, point, upstream):
    return upstream @ optional("numdifftools").Jacobian(function)(point).reshape(len(upstream), -1)


def by_tesseract(function, point, upstream):
    with served_by_tesseract(function) as served:
        x = torch.tensor(point, requires_grad=True)
        return torch.autograd.grad(served(x), x, torch.tensor(upstream))[0].numpy()


def measure(way, function, point, truth):
    """The error and the cosine of a VJP, and the calls that it took. The error is NaN for an exception."""
    calls = []

    def counted(x):
        calls.append(1)
        return np.ravel(function(x)).astype(float)

    jacobian = truth(point)
    upstream = np.random.default_rng(0).normal(size=len(jacobian))
    try:
        with warnings.catch_warnings(action="ignore"):
            found = way(counted, point.copy(), upstream)
    except Exception as error:
        assert way is not by_gradswap or isinstance(error, GradSwapError)
        return np.nan, np.nan, len(calls)
    # Each input counts by its own size, so that units do not matter.
    scale = np.where(point != 0, np.abs(point), 1)
    found, expected = found * scale, upstream @ jacobian * scale
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    return np.nan_to_num(error, nan=np.inf), np.sign(found @ expected), len(calls)


def solvers():
    ways = {"gradswap": by_gradswap, "scipy.differentiate": by_scipy}
    ways |= {"numdifftools": by_numdifftools} if optional("numdifftools") else {}
    ways |= {"tesseract-torch": by_tesseract} if optional("tesseract_torch") else {}
    rows = []
    for half, cases in (("tuned on", solver_cases), ("fresh", solver_cases_fresh)):
        for name, way in ways.items():
            smooth, loose = (
                np.array([measure(way, *case) for case in group.values()]).T
                for group in (cases.SMOOTH, cases.LOOSE)
            )
            rows.append(
                [
                    half,
                    name,
                    f"{(smooth[0] <= 1e-3).sum()} of {len(cases.SMOOTH)}",
                    f"{np.nanmedian(smooth[0]):.0e}",
                    f"{(loose[0] <= 0.5).sum()} of {len(cases.LOOSE)}",
                    int(np.isnan([*smooth[0], *loose[0]]).sum()),
                    int((smooth[0] > 1e-3).sum() + (loose[0] > 0.5).sum()),
                    int((smooth[1] < 0).sum() + (loose[1] < 0).sum()),
                    int(smooth[2].sum() + loose[2].sum()),
                ]
            )
    header = "Cases,Way,Smooth within 1e-3,Median error,Loose within 50%,Raised,Wrong,Uphill,Calls"
    table("Real SciPy functions", header.split(","), rows)


SECTIONS = [solvers]
