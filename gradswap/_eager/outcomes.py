"""What came of a stand-in's runs, where the same call always does the same and need not run again."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradswap._eager.replay import Replay
from gradswap._runtime.witness import SMALL

_MAX_OUTCOMES = 64


class Outcome(NamedTuple):
    replay: Replay
    numbers: list[Any]
    constants: list[Tensor]  # that the run made


class Outcomes:
    """A call counts as known once a second run has drawn no random number, and matched the first."""

    def __init__(self) -> None:
        self.known: dict[Any, Outcome] = {}
        self.seen_once: dict[Any, Outcome] = {}
        self.varies = False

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
            self.varies = self.varies or drew or not is_same
        table = self.seen_once if old is None or self.varies else self.known
        if len(table) >= _MAX_OUTCOMES:
            table.clear()
        table[key] = new
