"""A mask or an integer tensor with a gradient, which torch allows only to floating ones.

It keeps its dtype, so it still serves as a mask. Where it is used as a number, a floating twin
supplies the gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradswap._arguments.plan import is_floating
from gradswap._arguments.tree import leaves_of, map_leaves
from gradswap._decoration.decorator import grad_from
from gradswap._errors import GradSwapError
from gradswap._rules.identity import identity
from gradswap._runtime import dynamo, internals

from .spellings import plain_form, spelling_of

CASTS = frozenset("bool byte char int long short to type type_as".split())
_MOVES = frozenset(
    "clone contiguous flatten getitem permute reshape squeeze t transpose unsqueeze view".split()
)
_NO_GRADIENT = frozenset("all any deepcopy detach ge gt le lt ne nonzero".split())


class Carrier(Tensor):
    plain: Tensor
    twin: Tensor  # the same values, floating
    choice: Tensor | None  # for an argmax: its one-hot form, along a new last axis
    version: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or internals.dynamo_watches():
            return dynamo.eagerly(_use, func, args, kwargs or {})
        return _use(func, args, kwargs or {})


def carrying(plain: Tensor, twin: Tensor, choice: Tensor | None = None) -> Tensor:
    carrier = plain.as_subclass(Carrier)
    vars(carrier).update(plain=plain, twin=twin, choice=choice, version=_version(plain))
    return carrier


@grad_from(identity, wrt="twin")
def _with_gradient_of(twin: Tensor, value: Tensor) -> Tensor:
    return value


def _use(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, in_place, reflected = spelling_of(func)
    if in_place and torch.is_grad_enabled():
        return _write(func, name, args, kwargs)
    result = _run(func, args, kwargs, _plain)
    tensors = [each for each in leaves_of(result) if isinstance(each, Tensor)]
    if not tensors or name in _NO_GRADIENT or not torch.is_grad_enabled():
        return result
    if args and getattr(args[0], "choice", None) is not None:
        if name in _MOVES:
            return _moved(result, func, args, kwargs)
        if name in (*CASTS, "cpu", "cuda") and result.dtype in (torch.int32, torch.int64):
            return carrying(
                result, _twin(args[0]).to(result.device), args[0].choice.to(result.device)
            )
    if name in CASTS and type(args[0]) is Carrier:
        twins = _twin(args[0]).to(result.device)
    elif name in _SPECIAL:
        twins = _SPECIAL[name](
            result, *(args[1::-1] if reflected else args[:2]), *args[2:], **kwargs
        )
    else:
        twins = NotImplemented
    try:
        twins = _run(func, args, kwargs, _twin) if twins is NotImplemented else twins
    except GradSwapError:
        raise
    except (RuntimeError, IndexError, TypeError) as error:  # the operation wants no float there
        carriers = [each for each in leaves_of((args, kwargs)) if type(each) is Carrier]
        if all(each.plain.dtype is torch.bool for each in carriers):
            return result  # a mask that selects has no slope
        raise _lost(f"is an index for `{name}`") from error
    found = iter(leaves_of(twins))
    return map_leaves(lambda each: _joined(each, next(found)), result)


def _moved(result: Tensor, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """An argmax in another shape is still a choice."""
    index, *rest = args
    places = torch.arange(index.numel(), device=result.device).view(index.shape)
    places = _run(func, (places, *rest), kwargs, _plain)
    choices = index.choice.reshape(-1, index.choice.shape[-1])
    return carrying(result, _twin(index).flatten()[places], choices[places])


def _run(func: Any, args: Any, kwargs: dict[str, Any], form: Callable[[Any], Any]) -> Any:
    return func(*map_leaves(form, args), **map_leaves(form, kwargs))


def _plain(value: Any) -> Any:
    return value.plain if type(value) is Carrier else value


def _twin(value: Any) -> Any:
    if type(value) is not Carrier:
        return value
    if value.version != _version(value.plain):
        raise _lost("was changed in place through a view")
    return value.twin


def _version(tensor: Tensor) -> int:
    return internals.versions([tensor], [0])


def _joined(value: Any, twin: Any) -> Any:
    if not is_floating(twin) or not internals.needs_gradient(twin):
        return value
    tied = _with_gradient_of(
        twin, value.detach().to(value.dtype if is_floating(value) else twin.dtype)
    )
    return tied if is_floating(value) else carrying(value, tied)


def _write(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    target, *rest = args
    if name == "setitem":
        index, value = rest
        is_mask = type(index) is Carrier and index.plain.dtype is torch.bool
        if is_mask and torch.as_tensor(_plain(value)).dim() == 0:
            mask = index.reshape(*index.shape, *[1] * (target.dim() - index.dim()))
            return _write(Tensor.masked_fill_, "masked_fill", (target, mask, value), {})
        if any(type(each) is Carrier and each.dtype is not torch.bool for each in leaves_of(index)):
            raise _lost("is an index for an assignment")
        index = map_leaves(_plain, index)
        if type(target) is not Carrier and type(value) is not Carrier:
            return func(target, index, value)
        if is_floating(target):
            return func(target, index, _twin(value).to(target.dtype))
    elif name == "copy" and is_floating(target):
        return func(target, _twin(rest[0]))
    elif (new := plain_form(func)(target.clone(), *rest, **kwargs)) is not NotImplemented:
        if type(target) is Carrier and type(new) is Carrier:
            target.plain.copy_(new.plain)
            vars(target).update(twin=new.twin, choice=None, version=_version(target.plain))
            return target
        if is_floating(target):
            return target.copy_(new)
    raise _lost("is written into a tensor that is not floating")


def _lost(how: str) -> GradSwapError:
    return GradSwapError(
        f"The integer result of an overridden operation {how}, which passes no gradient. Use it as "
        "a number, or narrow the override with within=. For a choice, multiply by "
        "`gradswap.ops.argmax_onehot`."
    )


def _number(value: Any) -> Any:
    return _twin(value) if type(value) is Carrier else torch.as_tensor(value) * 1.0


def _where(result: Tensor, condition: Any, input: Any = None, other: Any = None) -> Any:
    if input is None:
        return result
    input, other = _number(input), _number(other)
    gap = (input - other).detach().nan_to_num(0, 0, 0)
    return torch.where(_plain(condition), input, other) + _number(condition) * gap


def _lookup(result: Tensor, table: Any, index: Any, *_: Any, **__: Any) -> Any:
    if type(index) is tuple and index and all(map(_takes_all, index[1:])):
        index = index[0]  # table[index, :]
    if getattr(index, "choice", None) is None or not is_floating(table):
        return NotImplemented
    choice = index.choice.to(table.dtype)
    return result + torch.tensordot(choice, table.detach()[: choice.shape[-1]], 1)


def _takes_all(index: Any) -> bool:
    return index is ... or (type(index) is slice and index == slice(None))


def _selected(result: Tensor, input: Any, dim: int, index: Any) -> Any:
    found = _lookup(result.movedim(dim, 0), input.movedim(dim, 0), index)
    return found if found is NotImplemented else found.movedim(0, dim)


def _equal(result: Tensor, input: Any, other: Any) -> Any:
    """`index == k` is the k-th entry of the one-hot form."""
    index, other = (input, other) if getattr(input, "choice", None) is not None else (other, input)
    if getattr(index, "choice", None) is None:
        return result
    count, wanted = index.choice.shape[-1], torch.as_tensor(_plain(other), device=result.device)
    rows = torch.arange(index.numel(), device=result.device).view(index.shape)
    place = wanted.long().clamp(0, count - 1)
    return index.choice.flatten()[rows * count + place] * (place == wanted)


def _one_hot(result: Tensor, tensor: Any, num_classes: int = -1) -> Any:
    if tensor.choice is None:
        return NotImplemented
    return torch.nn.functional.pad(tensor.choice, (0, result.shape[-1] - tensor.choice.shape[-1]))


def _scatter(
    result: Tensor, input: Any, dim: int, index: Any, value: Any = None, **more: Any
) -> Any:
    if getattr(index, "choice", None) is None or more or not isinstance(value, int | float):
        return NotImplemented
    choice = index.choice.transpose(dim % index.dim(), -1).squeeze(-1)
    return result + choice * (value - _number(input).detach())


def _logical(formula: Any) -> Callable[..., Any]:
    return lambda result, *masks: (
        formula(*map(_number, masks)) if result.dtype is torch.bool else NotImplemented
    )


# Operations that take no float, and still have a slope. Each gives something with that gradient.
_SPECIAL: dict[str, Callable[..., Any]] = {
    "where": _where,
    "masked_fill": lambda result, input, mask, value: _where(result, mask, value, input),
    "getitem": _lookup,
    "embedding": lambda result, index, table, *_, **__: _lookup(result, table, index),
    "index_select": _selected,
    "eq": _equal,
    "count_nonzero": lambda result, input, dim=None: (
        _twin(input).sum(dim) if input.dtype is torch.bool else result
    ),
    "one_hot": _one_hot,
    "scatter": _scatter,
    **{
        f"{kind}_{name}": _logical(formula)
        for kind in ("bitwise", "logical")
        for name, formula in {
            "not": lambda a: 1 - a,
            "and": lambda a, b: a * b,
            "or": lambda a, b: a + b - a * b,
        }.items()
    },
}
