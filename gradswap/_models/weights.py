"""`apply`: a function on some weights of a model, at each use."""

import difflib
import re
import threading
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from fnmatch import fnmatchcase
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gradswap._arguments.plan import is_floating
from gradswap._arguments.tree import leaves_of
from gradswap._errors import GradSwapError
from gradswap._names import listing, name_of, public
from gradswap._runtime import dynamo, internals
from gradswap._state.portable import portable

from .cuts import find_cuts
from .readers import is_idle, may_checkpoint, readers, writes_through_data

Weight = tuple[nn.Module, str]  # its owner, and its name there
InFront = list[tuple[Weight, Any]]  # what stands in for each


@public("gradswap")
def apply(
    model: nn.Module, function: Callable[..., Tensor], *, to: str | Iterable[str]
) -> "Applied":
    """Pass the weights that match the patterns through `function`, whenever the model uses them.

    >>> import gradswap
    >>> model = nn.Sequential(nn.Linear(2, 1, bias=False))
    >>> handle = apply(model, gradswap.ops.sign, to="*.weight")
    >>> model(torch.tensor([1.0, 0.0])).abs().item()
    1.0
    >>> handle.remove()

    The patterns are `fnmatch`'s, over the names in `named_parameters()`. Classes, parameters and
    `state_dict` stay as they are. A tied weight goes through the function in each of its places.
    """
    if not isinstance(model, nn.Module) or not callable(function):
        raise GradSwapError("apply takes a module, a function, and to=patterns.")
    named = {
        name: each
        for name, each in model.named_parameters(remove_duplicate=False)
        if is_floating(each)
    }
    chosen = {
        id(named[name]) for name in _matches([to] if isinstance(to, str) else list(to), named)
    }
    paths = [name for name, each in named.items() if id(each) in chosen]
    weights = {
        path: (model.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2])
        for path in paths
    }
    taken = {each for module in model.modules() for each, _ in _uses(module)}
    if again := [path for path, weight in weights.items() if weight in taken]:
        raise GradSwapError(
            f"apply: `{again[0]}` already goes through a function. Remove that one, or compose the two."
        )
    handle = Applied(function, weights)
    modules = {path: list(readers(model, path)) for path in paths}
    for path, weight in weights.items():
        if obstacle := _obstacle(model, weight, modules[path]):
            raise GradSwapError(f"apply cannot stand in for `{path}`: {obstacle}")
    for path, weight in weights.items():
        for module in modules[path]:
            if not isinstance(vars(module).get("forward"), Applied.Forward):
                module.forward = Applied.Forward(module)
            if (weight, handle) not in _uses(module):
                _uses(module).append((weight, handle))
                handle.forwards.append(vars(module)["forward"])
    dynamo.forget_graphs()
    return handle


