"""Exact forward, swapped gradient: one decorator for PyTorch."""

from . import estimators, ops, registry, surrogates
from ._check import check
from ._decorator import GradFrom, grad_from
from ._errors import GradSwapError
from ._identity import identity
from ._native import native
from ._vjp import vjp

__all__ = [
    "GradFrom",
    "GradSwapError",
    "check",
    "estimators",
    "grad_from",
    "identity",
    "native",
    "ops",
    "registry",
    "surrogates",
    "vjp",
]
