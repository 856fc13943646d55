"""Works out a plan from a spec and a signature."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from gradswap._arguments.parameters import (
    KEYWORD_ONLY,
    POSITIONAL,
    STAR_STAR,
    Argument,
    Selection,
    bind,
    match,
    match_builtin,
    names_in,
    required_in,
)
from gradswap._arguments.plan import (
    ARRAY,
    CONSTANT,
    FLOATING,
    FLOATING_SUBCLASS,
    INTEGER,
    Plan,
    RuleSpec,
    Share,
    Signature,
    Spec,
    refusal,
)
from gradswap._arguments.schemas import Builtin
from gradswap._arguments.tree import is_builtin, is_shareable, paths
from gradswap._errors import GradSwapError, listing


def make_plan(spec: Spec, signature: Signature) -> Plan:
    return (cached_plan if all(map(is_shareable, signature[1])) else _plan)(spec, signature)


def _plan(spec: Spec, signature: Signature) -> Plan:
    return _Planner(spec, signature).plan()


cached_plan = lru_cache(maxsize=1024)(_plan)


class _Planner:
    def __init__(self, spec: Spec, signature: Signature) -> None:
        self.spec, self.signature = spec, signature
        self.keywords, self.trees, self.kinds = signature
        self.count = len(self.trees) - len(self.keywords)
        borrowed = max((required_in(rule.parameters) for rule in spec.rules), key=len)
        everything = bind(spec.parameters, self.count, self.keywords, borrowed or spec.builtin)
        if spec.builtin:  # keywords come in any order
            places = {name: place for place, name in enumerate(spec.builtin)}
            everything[self.count :] = sorted(
                everything[self.count :], key=lambda each: places.get(each.name, len(places))
            )
        everything = [each for each in everything if each.given or each.name not in spec.hidden]

        known = {each.source: each.name for each in everything}
        self.names = tuple(
            known.get(source, f"args[{source}]") for source in range(len(self.trees))
        )
        self.paths: list[str] = []
        self.spans: list[tuple[int, int]] = []
        for name, tree in zip(self.names, self.trees, strict=True):
            start = len(self.paths)
            self.paths += paths(tree, name)
            self.spans.append((start, len(self.paths)))

        is_method = spec.method and self.count > 0 and self.kinds[0] >= CONSTANT
        self.instance = everything[0] if is_method else None
        self.arguments = everything[is_method:]
        self.for_rules = {name for name in self.keywords if self._is_for_rules_alone(name)}

    def plan(self) -> Plan:
        spec, everything = self.spec, range(len(self.trees))
        unclaimed = set(self._floating(everything))
        shares, native = [], set[int]()
        reached = True
        for index, rule in enumerate(spec.rules):
            share = self._share(index, rule, unclaimed)
            if rule.owns == "native":
                native |= set(share.owned)
            elif reached or share.owned:
                shares.append(share)
            unclaimed -= set(share.owned)
            is_native = rule.owns == "native" and (reached or bool(share.owned))
            reached = (reached and rule.wrt is not None) or bool(unclaimed)
            if is_native and rule.wrt is None:
                break

        own = None
        if is_native or native or (reached and rule.wrt is not None and not spec.numpy):
            own, unclaimed = tuple(sorted(native | unclaimed)), set()
        if unclaimed:
            shares.append(refusal(self._title(spec.rules[0]), tuple(sorted(unclaimed))))

        keywords = [(name, self.count + i) for i, name in enumerate(self.keywords)]
        selection = Selection(
            tuple(range(self.count)),
            tuple(each for each in keywords if each[0] not in self.for_rules),
        )
        tensors = self._tensors(everything)
        batched = tensors if spec.batched is None else self._leaves(self._named(spec.batched))
        kinds = set(self.kinds)
        return Plan(
            self.signature,
            f"{spec.name}({', '.join(self.paths)}) {self.kinds}",
            self.names,
            tuple(self.spans),
            tuple(self.paths),
            any(self.trees),
            selection,
            any(share.mutable and spec.rules[share.rule].owns != "receives" for share in shares),
            tensors,
            batched,
            tuple(sorted({leaf for share in shares for leaf in share.tensors})),
            tuple(shares),
            own,
            is_native or bool(native),
            not tensors and (ARRAY in kinds or (bool(kinds) and self.instance is None)),
        )

    def _share(self, index: int, rule: RuleSpec, unclaimed: set[int]) -> Share:
        title = self._title(rule)
        given = [each.source for each in self.arguments if each.given]
        named = None if rule.wrt is None else self._named(rule.wrt)
        selection = Selection((), ())
        if rule.reads == "matched":
            selection = self._select(rule, named, title)
        read = range(len(self.trees)) if rule.reads == "all" else selection.sources()
        read = [source for source in read if source < len(self.trees)]

        if named is not None:
            sources = named
            if rule.owns == "receives" and (
                left := self._floating(s for s in named if s not in read)
            ):
                raise GradSwapError(
                    f"{title}: wrt selects `{self.paths[left[0]]}`, which the approximation does "
                    "not take. Add it to the approximation's parameters."
                )
        elif rule.owns == "receives":
            sources = [source for source in given if source in read]
        else:
            sources = [source for source in given if self.names[source] not in self.for_rules]
        sources = [source for source in sources if self._floating([source])]
        if named is None and rule.owns == "first":
            sources = sources[:1]

        if rule.owns == "all":
            read += sources  # a written gradient is checked against arguments that it does not take
        leaves = self._leaves(sorted(set(read)))
        owned = tuple(leaf for leaf in self._floating(sources) if leaf in unclaimed)
        return Share(
            index,
            title,
            owned,
            tuple(leaf for leaf in leaves if self.kinds[leaf] < CONSTANT),
            tuple(sorted(set(self._floating(read)) - set(owned))),
            tuple(leaf for leaf in leaves if self.kinds[leaf] >= CONSTANT),
            tuple(
                each - len(self.trees) for each in selection.sources() if each >= len(self.trees)
            ),
            tuple(sources),
            selection,
            not any(self.trees) and selection == (tuple(range(len(self.trees))), ()),
            self._first_mutable(read, selection),
            f"{selection}{owned}{self.signature}",
        )

    def _select(self, rule: RuleSpec, named: list[int] | None, title: str) -> Selection:
        if rule.parameters is None:
            return self._select_for_builtin(rule.builtin, named)
        declared = names_in(rule.parameters)
        offered = [
            each
            for each in self.arguments
            if each.name not in self.for_rules or each.name in declared
        ]
        return match(rule.parameters, offered, self.instance, self.count, title)

    def _select_for_builtin(self, builtin: Builtin, named: list[int] | None) -> Selection:
        offered = [each for each in self.arguments if each.name not in self.for_rules]
        offered = [each for each in offered if each.given or each.name not in self.spec.unset]
        tensors = [each for each in offered if each.given and self._tensors([each.source])]
        if builtin.unary:
            tensors = [each for each in tensors if not named or each.source in named][:1]
        return match_builtin(builtin, offered, tensors)

    def _first_mutable(self, read: list[int], selection: Selection) -> str:
        """Something among these values that could change before backward, or that asks for a write."""
        stable = (FLOATING, INTEGER, CONSTANT)
        found = [self.paths[leaf] for leaf in self._leaves(read) if self.kinds[leaf] not in stable]
        found += [self.names[source] for source in read if not is_builtin(self.trees[source])]
        for each in self.arguments:
            by_default = not each.given and each.name in self.spec.mutable_defaults
            if each.source in selection.sources() and (by_default or each.name == "inplace"):
                found.append(each.name)
        return found[0] if found else ""

    def _named(self, names: Sequence[str | int]) -> list[int]:
        """The given values that these names and positions stand for."""
        found: list[Argument] = []
        for name in names:
            if isinstance(name, int):
                hits = self.arguments[name:][:1] if name >= -len(self.arguments) else []
            else:
                hits = [each for each in self.arguments if name in (each.name, each.group)]
            declared = (each.parameters for each in chain[Any]([self.spec], self.spec.rules))
            if not hits and not any(name in names_in(each) for each in declared):
                raise GradSwapError(
                    f"`{self.spec.name}` has no argument {name!r} in this call. Use a name or "
                    f"position among {listing(each.name for each in self.arguments)}."
                )
            found += hits
        return list(dict.fromkeys(each.source for each in found if each.given))

    def _is_for_rules_alone(self, keyword: str) -> bool:
        spec = self.spec
        if keyword in (*names_in(spec.parameters), *spec.documented) or names_in(
            spec.parameters, STAR_STAR
        ):
            return False
        return any(
            keyword in names_in(rule.parameters, POSITIONAL, KEYWORD_ONLY) for rule in spec.rules
        )

    def _title(self, rule: RuleSpec) -> str:
        return f"`{self.spec.name}` with the gradient of `{rule.name}`"

    def _leaves(self, sources: Any) -> tuple[int, ...]:
        return tuple(leaf for source in sources for leaf in range(*self.spans[source]))

    def _tensors(self, sources: Any) -> tuple[int, ...]:
        return tuple(leaf for leaf in self._leaves(sources) if self.kinds[leaf] < CONSTANT)

    def _floating(self, sources: Any) -> tuple[int, ...]:
        return tuple(
            leaf
            for leaf in self._leaves(sources)
            if self.kinds[leaf] in (FLOATING, FLOATING_SUBCLASS)
        )
