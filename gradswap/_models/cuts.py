"""`find_cuts`: the places where a model's gradient stops, and how to repair each."""

import linecache
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradswap import surrogates
from gradswap._arguments.parameters import bind, read_signature
from gradswap._arguments.tree import flatten, leaves_of, paths
from gradswap._backward.parameters import describe
from gradswap._backward.residuals import trial
from gradswap._errors import GradSwapError
from gradswap._names import name_of, public
from gradswap._rules.identity import identity
from gradswap._state.reach import Reach
from gradswap._state.undisturbed import undisturbed

from .carriers import CASTS
from .flow import Flow, Place, merged, union


@public("gradswap")
@dataclass(frozen=True)
class Cut(Place):
    """One place. As a key for `override`, it stands for that operation on that line alone."""

    parameters: tuple[str, ...] = field(compare=False)  # whose gradient it cuts off
    total: bool = field(compare=False)  # it leaves them none at all
    fix: str = field(compare=False)
    rule: Any = field(compare=False, repr=False)  # None where `override` cannot repair it

    def __str__(self) -> str:
        names = ", ".join(self.parameters[:6])
        more = f" and {len(self.parameters) - 6} more" * (len(self.parameters) > 6)
        return (
            f"{self.file}:{self.line}: `{self.operation}` "
            f"{'leaves no gradient for' if self.total else 'cuts a part of the gradient of'} {names}{more}\n"
            f"    {linecache.getline(self.file, self.line).strip()}\n"
            f"    fix: {self.fix}"
        )


class Cuts(tuple[Cut, ...]):
    @property
    def rules(self) -> dict[Cut, Any]:
        """For `override`: a rule for each cut that it can repair."""
        return {cut: cut.rule for cut in self if cut.rule is not None}

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "no cuts"

    __repr__ = __str__


