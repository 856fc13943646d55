"""The names that stored models use. They are a part of the stored format, and not for calling."""

import pkgutil
import sys
from functools import partial
from types import ModuleType
from typing import Any

from gradswap._decoration.stored_swap import FORMAT, load_swap
from gradswap._decoration.wrapper import wrap
from gradswap._rules.written import load_rule
from gradswap._state.portable import fill_cell, load_cell, load_function, load_partial, load_wrapped

__all__ = [
    "FORMAT",
    "fill_cell",
    "load_cell",
    "load_function",
    "load_partial",
    "load_rule",
    "load_swap",
    "load_wrapped",
    "wrap",
]

# Version 0.1 stored private paths. For each module that is gone: its names, and their public paths.
_MIGRATIONS = {
    "_decorator": {"GradFrom": "GradFrom", "grad_from": "grad_from"},
    "_identity": {"identity": "identity"},
    "_native": {"native": "native"},
    "_vjp": {"vjp": "vjp"},
    "_swap": {"load": "storage.load_swap"},
    "_wrapper": {"wrap": "storage.wrap"},
    "_portable": {
        "_fill_cell": "storage.fill_cell",
        "_load_cell": "storage.load_cell",
        "_load_function": "storage.load_function",
        "_load_partial": "storage.load_partial",
        "_load_wrapped": "storage.load_wrapped",
    },
}


def _migrated(names: dict[str, str], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"gradswap:{names[name]}")


for _old, _names in _MIGRATIONS.items():
    sys.modules[f"gradswap.{_old}"] = _module = ModuleType(f"gradswap.{_old}")
    vars(_module)["__getattr__"] = partial(_migrated, _names)
