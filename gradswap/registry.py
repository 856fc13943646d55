"""The cache of generated `autograd.Function` classes."""

from typing import NamedTuple

from gradswap._arguments import planner
from gradswap._eager import function
from gradswap._tape import steps

__all__ = ["Info", "clear", "info"]


class Info(NamedTuple):
    hits: int
    misses: int
    size: int


def info() -> Info:
    """How often a class was reused or made, and how many are held."""
    counts = function.generated.cache_info()
    return Info(counts.hits, counts.misses, counts.currsize)


def clear() -> None:
    """Forget the classes, the derived backwards and the counts. Existing graphs still work."""
    function.generated.cache_clear()
    planner.cached_plan.cache_clear()
    steps.roots.clear()
