"""A swap in a pickle or a copy: the function and the decorators' arguments, and nothing derived."""

import copyreg
from concurrent.futures import Executor
from typing import Any

from gradswap._decoration.stack import stack
from gradswap._decoration.swap import Decoration, Swap
from gradswap._decoration.wrapper import swap_of
from gradswap._errors import GradSwapError
from gradswap._names import public
from gradswap._state.portable import found_by_name, portable

FORMAT = 1


def _reduce(swap: Swap) -> tuple[Any, ...]:
    function, decorations = swap.exact.function, swap.decorations
    # Decorators that a module applies are found there, so their private functions stay unnamed.
    named = found_by_name(function)
    inner = swap_of(named)
    if inner and inner.exact.function is function and not inner.exact.method:
        count = len(inner.decorations)
        if decorations[-count:] == inner.decorations:
            function, decorations = named, decorations[:-count]
    stored = [(portable(rule), *rest) for rule, *rest in decorations]
    numpy, batching, executor = swap.exact.options.values()
    options = numpy, batching, _Unstored(executor)
    return load_swap, (FORMAT, portable(function), stored, options, swap.exact.method)


copyreg.pickle(Swap, _reduce)


@public("gradswap.storage")
def load_swap(
    version: int, function: Any, decorations: list[Any], options: tuple[Any, ...], method: bool
) -> Swap:
    if version > FORMAT:
        raise GradSwapError(
            "This file was stored by a newer gradswap. Upgrade gradswap to load it."
        )
    declared = dict(zip(("numpy", "batching", "executor"), options, strict=True))
    return stack(function, tuple(Decoration(*each) for each in decorations), declared, method)


class _Unstored:
    """A copy shares the executor; a stored model runs without one."""

    def __init__(self, executor: Executor | None) -> None:
        self.executor = executor

    def __deepcopy__(self, memo: Any) -> Executor | None:
        return self.executor

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
