"""`Rule`: the protocol on which every source of gradients stands, built in or not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gradswap._names import public

if TYPE_CHECKING:
    from gradswap._protocol.call import BaseCall, Call


@public("gradswap")
class Rule:
    """A source of gradients. Define `vjp` or `stand_in`; the other methods are optional.

    >>> import math, torch, gradswap
    >>> class Shift(Rule):
    ...     def vjp(self, call, grad_output, wanted):
    ...         x = call.arguments["x"]
    ...         up, down = call.exact(x=x + math.pi / 2), call.exact(x=x - math.pi / 2)
    ...         return {"x": grad_output * (up - down) / 2}
    >>> sine = gradswap.grad_from(Shift())(lambda x: x.sin())
    >>> torch.func.grad(sine)(torch.tensor(0.0))
    tensor(1.)

    A rule may also be an `nn.Module`. It gets arrays when the exact function does.
    """

    @dataclass(frozen=True, kw_only=True)
    class Traits:
        """What a rule declares about itself. The defaults are always right, and seldom the fastest."""

        name: str = ""  # for messages; by default its class's

        # Choosing arguments.
        function: Callable[..., Any] | None = None  # what `call.apply` runs; it picks what is read
        leading: int = 0  # how many of that function's first parameters the rule fills in
        extras: tuple[str, ...] = ()  # keyword-only parameters that the rule fills in
        first_only: bool = False  # without wrt, serve only the first floating argument
        flat: bool = False  # gradients and tangents are dicts of tensors by path, both ways

        # Saving little.
        reads_arguments: bool = True  # False: `stand_in` depends on `call.served` alone
        reads_output: bool = True
        reruns: bool = True  # it uses `call.exact`

        # Running fast.
        differentiable: bool = False  # `vjp` is torch code that autograd and vmap may look into
        batches: bool = False  # it honours `call.batching`, so vmap may merge its calls
        native: bool = False  # the gradient is the exact function's own, and no method runs
        defer: bool | None = False  # None: the torch calls of `stand_in` may wait for backward
        fuse: bool | None = None

        # For `check`.
        derivative: bool = False  # it claims the true derivative, which differences can test
        costly: bool = False  # each backward pass makes many exact calls

    def traits(self) -> Traits:
        """It is read once, at decoration."""
        return Rule.Traits()

    def vjp(self, call: "Call", grad_output: Any, wanted: set[str]) -> dict[str, Any]:
        """In backward: the gradient of each argument that `wanted` names."""
        raise NotImplementedError

    def jvp(self, call: "Call", tangents: dict[str, Any]) -> Any:
        """Forward mode: the output's tangent, in the output's structure."""
        raise NotImplementedError

    def hvp(
        self, call: "Call", grad_output: Any, tangents: dict[str, Any], wanted: set[str]
    ) -> dict[str, Any]:
        """Second derivatives, beside `jvp`: the derivative of `vjp`'s result along the tangents."""
        raise NotImplementedError

    def stand_in(self, call: "BaseCall") -> Any:
        """In place of the three above: torch tensors like the output, whose gradient it takes."""
        raise NotImplementedError

    def observe(self, call: "Call") -> None:
        """After each exact call, also under no_grad. Gradients are on, and the tensors are copies."""
        raise NotImplementedError

    def explain(self, call: "Call") -> str:
        """A remark on this call, for `check`."""
        return ""


def defines(rule: Rule, method: str) -> bool:
    return getattr(type(rule), method) is not getattr(Rule, method)
