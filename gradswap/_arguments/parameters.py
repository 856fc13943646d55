"""Signatures as plain tuples, and the matching of a rule's parameters to a call's arguments."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from gradswap._arguments.schemas import Builtin
from gradswap._errors import GradSwapError
from gradswap._names import listing

# Python 3.14 evaluates the annotations, whose names may exist only for type checkers.
_LENIENT: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _LENIENT = {"annotation_format": Format.FORWARDREF}

POSITIONAL_ONLY, POSITIONAL, STAR, KEYWORD_ONLY, STAR_STAR = range(5)

# (name, kind, whether it has a default) for each parameter; None where there is no signature.
Parameters = tuple[tuple[str, int, bool], ...] | None


def read_signature(function: Any) -> tuple[Parameters, tuple[Any, ...]]:
    """The parameters, and the default of each (None where it has none)."""
    if isinstance(function, nn.Module) and not hasattr(function, "__signature__"):
        function = function.forward
    try:
        found = inspect.signature(function, **_LENIENT).parameters.values()
    except (TypeError, ValueError):
        return None, ()
    parameters = tuple(
        (each.name, int(each.kind), each.default is not each.empty) for each in found
    )
    return parameters, tuple(None if each.default is each.empty else each.default for each in found)


def names_in(parameters: Parameters, *kinds: int) -> list[str]:
    return [name for name, kind, _ in parameters or () if not kinds or kind in kinds]


def required_in(parameters: Parameters) -> list[str]:
    """The names of the positional parameters with no default."""
    return [name for name, kind, optional in parameters or () if kind < STAR and not optional]


class Argument(NamedTuple):
    """One argument of a call. `source` indexes the given values, followed by the defaults."""

    name: str
    group: str  # the parameter's name: "args" for "args[0]"
    source: int
    given: bool
    keyword: bool  # it can only be passed by name


class Selection(NamedTuple):
    """How to call a function from a call's values."""

    positional: tuple[int, ...]
    keywords: tuple[tuple[str, int], ...]

    def sources(self) -> list[int]:
        return [*self.positional, *[source for _, source in self.keywords]]


def call_with(function: Any, selection: Selection, values: Sequence[Any], *first: Any) -> Any:
    keywords = {}
    for name, source in selection.keywords:
        keywords[name] = values[source]
    return function(*first, *[values[source] for source in selection.positional], **keywords)


def bind(
    parameters: Parameters, count: int, keywords: Sequence[str], borrowed: Sequence[str]
) -> list[Argument]:
    """Name a call's values, in the order of the parameters.

    A function with no signature borrows names from its rule. A call that does not fit is left
    for Python to refuse.
    """
    by_name = {name: count + index for index, name in enumerate(keywords)}
    arguments: list[Argument] = []
    if parameters is None:
        spare = [name for name in borrowed if name not in by_name]
        parameters = (*[(name, POSITIONAL, False) for name in spare[:count]], ("args", STAR, False))
    for index, (name, kind, optional) in enumerate(parameters):
        if kind == STAR:
            arguments += [
                Argument(f"{name}[{i - index}]", name, i, True, False) for i in range(index, count)
            ]
        elif kind < STAR and index < count:
            arguments.append(Argument(name, name, index, True, False))
        elif kind != STAR_STAR and name in by_name:
            arguments.append(Argument(name, name, by_name.pop(name), True, kind == KEYWORD_ONLY))
        elif optional:
            arguments.append(
                Argument(name, name, count + len(keywords) + index, False, kind == KEYWORD_ONLY)
            )
    rest = names_in(parameters, STAR_STAR)
    return arguments + [
        Argument(name, (rest or [name])[0], i, True, True) for name, i in by_name.items()
    ]


def match(
    parameters: Parameters,
    arguments: list[Argument],
    instance: Argument | None,
    count: int,
    title: str,
) -> Selection:
    """Choose the arguments that a rule's function gets.

    `instance` is a method's `self`, and `count` the number of values passed by position.
    """
    required = required_in(parameters)
    if instance is not None and _asks_for_instance(required, arguments, instance):
        arguments = [instance, *arguments]
    by_name = {each.name: each for each in arguments}
    chosen = {name: by_name[name] for name in required if name in by_name}
    if len(chosen) < len(required):
        chosen = {name: each for name, each in chosen.items() if each.keyword}
        in_order = [each for each in arguments if each not in chosen.values()]
        chosen |= zip([name for name in required if name not in chosen], in_order, strict=False)

    positional, keywords, skipped = [], [], False
    for name, kind, optional in parameters or ():
        if kind in (STAR, STAR_STAR):
            continue
        argument = chosen.get(name, None if name in required else by_name.get(name))
        if argument is None and not optional:
            raise GradSwapError(
                f"{title}: the rule requires `{name}`, and the call has only {listing(by_name)}. "
                f"Give `{name}` a default, or pass it by keyword."
            )
        if argument is None:
            skipped = skipped or kind < STAR
        elif kind < STAR and not skipped:
            positional.append(argument.source)
        else:
            keywords.append((name, argument.source))

    used = {*positional, *[source for _, source in keywords]}
    takes_keywords = bool(names_in(parameters, STAR_STAR))
    takes_more = bool(names_in(parameters, STAR)) and not skipped
    for each in arguments:
        if each.source not in used:
            if takes_more and not each.keyword and (each.source < count or not takes_keywords):
                positional.append(each.source)
            elif (
                takes_keywords
                and each.name.isidentifier()
                and each.name not in names_in(parameters)
            ):
                keywords.append((each.name, each.source))
    return Selection(tuple(positional), tuple(keywords))


def match_builtin(
    builtin: Builtin, arguments: list[Argument], tensors: list[Argument]
) -> Selection:
    """A torch builtin gets the tensors, the other arguments that it requires, and those it knows by name."""
    known = [each for each in arguments if each.name in builtin.keywords and each not in tensors]
    required = builtin.positional[: builtin.required]
    missing = len(required) - len(tensors) - sum(each.name in required for each in known)
    positional: list[int] = []
    keywords = [(each.name, each.source) for each in known]
    for each in arguments:
        skips = bool(positional) and each.name in builtin.positional[len(positional) + 1 :]
        if each in tensors and skips:  # as `max` does in clamp(x, max=...)
            keywords.append((each.name, each.source))
        elif each in tensors:
            positional.append(each.source)
        elif each not in known and missing > 0:
            positional.append(each.source)
            missing -= 1
    return Selection(tuple(positional), tuple(keywords))


def _asks_for_instance(required: list[str], arguments: list[Argument], instance: Argument) -> bool:
    names = [each.name for each in arguments]
    if {instance.name, "self", "cls"} & set(required) or len(required) > len(names):
        return True
    # `lambda module, x` on `f(self, x, bits=4)`: the names line up only with `self` in front.
    return len(required) > 1 and required[0] not in names and required[1] == names[0]
