"""The exact function's own gradient."""

from gradswap._protocol.rule import Rule


class Native(Rule):
    """The function's own gradient where it has one, and zeros on a call whose result is a constant."""

    __module__ = "gradswap"

    def traits(self) -> Rule.Traits:
        return Rule.Traits(name="native", native=True)

    def __reduce__(self) -> str:
        return "native"

    def __repr__(self) -> str:
        return "gradswap.native"


native = Native()
