"""`GradFrom`."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import numpy as np
from torch import Tensor, nn

from gradswap._decoration.stack import Wrt, decoration_of, options_of, stack
from gradswap._decoration.swap import Swap
from gradswap._decoration.wrapper import wrap
from gradswap._errors import GradSwapError
from gradswap._names import public
from gradswap._protocol.exact import Batching
from gradswap._protocol.rule import Rule
from gradswap._runtime import internals


@public("gradswap")
class GradFrom(nn.Module):
    """`grad_from` as a module, for `nn.Sequential`.

    >>> import torch
    >>> GradFrom(torch.sign, torch.nn.Tanh())(torch.tensor([-0.3]))
    tensor([-1.])

    The exact function and the rule are its children `exact` and `rule`, where they are modules.
    It shares checkpoints with the undecorated module, both ways, and passes on its attributes.
    """

    def __init__(
        self,
        exact: Callable[..., Any],
        rule: Rule | Callable[..., Any],
        *,
        wrt: Wrt = None,
        numpy: bool | None = None,
        batching: Batching = None,
        executor: Executor | None = None,
        defer: bool | None = None,
        fuse: bool | None = None,
    ) -> None:
        super().__init__()
        decoration, options = (
            decoration_of(rule, wrt, defer, fuse),
            options_of(numpy, batching, executor),
        )
        # A subclass may have a forward of its own, and counts as any other module.
        inner = wrap(exact.current_swap()) if type(exact) is GradFrom else exact
        self.swap = stack(inner, (decoration,), options, False)
        for index, part in enumerate(_parts(self.swap)):
            if isinstance(part, nn.Module):
                self.add_module(_child_name(index), part)
        self.training = getattr(exact, "training", True)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.current_swap().call(args, kwargs)

    def current_swap(self) -> Swap:
        """The swap over today's children, which a wrapper or a replica may have replaced."""
        swap = self.swap
        if not self._modules:
            return swap
        was = _parts(swap)
        now = [self._modules.get(_child_name(index), part) for index, part in enumerate(was)]
        if any([new is not old for new, old in zip(now, was, strict=True)]):
            pairs = zip(swap.decorations, now[:0:-1], strict=True)
            decorations = tuple([each._replace(rule=rule) for each, rule in pairs])
            self.swap = swap = stack(now[0], decorations, swap.exact.options, False)
        return swap

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "exact" not in self.__dict__.get("_modules", ()):
                raise
            return getattr(self._modules["exact"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        exact = self.__dict__.get("_modules", {}).get("exact")
        if name in ("exact", "rule") and name not in self._modules and "swap" in self.__dict__:
            if not isinstance(value, nn.Module):
                raise GradSwapError(
                    f"`{name}` can only be replaced by a module. Build a new GradFrom."
                )
        elif hasattr(exact, name) and name not in ("swap", *dir(self)) and not name.startswith("_"):
            if type(value) is Tensor and name in (table := internals.parameter_table(exact)):
                return table.update({name: value})  # as `functional_call` sets a parameter
            return setattr(exact, name, value)  # a schedule for `bits` must reach its reader
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return ", ".join(
            [self.swap.exact.name, *[rule.name for rule in self.swap.exact.spec.rules]]
        )

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The exact module's entries keep their own keys, so that it can load them undecorated."""
        state, prefix = super().state_dict(*args, **kwargs), kwargs.get("prefix", "")
        for key in self._plain_keys():
            if (inner := f"{prefix}exact.{key}") in state:
                state[prefix + key] = state.pop(inner)
        versions = getattr(state, "_metadata", {})
        for path in self._exact_paths():
            if (inner := f"{prefix}exact.{path}".rstrip(".")) in versions:
                versions[(prefix + path).rstrip(".")] = versions[inner]
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if plain := [key for key in self._plain_keys() if prefix + key in state_dict]:
            self._load_with_versions({key: state_dict[prefix + key] for key in plain})
            state_dict |= {f"{prefix}exact.{key}": state_dict.pop(prefix + key) for key in plain}
            # A checkpoint from before the swap knows nothing of the rule.
            rules = {
                key: value
                for key, value in super().state_dict().items()
                if not key.startswith("exact.")
            }
            if not any(prefix + key in state_dict for key in rules):
                state_dict |= {prefix + key: value for key, value in rules.items()}
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _load_with_versions(self, entries: dict[str, Any]) -> None:
        """torch looks for the exact module's format versions under `exact`, and takes it for an old one.

        So load its entries once more at the end, as entries of today's format.
        """

        exact: Any = self._modules["exact"]

        def load(*_: Any) -> None:
            handle.remove()
            state = exact.state_dict()
            state.update(
                {
                    key: each
                    for key, each in entries.items()
                    if np.shape(each) == np.shape(state[key])
                }
            )
            exact.load_state_dict(state, strict=False)

        handle = self.register_load_state_dict_post_hook(load)

    def _exact_paths(self) -> list[str]:
        exact = self._modules.get("exact")
        return [] if exact is None else [path for path, _ in exact.named_modules()]

    def _plain_keys(self) -> list[str]:
        """The exact module's keys, less any that would pass for one of our children."""
        exact = self._modules.get("exact")
        keys = () if exact is None else exact.state_dict()
        return [key for key in keys if key.partition(".")[0] not in self._modules]


def _child_name(index: int) -> str:
    return ("exact", "rule")[index] if index < 2 else f"rule_{index}"


def _parts(swap: Swap) -> list[Any]:
    """The exact function, and then the rules from inner to outer."""
    return [swap.exact.function, *[each.rule for each in reversed(swap.decorations)]]
