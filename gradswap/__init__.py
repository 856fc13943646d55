"""Exact forward, swapped gradient: one decorator for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from gradswap import registry, storage
from gradswap._decoration.decorator import grad_from
from gradswap._decoration.module import GradFrom
from gradswap._errors import GradSwapError
from gradswap._protocol.call import Call
from gradswap._protocol.rule import Rule
from gradswap._rules.identity import identity
from gradswap._rules.jacobian import jacobian
from gradswap._rules.native import native
from gradswap._rules.vjp import vjp

__all__ = [
    "Applied",
    "Call",
    "Cut",
    "GradFrom",
    "GradSwapError",
    "Rule",
    "apply",
    "autodiff",
    "check",
    "estimators",
    "find_cuts",
    "grad_from",
    "identity",
    "implicit",
    "jacobian",
    "native",
    "ops",
    "override",
    "registry",
    "storage",
    "surrogates",
    "vjp",
]

if TYPE_CHECKING:
    from gradswap import estimators, ops, surrogates
    from gradswap._autodiff import autodiff, implicit
    from gradswap._check import check
    from gradswap._models.cuts import Cut, find_cuts
    from gradswap._models.override import override
    from gradswap._models.weights import Applied, apply
else:
    _HOMES = {
        **dict.fromkeys(["autodiff", "implicit"], "._autodiff"),
        **dict.fromkeys(["Cut", "find_cuts"], "._models.cuts"),
        **dict.fromkeys(["Applied", "apply"], "._models.weights"),
        "check": "._check",
        "override": "._models.override",
    }

    def __getattr__(name: str) -> Any:
        """Load what stands on the core when it is first used."""
        if home := _HOMES.get(name):
            return getattr(importlib.import_module(home, __name__), name)
        if name in __all__:
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module 'gradswap' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
