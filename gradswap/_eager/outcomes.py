"""What came of a stand-in's runs, where the same call always does the same and need not run again."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradswap._eager.replay import Replay
from gradswap._runtime.witness import SMALL

_MAX_OUTCOMES = 64
_REST = 1000  # calls without a look, after as many new ones in a row as can be held


class Outcome(NamedTuple):
    replay: Replay
    numbers: list[Any]
    constants: list[Tensor]  # that the run made


class Outcomes:
    """A call counts as known once a second run has drawn no random number, and matched the first."""

    def __init__(self) -> None:
        self.known: dict[Any, Outcome] = {}
        self.seen_once: dict[Any, Outcome] = {}
        self.rest: float = 0
        self._news = 0

    def add(self, key: Any, new: Outcome, drew: bool) -> None:
        if any(
            [
                each.requires_grad or each.numel() > SMALL or not each.is_cpu
                for each in new.constants
            ]
        ):
            return
        if (old := self.seen_once.pop(key, None)) is not None:
            is_same = old[:2] == new[:2] and all(map(torch.equal, old.constants, new.constants))
            self.rest = math.inf if drew or not is_same else self.rest
        self._news = self._news + 1 if old is None else 0
        if self._news % _MAX_OUTCOMES == _MAX_OUTCOMES - 1:
            self.rest = _REST
        table = self.seen_once if old is None or self.rest else self.known
        if len(table) >= _MAX_OUTCOMES:
            table.clear()
        table[key] = new
