"""A model learns where to crop. Forward only copies pixels; bilinear sampling lends the gradient."""

import torch
from torch import nn

from gradswap import ops

torch.manual_seed(0)
axis = torch.arange(32.0)


def blobs(centres):
    rows, columns = (torch.exp(-((axis - each[:, None]) ** 2) / 50) for each in centres.T)
    return (rows[:, :, None] * columns[:, None, :])[:, None]


def corners(images):
    return 10 + 5 * locator(images)


def miss(name):
    centres = 6 + 20 * torch.rand(1000, 2)
    print(f"{name}: {(corners(blobs(centres)) + 6 - centres).norm(dim=1).mean():.2f} pixels")


# No position is ever given: the loss only says what the crop should look like.
wanted = blobs(torch.tensor([[6.0, 6.0]]))[..., :12, :12]
locator = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(64, 2))
miss("distance from the object before training")
optimizer = torch.optim.Adam(locator.parameters(), 0.02)
for _ in range(400):
    images = blobs(6 + 20 * torch.rand(64, 2))
    optimizer.zero_grad()
    (ops.crop(images, corners(images), 12) - wanted).square().mean().backward()
    optimizer.step()
miss("distance from the object after training")
