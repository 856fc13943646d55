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
    OBJECT,
    UNSERVED,
    Plan,
    RulePlan,
    RuleSpec,
    Signature,
    Spec,
)
from gradswap._arguments.schemas import Builtin
from gradswap._arguments.tree import is_builtin, is_shareable, paths
from gradswap._errors import GradSwapError
from gradswap._names import listing


def make_plan(spec: Spec, signature: Signature) -> Plan:
    return (cached_plan if all(map(is_shareable, signature[1])) else _plan)(spec, signature)


def _plan(spec: Spec, signature: Signature) -> Plan:
    return _Planner(spec, signature).plan()


cached_plan = lru_cache(maxsize=1024)(_plan)


def select(spec: Spec, signature: Signature, rule: RuleSpec) -> Selection:
    """How to call a further function of a rule."""
    return _Planner(spec, signature).select(rule, None)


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
        # Keywords that a rule declares and the exact function does not.
        self.for_rules = {name for name in self.keywords if self._is_for_rules_alone(name)}

    def plan(self) -> Plan:
        everything = range(len(self.trees))
        parts, native, zeros_if_constant = self._divide()
        keywords = [(name, self.count + i) for i, name in enumerate(self.keywords)]
        tensors, batched = self._tensors(everything), self.spec.batched
        ruled = [(part, self.spec.rules[part.rule]) for part in parts if part.rule != UNSERVED]
        return Plan(
            signature=self.signature,
            key=f"{self.spec.name}({', '.join(self.paths)}) {self.kinds}",
            names=self.names,
            default_names=tuple(
                (each.name, each.source - len(everything))
                for each in self.arguments
                if not each.given
            ),
            spans=tuple(self.spans),
            paths=tuple(self.paths),
            nested=any(self.trees),
            selection=Selection(
                tuple(range(self.count)),
                tuple(each for each in keywords if each[0] not in self.for_rules),
            ),
            freezes=any(part.mutable and not rule.has_stand_in for part, rule in ruled),
            tensors=tensors,
            batched=tensors if batched is None else self._leaves(self._named(batched)),
            watched=tuple(sorted({leaf for part in parts for leaf in part.tensors})),
            parts=tuple(parts),
            observed=tuple(part for part, rule in ruled if rule.observes),
            saves_outputs=any(rule.reads_output for _, rule in ruled),
            reruns=any(rule.reruns for _, rule in ruled),
            has_objects=OBJECT in self.kinds[self.instance is not None :]
            or not all(map(is_builtin, self.trees)),
            native=native,
            zeros_if_constant=zeros_if_constant,
            tensorless=not tensors
            and (ARRAY in self.kinds or (bool(self.kinds) and self.instance is None)),
        )

    def _divide(self) -> tuple[list[RulePlan], tuple[int, ...] | None, bool]:
        """Give each floating tensor to the outermost rule that takes it."""
        spec, left = self.spec, set(self._floating(range(len(self.trees))))
        parts, native = [], set[int]()
        # A rule with no `wrt` hides those below it, unless it leaves them a tensor.
        visible = True
        for index, rule in enumerate(spec.rules):
            part = self._part(index, rule, left)
            active = visible or bool(part.served)
            if rule.native:
                native |= set(part.served)
            elif active:
                parts.append(part)
            left -= set(part.served)
            visible = (visible and rule.wrt is not None) or bool(left)
            if rule.native and active and rule.wrt is None:
                break
        asked = (rule.native and active) or bool(native)
        if asked or (visible and rule.wrt is not None and not spec.numpy):
            return parts, tuple(sorted(native | left)), asked
        if left:
            parts.append(RulePlan(UNSERVED, self._title(spec.rules[0]), tuple(sorted(left))))
        return parts, None, False

    def _part(self, index: int, rule: RuleSpec, left: set[int]) -> RulePlan:
        count = len(self.trees)
        named = None if rule.wrt is None else self._named(rule.wrt)
        selection = self.select(rule, named) if rule.has_function else Selection((), ())
        taken = [source for source in selection.sources() if source < count]
        values = self._served_values(rule, named, taken)
        # A gradient is checked against its argument, so that is read even if it is not taken.
        read = sorted({*taken, *values, *range(count if rule.reads_all else 0)})
        read = read if rule.reads_arguments else []
        leaves = self._leaves(read)
        served = tuple(leaf for leaf in self._floating(values) if leaf in left)
        return RulePlan(
            rule=index,
            title=self._title(rule),
            served=served,
            served_values=tuple(values),
            tensors=tuple(leaf for leaf in leaves if self.kinds[leaf] < CONSTANT),
            unserved=tuple(sorted(set(self._floating(read)) - set(served))),
            others=tuple(leaf for leaf in leaves if self.kinds[leaf] >= CONSTANT),
            selection=selection,
            in_order=not any(self.trees) and selection == (tuple(range(count)), ()),
            mutable=self._reads_mutable(read, selection),
        )

    def _served_values(
        self, rule: RuleSpec, named: list[int] | None, taken: list[int]
    ) -> list[int]:
        # A stand-in has a gradient only for what its function takes.
        limited = rule.has_stand_in and rule.has_function
        if named is None:
            values = [
                each.source
                for each in self.arguments
                if each.given
                and (each.source in taken if limited else each.name not in self.for_rules)
                and self._floating([each.source])
            ]
            return values[:1] if rule.first_only else values
        if limited and (missed := self._floating(each for each in named if each not in taken)):
            raise GradSwapError(
                f"{self._title(rule)}: wrt selects `{self.paths[missed[0]]}`, which the "
                "approximation does not take. Add it to the approximation's parameters."
            )
        return [source for source in named if self._floating([source])]

    def select(self, rule: RuleSpec, named: list[int] | None) -> Selection:
        if rule.parameters is None:
            return self._select_for_builtin(rule.builtin, named)
        declared = names_in(rule.parameters)
        offered = [
            each
            for each in self.arguments
            if each.name not in self.for_rules or each.name in declared
        ]
        return match(rule.parameters, offered, self.instance, self.count, self._title(rule))

    def _select_for_builtin(self, builtin: Builtin, named: list[int] | None) -> Selection:
        offered = [each for each in self.arguments if each.name not in self.for_rules]
        offered = [each for each in offered if each.given or each.name not in self.spec.unset]
        tensors = [each for each in offered if each.given and self._tensors([each.source])]
        if builtin.unary:
            tensors = [each for each in tensors if not named or each.source in named][:1]
        return match_builtin(builtin, offered, tensors)

    def _reads_mutable(self, read: list[int], selection: Selection) -> bool:
        """Whether something among these values could change before backward."""
        stable = (FLOATING, INTEGER, CONSTANT)
        defaults = [
            each for each in self.arguments if not each.given and each.source in selection.sources()
        ]
        return (
            any(self.kinds[leaf] not in stable for leaf in self._leaves(read))
            or not all(is_builtin(self.trees[source]) for source in read)
            or any(each.name in self.spec.mutable_defaults for each in defaults)
        )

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
