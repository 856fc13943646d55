"""An autoencoder whose code is eight categorical draws."""

import torch
from digits import X_TEST, X
from torch import nn

from gradswap import ops


def test_error(trains_encoder):
    torch.manual_seed(0)
    encode, decode = nn.Linear(64, 8 * 10), nn.Linear(8 * 10, 64)
    encode.requires_grad_(trains_encoder)

    def error(x):
        code = ops.sample_onehot(encode(x).unflatten(1, (8, 10)))
        return (decode(code.flatten(1)) - x).square().mean()

    optimizer = torch.optim.Adam([*encode.parameters(), *decode.parameters()], 0.01)
    for _ in range(1500):
        optimizer.zero_grad()
        error(X[torch.randint(len(X), (64,))]).backward()
        optimizer.step()
    return error(X_TEST).item()


print(f"squared error with no gradient through the draws: {test_error(False):.3f}")
print(f"squared error with ReinMax: {test_error(True):.3f}")
