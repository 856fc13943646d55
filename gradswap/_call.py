"""One call of a decorated function, and what a rule can make of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor

from ._errors import GradSwapError
from ._exact import Exact
from ._outputs import Layout
from ._parameters import Parameters
from ._plan import Plan, RuleSpec, Share

Gradients = Sequence[Tensor | None]

# (saved tensors, upstream gradients, which inputs this pass asks for) -> the inputs' gradients
Pull = Callable[[Sequence[Tensor], Gradients, Sequence[bool]], Gradients]

# A floating output's index, and a tensor whose graph takes that output's gradient.
Carrier = tuple[int, Tensor]


class Link(NamedTuple):
    """What the generated Function needs for backward. `pull` holds no tensor of the call."""

    inputs: Sequence[Tensor]
    saved: Sequence[Tensor]
    pull: Pull


class Call:
    """The leaves of a call's arguments and, once the exact function has run, of its result."""

    __slots__ = ("exact", "layout", "leaves", "outputs", "plan", "results", "saves_outputs")

    results: list[Any]
    layout: Layout
    outputs: list[Tensor]  # the floating results

    def __init__(self, exact: Exact, plan: Plan, leaves: Sequence[Any]) -> None:
        self.exact, self.plan, self.leaves = exact, plan, leaves
        self.saves_outputs = False

    def finish(self, results: list[Any], layout: Layout) -> None:
        self.results, self.layout = results, layout
        self.outputs = [results[at] for at in layout.floating] if layout.tree else results


class Rule:
    """A source of gradients for some of a call's tensors."""

    name: str
    owns = "all"  # see RuleSpec
    reads = "all"
    parameters: Parameters = ()
    unary = False

    def spec(self, wrt: tuple[str | int, ...] | None) -> RuleSpec:
        return RuleSpec(self.name, self.owns, self.reads, self.parameters, self.unary, wrt)

    def bound_to(self, owner: Any) -> Self:
        """The rule for an exact function that is a bound method of `owner`, or `owner` itself."""
        return self

    def carriers(self, call: Call, share: Share) -> list[Carrier]:
        """The gradient as a graph of torch operations, which every transform can see through."""
        raise NotImplementedError

    def link(self, call: Call, share: Share) -> Link | None:
        """The gradient for plain autograd; None if nothing needs one."""
        raise NotImplementedError


def link_to(carriers: list[Carrier]) -> Link | None:
    """Hand each output's gradient to its carriers."""
    carriers = [each for each in carriers if each[1].requires_grad]
    if not carriers:
        return None
    indices = [index for index, _ in carriers]
    return Link(
        [tensor for _, tensor in carriers],
        (),
        lambda saved, upstream, wanted: [upstream[index] for index in indices],
    )


def merge(links: list[Link]) -> Link:
    parts, inputs, saved = [], list[Tensor](), list[Tensor]()
    for link in links:
        asked = slice(len(inputs), len(inputs) + len(link.inputs))
        parts.append((link.pull, asked, slice(len(saved), len(saved) + len(link.saved))))
        inputs += link.inputs
        saved += link.saved

    def pull(saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool]) -> Gradients:
        gradients: list[Tensor | None] = [None] * len(wanted)
        for part, asked, kept in parts:
            if any(wanted[asked]):
                gradients[asked] = part(saved[kept], upstream, wanted[asked])
        return gradients

    return Link(inputs, saved, pull)


def changed_in_place(name: str) -> GradSwapError:
    return GradSwapError(
        f"An input of `{name}` was changed in place after the call, and backward needs its old "
        "value. Change it out of place (`v = v - spike(v)`), pass a clone, or give an "
        "approximation defer=False, which keeps its own copy."
    )
