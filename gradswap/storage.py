"""Keeps stored models opening when files move."""

import pkgutil
import sys
from types import ModuleType

# Format 1 named private modules: old module -> old name -> where it is now.
_MOVED = {
    "_identity": {"identity": "gradswap:identity"},
    "_native": {"native": "gradswap:native"},
    "_vjp": {"vjp": "gradswap:vjp"},
    "_decorator": {"GradFrom": "gradswap:GradFrom", "grad_from": "gradswap:grad_from"},
    "_wrapper": {"wrap": "gradswap._decoration.wrapper:wrap"},
    "_swap": {"load": "gradswap._decoration.swap:load"},
    "_portable": {
        name: f"gradswap._state.portable:{name}"
        for name in "_load_partial _load_wrapped _load_function _load_cell _fill_cell".split()
    },
}

for _old, _names in _MOVED.items():
    _module = sys.modules[f"gradswap.{_old}"] = ModuleType(f"gradswap.{_old}")
    vars(_module).update({name: pkgutil.resolve_name(now) for name, now in _names.items()})
