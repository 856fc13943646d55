"""The library's error type."""

from gradswap._names import public


@public("gradswap")
class GradSwapError(RuntimeError):
    """Base of every error that gradswap raises itself."""