@public("gradswap")
def find_cuts(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Cuts:
    """Run `fn(*args, **kwargs)` once, and list the places where a value loses its gradient.

    >>> layer = nn.Linear(3, 2)
    >>> (cut,) = find_cuts(lambda x: layer(x).round(), torch.ones(3))
    >>> cut.operation, cut.parameters, cut.fix
    ('round', ('layer.weight', 'layer.bias'), 'gradswap.ops.round(x)')

    The result is falsy if there are none, prints as a report, and has `.rules` for `override`.
    Cuts that leave a parameter with no gradient come first. A mask, an index or a detach trick
    beside a live path is none. `.grad`, buffers and the random state stay as they were.
    """
    with trial(), undisturbed(fn, (args, kwargs)) as copies, Flow() as flow:
        outputs = leaves_of(fn(*copies[0], **copies[1]))
    reached = union(map(flow.live, outputs))
    arrived = merged([flow.stains(each) for each in outputs])
    if not flow.leaves:
        raise GradSwapError(
            f"Nothing that `{name_of(fn)}` reads requires a gradient. Unfreeze its parameters, or "
            "pass an input with requires_grad=True."
        )
    lost = {place: stain.missing & ~reached for place, stain in arrived.items()}
    # What left torch is blamed only for parameters that no surer cut explains.
    explained = reached | union(lost.values())
    lost |= {
        place: left for place, stain in flow.escaped.items() if (left := stain.missing & ~explained)
    }
    in_graph = merged([flow.stains(each) for each in outputs if flow.live(each)])
    partial = {place: stain.behind for place, stain in in_graph.items() if stain.loud}

    names = _names(fn, args, kwargs)
    cuts = []
    for place in flow.places:
        if mask := lost.get(place) or partial.get(place):
            behind = {id(leaf): leaf for bit, leaf in enumerate(flow.leaves) if mask >> bit & 1}
            named = [name for key, name in names.items() if behind.pop(key, None) is not None]
            fix, rule = _repair(place.operation)
            found = (*named, *map(describe, behind.values())), bool(lost.get(place)), fix
            cuts.append(
                Cut(
                    place.operation,
                    place.file,
                    place.line,
                    *found,
                    rule if place in arrived else None,
                )
            )
    return Cuts(sorted(cuts, key=lambda cut: not cut.total))


def _names(fn: Any, args: Any, kwargs: dict[str, Any]) -> dict[int, str]:
    """By id, what to call each tensor: in a module's order, and then the arguments."""
    values, arguments = [*args, *kwargs.values()], list[tuple[str, Any]]()
    for each in bind(read_signature(fn)[0], len(args), tuple(kwargs), ["x"]):
        if each.given:
            leaves: list[Any] = []
            arguments += zip(
                paths(flatten(values[each.source], leaves), each.name), leaves, strict=True
            )
    reach = Reach(fn, arguments)
    modules = [module.named_parameters(path) for path, module in reach.modules().values()]
    names: dict[int, str] = {}
    for name, tensor in [
        *[each for module in modules for each in module],
        *reach.tensors().items(),
    ]:
        names.setdefault(id(tensor), name.removeprefix("self."))
    return names


def _quotient(input: Any, other: Any) -> Tensor:
    return input / other


def _above(input: Any, other: Any) -> Tensor:
    return surrogates.atan.formula(input - other, alpha=2.0)  # type: ignore[attr-defined]


def _below(input: Any, other: Any) -> Tensor:
    return _above(other, input)


def _repair(operation: str) -> tuple[str, Any]:
    """A line of code, and a rule with the same gradient."""
    wrapped = "gradswap.grad_from(gradswap.identity)"
    for operations, fix, rule in (
        ("round floor ceil", f"gradswap.ops.{operation}(x)", identity),
        ("trunc bernoulli poisson", f"{wrapped}(torch.{operation})(x)", identity),
        ("sign", "gradswap.ops.sign(x)", surrogates.clipped_identity()),
        ("heaviside", "gradswap.ops.heaviside(x)", surrogates.atan()),
        ("floor_divide", "gradswap.ops.floor(a / b)", _quotient),
        (
            "div",
            f"{wrapped}(torch.trunc)(a / b)  # or torch.floor, as rounding_mode says",
            _quotient,
        ),
        ("normal", "mean + std * torch.randn_like(mean)", None),
        (
            "data",
            "torch.func.functional_call(layer, {'weight': x}, inputs)  # or a plain attribute",
            None,
        ),
        ("ge", "gradswap.ops.heaviside(a - b)", _above),
        ("gt", "1 - gradswap.ops.heaviside(b - a)", _above),
        ("le", "gradswap.ops.heaviside(b - a)", _below),
        ("lt", "1 - gradswap.ops.heaviside(a - b)", _below),
        ("argmax", "gradswap.ops.argmax_onehot(x) @ choices", lambda x, dim: x.softmax(dim)),
        ("argmin", "gradswap.ops.argmax_onehot(-x) @ choices", lambda x, dim: (-x).softmax(dim)),
        ("max", "gradswap.ops.argmax_onehot(x) @ choices", None),
        ("min", "gradswap.ops.argmax_onehot(-x) @ choices", None),
        ("topk", "gradswap.ops.topk_mask(x, k) * values", None),
        ("sort argsort", "gradswap.ops.rank(x)", None),
        ("multinomial", "gradswap.ops.sample_onehot(logits) @ choices", None),
        (" ".join(CASTS), f"{wrapped}(torch.trunc)(x)  # and keep it floating", identity),
        ("detach", "x  # without .detach() or .data", identity),
        ("tensor", "torch.stack(items)  # or x.clone(), for one tensor", None),
        ("rewrap", "x  # without nn.Parameter(x) or Variable(x), at or before this line", None),
        (
            "no_grad",
            "with torch.enable_grad():  # or no such block; for a distribution, rsample()",
            None,
        ),
        ("item", "x  # as a tensor, with torch's functions in place of math's", None),
        ("numpy array", "gradswap.grad_from(gradswap.autodiff, numpy=True)(function)(x)", None),
    ):
        if operation in operations.split():
            return fix, rule
    return "gradswap.grad_from(approximation)(function)(x)  # around this step", None
