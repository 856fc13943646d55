"""Recover a 64 x 64 conductivity field from temperatures, through a plain SciPy solver.

`python examples/conductivity.py picture.png` also draws it.
"""

import sys

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.linalg import splu

import gradswap

N = 64
ROWS, COLUMNS = np.mgrid[0 : 1 : N * 1j, 0 : 1 : N * 1j]
HEATERS = np.stack(
    [np.sin(a * np.pi * ROWS) * np.sin(b * np.pi * COLUMNS) for a in (1, 2, 3) for b in (1, 2, 3)]
)


@gradswap.grad_from(gradswap.autodiff, numpy=True)
def temperatures(conductivity):
    """Steady heat flow with a cold rim, for each pattern of heating."""
    k = np.pad(conductivity, 1, mode="edge")
    faces = (
        np.concatenate([(k[1:, 1:-1] + k[:-1, 1:-1]).ravel(), (k[1:-1, 1:] + k[1:-1, :-1]).ravel()])
        / 2
    )
    difference = sp.diags([1.0, -1.0], [0, -1], (N + 1, N))
    slopes = sp.vstack([sp.kron(difference, sp.eye(N)), sp.kron(sp.eye(N), difference)])
    return splu((slopes.T @ sp.diags(faces) @ slopes).tocsc()).solve(HEATERS.reshape(-1, N * N).T)


disc, bar = (
    np.hypot(ROWS - 0.35, COLUMNS - 0.35) < 0.17,
    (abs(ROWS - 0.72) < 0.08) & (abs(COLUMNS - 0.6) < 0.25),
)
truth = torch.tensor(1.0 * disc - 1.0 * bar)  # the logarithm of the conductivity
torch.manual_seed(0)
observed = temperatures(truth.exp())
observed += 0.001 * observed.std() * torch.randn_like(observed)
field = torch.zeros_like(truth, requires_grad=True)
optimizer = torch.optim.LBFGS([field], max_iter=100, line_search_fn="strong_wolfe")


def loss():
    optimizer.zero_grad()
    roughness = sum((field.diff(dim=dim).square() + 1e-4).sqrt().mean() for dim in (0, 1))
    (value := (temperatures(field.exp()) - observed).square().mean() + 0.1 * roughness).backward()
    return value


print(f"error in the field, first guess: {100 * (field - truth).norm() / truth.norm():.1f}%")
optimizer.step(loss)
print(f"error in the field, recovered: {100 * (field - truth).norm() / truth.norm():.1f}%")

if __name__ == "__main__" and sys.argv[1:]:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(6.4, 2.9), layout="constrained")
    for panel, title, image in zip(
        panels, ("true", "recovered"), (truth, field.detach()), strict=True
    ):
        shown = panel.imshow(image, cmap="RdBu_r", vmin=-1.2, vmax=1.2)
        panel.set(title=title, xticks=[], yticks=[])
    figure.colorbar(shown, ax=panels, label="log conductivity")
    figure.savefig(sys.argv[1], dpi=100)