@public("gradswap")
class Applied:
    """What `apply` did. `names` are those of the weights."""

    def __init__(self, function: Callable[..., Tensor], weights: dict[str, Weight]) -> None:
        self.names, self.weights = tuple(weights), weights
        self.forwards: list[Applied.Forward] = []
        self.function, self.lock = self._tried(function), threading.RLock()

    def set(self, **settings: Any) -> None:
        """Give the function these keywords from now on."""
        self.function = self._tried(partial(self.function, **settings))

    def bake(self) -> None:
        """Write the function's results into the weights, and remove it."""
        with torch.no_grad():
            for weight in {_stored(each) for each in self.weights.values()}:
                weight.copy_(self.function(weight))
        self.remove()

    def remove(self) -> None:
        """Use the weights as they are again."""
        for forward in self.forwards:
            forward.uses = [use for use in forward.uses if use[1] is not self]
            if not forward.uses and vars(forward.module).get("forward") is forward:
                del forward.module.forward
                vars(forward.module).update({"forward": forward.own} if forward.own else {})
        self.forwards, self.weights = [], {}
        dynamo.forget_graphs()

    def _tried(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Fail now, and not in the middle of a step: once for each kind of weight."""
        if not self.weights:
            raise GradSwapError("This function was removed or baked. Call apply again.")
        kinds = {
            (each.shape, each.dtype): (name, each)
            for name in reversed(self.names)
            for each in [_stored(self.weights[name])]
        }
        for (shape, dtype), (name, weight) in kinds.items():
            # A sharded weight has only a part of its values here.
            sample = torch.ones(shape, dtype=dtype, device=weight.device, requires_grad=True)
            if not sample.is_meta and (cuts := find_cuts(_like, function, sample, name)):
                raise GradSwapError(
                    f"apply: `{name_of(function)}` would stop the gradient of `{name}` at "
                    f"`{cuts[0].operation}`. Decorate it with grad_from(gradswap.identity), or write "
                    f"{cuts[0].fix}"
                )
        return function

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"function": portable(self.function), "lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())

    class Forward:
        """A module's `forward`, during which the results stand in front of the weights.

        Hooks would do less: `module.forward(x)` skips them, and torch.compile ignores new ones.
        """

        __module__ = "gradswap"

        def __init__(self, module: nn.Module) -> None:
            self.module, self.own = module, vars(module).get("forward")
            self.may_checkpoint = may_checkpoint(module)
            self.uses: list[tuple[Weight, Applied]] = []

        @property
        def __wrapped__(self) -> Callable[..., Any]:  # where `inspect` finds the signature
            return self.own or MethodType(type(self.module).forward, self.module)

        def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
            if self.own:
                return self.own(*args, **kwargs)
            return type(self.module).forward(self.module, *args, **kwargs)

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            if not self.uses or is_idle(self.module):
                return self._run(args, kwargs)
            # Threads share the module, and one must not see another's results come and go.
            with nullcontext() if is_dynamo_compiling() else self.uses[0][1].lock:
                results = [
                    (weight, handle.function(_stored(weight))) for weight, handle in self.uses
                ]
                before, versions = _put_in_front(results), _versions(results)
                try:
                    output = self._run(args, kwargs)
                finally:
                    _put_in_front(before)
            if versions != _versions(results):
                raise GradSwapError(
                    f"apply: `{type(self.module).__name__}` changes a weight in place in its forward, "
                    "which would reach only the function's result. Do that after the optimizer's step."
                )
            if not is_dynamo_compiling() and self.may_checkpoint:
                _again_in_backward(results, output)
            return output


def _put_in_front(results: InFront) -> InFront:
    """Let the owners' attributes give these, and None the weight. It returns what undoes that."""
    before = [((owner, name), vars(owner).get(name)) for (owner, name), _ in results]
    for (owner, name), result in results:
        if result is None:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = result
    return before


def _versions(results: InFront) -> list[int]:
    if is_dynamo_compiling() or torch.is_inference_mode_enabled():
        return []
    return [internals.version_of(result) for _, result in results]


def _again_in_backward(results: InFront, output: Any) -> None:
    """A checkpoint inside a forward runs its part again, and must see the same results."""

    def put_back(_: Any) -> None:
        _put_in_front(results)
        internals.at_end_of_pass(partial(_put_in_front, [(weight, None) for weight, _ in results]))

    if tensors := [each for each in leaves_of(output) if is_floating(each) and each.requires_grad]:
        torch.autograd.graph.register_multi_grad_hook(tensors, put_back, mode="any")


def _obstacle(model: nn.Module, weight: Weight, modules: list[nn.Module]) -> str:
    """A use of the weight that would miss the function's result."""
    (owner, name), stored = weight, _stored(weight)
    if not modules:
        return "no forward in this model reads it. Pass the module that does."
    if re.search("_(orig|[gv])$", name) and isinstance(
        vars(owner).get(name.rpartition("_")[0]), Tensor
    ):
        return (
            "a hook computes another weight from it. Make that permanent first (`prune.remove`), "
            "or use torch.nn.utils.parametrizations."
        )
    if owner in modules and writes_through_data(owner, name):
        return "its forward writes into it through `.data`. Do that after the optimizer's step."
    for module in model.modules():
        for key, value in vars(module).items():
            if (
                key[0] != "_"
                and type(value) in (list, tuple, dict)
                and any(each is stored for each in leaves_of(value))
            ):
                return (
                    f"`{type(module).__name__}.{key}` holds it too. Use an nn.ParameterList there."
                )
    return ""


def _like(function: Callable[..., Tensor], weight: Tensor, name: str) -> Tensor:
    result = function(weight)
    if not isinstance(result, Tensor) or (result.shape, result.dtype) != (
        weight.shape,
        weight.dtype,
    ):
        raise GradSwapError(
            f"apply: `{name_of(function)}` must return a tensor with the shape and dtype of `{name}`."
        )
    return result


def _stored(weight: Weight) -> Tensor:
    if (stored := internals.parameter_table(weight[0]).get(weight[1])) is None:
        raise GradSwapError(
            f"apply: `{weight[1]}` is no longer a parameter of its {type(weight[0]).__name__}. "
            "Call remove() before pruning or parametrizing it."
        )
    return stored


def _uses(module: nn.Module) -> list[tuple[Weight, Applied]]:
    forward = vars(module).get("forward")
    return forward.uses if isinstance(forward, Applied.Forward) else []


def _matches(patterns: list[str], names: Iterable[str]) -> list[str]:
    if not patterns or not all(isinstance(each, str) for each in patterns):
        raise GradSwapError("apply: to= takes a pattern or several, such as '*.weight'.")
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            near = difflib.get_close_matches(pattern.replace("*", ""), list(names), 5, 0)
            raise GradSwapError(
                f"apply: no parameter matches {pattern!r}. The nearest are {listing(near)}."
            )
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
