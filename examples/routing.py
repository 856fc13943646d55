"""A router learns to send each input to two of eight experts, with a hard mask."""

import torch
from torch import nn

from gradswap import ops

EXPERTS, KINDS = 8, 4
torch.manual_seed(0)
# Each kind of input needs the sum of one pair of fixed experts.
experts, centres = torch.randn(EXPERTS, 16, 4), 2 * torch.randn(KINDS, 16)


def batch(size):
    kinds = torch.randint(KINDS, (size,))
    x = centres[kinds] + torch.randn(size, 16)
    return x, torch.eye(KINDS)[kinds].repeat_interleave(2, 1)


def mixture(x, mask):
    return torch.einsum("be,bi,eio->bo", mask, x, experts)


def report(name):
    x, right = batch(2000)
    print(f"{name}: {100 * (ops.topk_mask(router(x), 2) == right).all(1).float().mean():.1f}%")


router = nn.Linear(16, EXPERTS)
report("right pair before training")
optimizer = torch.optim.Adam(router.parameters(), 0.02)
for _ in range(400):
    x, right = batch(128)
    optimizer.zero_grad()
    nn.functional.mse_loss(mixture(x, ops.topk_mask(router(x), 2)), mixture(x, right)).backward()
    optimizer.step()
report("right pair after training")
