"""Train a digit classifier through sign activations and a real SciPy call."""

import scipy.stats
import torch
from digits import accuracy, fit
from torch import nn

from gradswap import grad_from


@grad_from(torch.tanh)
def binarize(x):
    return x.sign()


def soft_rank(x):
    return torch.sigmoid(x[:, :, None] - x[:, None, :]).sum(-1)


rankdata = grad_from(soft_rank)(scipy.stats.rankdata)


class Network(nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.cut = cut
        self.first, self.second, self.last = (
            nn.Linear(64, 128),
            nn.Linear(128, 32),
            nn.Linear(32, 10),
        )

    def forward(self, x):
        ranks = rankdata(self.second(binarize(self.first(x))), axis=-1)
        return self.last((ranks.detach() if self.cut else ranks) / 16 - 1)


for cut in (True, False):
    torch.manual_seed(0)
    score = accuracy(fit(Network(cut), epochs=30))
    print(f"{'with the gradient cut' if cut else 'test accuracy'}: {score:.1f}%")
