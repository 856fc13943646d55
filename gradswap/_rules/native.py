"""The exact function's own gradient, for `native` and for arguments outside `wrt`."""

from collections.abc import Sequence
from typing import Any

from gradswap._arguments.arrays import is_numeric_array
from gradswap._arguments.outputs import is_live, zero_carriers
from gradswap._arguments.plan import Plan, Share, is_floating, refusal
from gradswap._arguments.tree import leaves_of
from gradswap._errors import GradSwapError
from gradswap._protocol.call import Call, Carrier, Rule


class Native(Rule):
    """The function's own gradient where it has one, and zeros on a call whose result is a constant."""

    name = "native"
    owns = "native"
    reads = "none"

    def __reduce__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return "gradswap.native"


native = Native()


def own_leaves(plan: Plan, leaves: Sequence[Any]) -> list[Any]:
    """The leaves, cut off from the graph where a rule supplies the gradient."""
    own = set(plan.own or ())
    return [
        leaf.detach() if is_floating(leaf) and index not in own else leaf
        for index, leaf in enumerate(leaves)
    ]


def own_carriers(call: Call, result: Any) -> tuple[list[Carrier], tuple[Share, ...]]:
    """The outputs as carriers, and the shares that are still to serve."""
    plan, name = call.plan, call.exact.name
    if any([is_live(output) for output in call.outputs]):
        return list(enumerate(call.outputs)), plan.shares
    if not plan.native:
        unserved = (refusal(f"`{name}`", plan.own),) if plan.own else ()
        return [], (*plan.shares, *unserved)
    if call.exact.converts or any([is_numeric_array(leaf) for leaf in leaves_of(result)]):
        raise no_native_gradient(name)
    own = [call.leaves[leaf] for leaf in plan.own or ()]
    return zero_carriers(call.outputs, own, [call.exact.function, *call.leaves]), plan.shares


def no_native_gradient(name: str) -> GradSwapError:
    return GradSwapError(
        f"`{name}` is NumPy code, so it has no gradient of its own for `native` to keep. "
        "Use an approximation, `vjp` or an estimator."
    )
