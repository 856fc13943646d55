"""torch.fx.symbolic_trace, which would trace the exact function and lose the rule."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from gradswap._arguments.tree import leaves_of
from gradswap._errors import GradSwapError
from gradswap._runtime import internals
from gradswap._state.reach import Reach


def proxy_among(values: Sequence[Any]) -> fx.Proxy | None:
    if not internals.fx_tracing():
        return None
    return next((leaf for leaf in leaves_of(values) if isinstance(leaf, fx.Proxy)), None)


def as_one_node(
    proxy: fx.Proxy,
    name: str,
    functions: Sequence[Any],
    call: Callable[..., Any],
    own: Any,
    args: Any,
    kwargs: Any,
) -> fx.Proxy:
    """The whole decorated call as a node. The graph would not own any parameters behind it."""
    if any(Reach(function, [("self", each) for each in own]).tensors() for function in functions):
        raise GradSwapError(
            f"`{name}` or its rule reads parameters, which torch.fx.symbolic_trace would lose. Make "
            "its module a leaf of the tracer, pass the parameters as arguments, or use torch.export."
        )

    def swapped(*args: Any, **kwargs: Any) -> Any:
        return call((*own, *args), kwargs)

    return proxy.tracer.create_proxy("call_function", swapped, args, kwargs)
