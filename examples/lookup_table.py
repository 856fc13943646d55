"""Walk down a table that can only be looked up, with the gradient of its bilinear interpolant."""

import numpy as np
import torch

from gradswap import estimators, grad_from

rows, columns = np.mgrid[:40, :40]
HEIGHTS = np.hypot(rows - 27, columns - 11)


@grad_from(estimators.interpolate(step=1.0), numpy=True)
def height(position):
    return HEIGHTS[tuple(position.round().astype(int))]


position = torch.tensor([5.3, 33.6], requires_grad=True)
print(f"height at the start: {height(position):.1f}")
optimizer = torch.optim.SGD([position], 0.5)
for _ in range(80):
    optimizer.zero_grad()
    height(position).backward()  # five lookups: the value, and four corners
    optimizer.step()
print(f"height at the end: {height(position):.1f}")
