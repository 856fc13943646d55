"""The gradient of NumPy and SciPy code as it is.

The code runs once more, on tracked arrays (`tracked`), in a copy of its namespace (`replay`). Each
library call gives its real value, and adds a linear step to a `tape`; `calls` picks which.
"""

# Importing these fills the table of calls.
from . import composites, filters, moves, odes, solvers, sparse, twins  # noqa: F401
from .implicit import implicit
from .rule import autodiff

__all__ = ["autodiff", "implicit"]
