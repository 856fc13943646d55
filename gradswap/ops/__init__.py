"""Ready-made operations: exact values with a useful gradient.

To change an operation's approximation, decorate it again. The outer rule wins:

>>> import torch, gradswap
>>> spike = gradswap.grad_from(gradswap.surrogates.triangle())(heaviside)
>>> torch.func.grad(spike)(torch.tensor(0.25))
tensor(0.7500)
"""

from gradswap._names import public

from ._crop import crop
from ._order import argmax_onehot, rank, sort, topk_mask
from ._quantize import Quantized, fake_quantize, vector_quantize
from ._sample import sample_onehot
from ._steps import ceil, floor, heaviside, round, sign
from ._weights import quantize, ternary

__all__ = [
    "Quantized",
    "argmax_onehot",
    "ceil",
    "crop",
    "fake_quantize",
    "floor",
    "heaviside",
    "quantize",
    "rank",
    "round",
    "sample_onehot",
    "sign",
    "sort",
    "ternary",
    "topk_mask",
    "vector_quantize",
]

for _name in __all__:
    public(__name__)(globals()[_name])
