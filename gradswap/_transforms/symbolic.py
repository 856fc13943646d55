"""torch.fx.symbolic_trace, which would trace the exact function and lose the rule."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from gradswap._arguments.tree import leaves_of
from gradswap._errors import GradSwapError
from gradswap._protocol.exact import Exact
from gradswap._protocol.layer import Layer
from gradswap._runtime import internals
from gradswap._state.reach import Reach


def proxy_among(values: Sequence[Any]) -> fx.Proxy | None:
    if not internals.fx_tracing():
        return None
    return next((leaf for leaf in leaves_of(values) if isinstance(leaf, fx.Proxy)), None)


def as_one_node(
    proxy: fx.Proxy,
    exact: Exact,
    layers: Sequence[Layer],
    call: Callable[..., Any],
    args: Any,
    kwargs: Any,
) -> fx.Proxy:
    """The whole decorated call as a node. The graph would not hold any parameters behind it."""
    instance, args = args[: exact.method], args[exact.method :]
    functions = (
        exact.function,
        *[layer.rule if layer.function is None else layer.function for layer in layers],
    )
    if Reach(functions, [("self", each) for each in instance]).tensors():
        raise GradSwapError(
            f"`{exact.name}` or its rule reads parameters, which torch.fx.symbolic_trace would lose. Make "
            "its module a leaf of the tracer, pass the parameters as arguments, or use torch.export."
        )

    def swapped(*args: Any, **kwargs: Any) -> Any:
        return call((*instance, *args), kwargs)

    return proxy.tracer.create_proxy("call_function", swapped, args, kwargs)
