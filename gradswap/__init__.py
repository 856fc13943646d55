"""Exact forward, swapped gradient: one decorator for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from gradswap import registry
from gradswap._decoration.decorator import GradFrom, grad_from
from gradswap._errors import GradSwapError
from gradswap._rules.identity import identity
from gradswap._rules.native import native
from gradswap._rules.vjp import vjp

from . import storage  # noqa: F401  isort: skip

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
    from gradswap import estimators, ops, surrogates
    from gradswap._check import check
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
