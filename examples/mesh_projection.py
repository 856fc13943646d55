"""Recover a mesh's depth from two projections, through NumPy code as it is."""

import numpy as np
import torch

from gradswap import autodiff, check, grad_from


@grad_from(autodiff, numpy=True)
def project(vertices, rotation, distance=4.0):
    seen = vertices @ rotation.T
    return seen[:, :2] / (seen[:, 2:] + distance)


torch.manual_seed(0)
cameras = [np.eye(3), np.array([[0.0, 0, 1], [0, 1, 0], [-1, 0, 0]])]
mesh = torch.rand(50, 3) * 2 - 1
assert check(project, mesh, cameras[1]).ok

guess = torch.zeros(50, 3, requires_grad=True)
print(f"distance from the mesh at first: {(guess - mesh).norm(dim=1).mean():.3f}")
optimizer = torch.optim.Adam([guess], 0.05)
for _ in range(200):
    optimizer.zero_grad()
    sum((project(guess, each) - project(mesh, each)).square().sum() for each in cameras).backward()
    optimizer.step()
print(f"distance from the mesh after fitting: {(guess - mesh).norm(dim=1).mean():.3f}")
