"""Rules that get a gradient from further calls of the exact function, made in backward."""

from ._combinatorial import combinatorial
from ._finite_difference import finite_difference
from ._interpolate import interpolate
from ._smoothed import smoothed

__all__ = ["combinatorial", "finite_difference", "interpolate", "smoothed"]
