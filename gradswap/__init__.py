"""Exact forward, swapped gradient: one decorator for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from . import registry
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

if TYPE_CHECKING:
    from . import estimators, ops, surrogates
    from ._check import check
else:

    def __getattr__(name: str) -> Any:
        """Load what stands on the core when it is first used."""
        if name == "check":
            return importlib.import_module("._check", __name__).check
        if name in __all__:
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module 'gradswap' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
