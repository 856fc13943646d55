"""One call of a decorated function, and what a rule can make of it."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from torch import Tensor

from gradswap._arguments.outputs import SINGLE, Layout
from gradswap._arguments.parameters import Parameters
from gradswap._arguments.plan import Plan, RuleSpec, Share
from gradswap._arguments.schemas import Builtin
from gradswap._errors import GradSwapError
from gradswap._protocol.exact import Exact

Gradients = Sequence[Tensor | None]

# (saved tensors, upstream gradients, which inputs this pass asks for) -> the inputs' gradients
Pull = Callable[[Sequence[Tensor], Gradients, Sequence[bool]], Gradients]

# A floating output's index, and a tensor whose graph takes that output's gradient.
Carrier = tuple[int, Tensor]


# What the generated Function needs for backward: its inputs, the tensors to save, and a pull that
# holds none of them.
Link = tuple[Sequence[Tensor], Sequence[Tensor], Pull]


class Call:
    """The leaves of a call's arguments and, once the exact function has run, of its result."""

    __slots__ = (
        "exact",
        "layout",
        "leaves",
        "outputs",
        "plan",
        "repeats",
        "results",
        "saves_outputs",
    )

    results: list[Any]
    layout: Layout
    outputs: list[Tensor]  # the floating results
    # A pull that can serve later calls too, and a test of their leaves for whether it does.
    repeats: tuple[Pull, Callable[[Sequence[Any]], bool] | None] | None

    def __init__(self, exact: Exact, plan: Plan, leaves: Sequence[Any]) -> None:
        self.exact, self.plan, self.leaves = exact, plan, leaves
        self.saves_outputs, self.repeats = False, None

    def finish(self, results: list[Any], layout: Layout) -> None:
        self.results, self.layout = results, layout
        self.outputs = [results[at] for at in layout.floating] if layout.tree else results


class Rule:
    """A source of gradients for some of a call's tensors."""

    name: str
    owns = "all"  # see RuleSpec
    reads = "all"
    parameters: Parameters = ()
    builtin = Builtin()

    def spec(self, wrt: tuple[str | int, ...] | None) -> RuleSpec:
        return RuleSpec(self.name, self.owns, self.reads, self.parameters, self.builtin, wrt)

    def bound_to(self, owner: Any) -> Self:
        """The rule for an exact function that is a bound method of `owner`, or `owner` itself."""
        return self

    def carriers(self, call: Call, share: Share) -> list[Carrier]:
        """The gradient as a graph of torch operations, which every transform can see through."""
        raise NotImplementedError

    def link(self, call: Call, share: Share) -> Link | None:
        """The gradient for plain autograd; None if nothing needs one."""
        raise NotImplementedError


def unchanged(saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool]) -> Gradients:
    """The pull of one output to one input."""
    return upstream


def link_to(carriers: list[Carrier]) -> Link | None:
    """Hand each output's gradient to its carriers."""
    indices = [index for index, tensor in carriers if tensor.requires_grad]
    if not indices:
        return None
    inputs = [tensor for _, tensor in carriers if tensor.requires_grad]
    return inputs, (), lambda saved, upstream, wanted: [upstream[index] for index in indices]


def merge(links: list[Link | None]) -> Link | None:
    present = list(filter(None, links))
    if len(present) < 2:
        return present[0] if present else None
    parts, inputs, saved = [], list[Tensor](), list[Tensor]()
    for more_inputs, more_saved, part in present:
        asked = slice(len(inputs), len(inputs) + len(more_inputs))
        parts.append((part, asked, slice(len(saved), len(saved) + len(more_saved))))
        inputs += more_inputs
        saved += more_saved

    def pull(saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool]) -> Gradients:
        gradients: list[Tensor | None] = [None] * len(wanted)
        for part, asked, kept in parts:
            if any(wanted[asked]):
                gradients[asked] = part(saved[kept], upstream, wanted[asked])
        return gradients

    return inputs, saved, pull


def link_directly(call: Call, carrier: Any) -> Link | None:
    """The link for the common case, in which one tensor like the one output takes its gradient."""
    output = call.outputs[0]
    fits = call.layout is SINGLE and isinstance(carrier, Tensor) and carrier.dtype is output.dtype
    return (
        ((carrier,), (), unchanged)
        if fits and carrier.requires_grad and carrier.shape == output.shape
        else None
    )


def changed_in_place(name: str) -> GradSwapError:
    return GradSwapError(
        f"An input of `{name}` was changed in place after the call, and backward needs its old "
        "value. Change it out of place (`v = v - spike(v)`), pass a clone, or give an "
        "approximation defer=False, which keeps its own copy."
    )


def wrote_into_argument(name: str) -> GradSwapError:
    return GradSwapError(
        f"`{name}` wrote into an argument that its gradient is computed from. "
        "Let it work on a clone, or out of place."
    )
