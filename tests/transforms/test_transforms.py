"""Every cell of the table in docs/transforms.md."""

from pathlib import Path

import pytest
import torch
from helpers import same_bits
from torch.testing import assert_close
from transform_table import GROUPS, TRANSFORMS

from gradswap import GradSwapError

TEXT = (Path(__file__).parents[2] / "docs" / "transforms.md").read_text()
HEADER, _, *ROWS = [line.strip("| ").split(" | ") for line in TEXT.split("\n\n")[2].splitlines()]
CELLS = [
    pytest.param(
        transform,
        build,
        kind,
        {"with `jvp`": "yes" if has_jvp else "error"}.get(cell := row[HEADER.index(column)], cell),
        id=f"{row[0]}-{index}-{column}-{pattern}",
    )
    for row in ROWS
    for index, transform in enumerate(TRANSFORMS[row[0]])
    for patterns, kind, column, has_jvp in GROUPS
    for pattern, build in patterns.items()
]


def test_the_table_is_whole():
    assert [row[0] for row in ROWS] == list(TRANSFORMS)
    assert {cell for row in ROWS for cell in row[1:]} == {"yes", "error", "with `jvp`"}


@pytest.mark.parametrize(("transform", "build", "kind", "promise"), CELLS)
def test_cell(transform, build, kind, promise):
    torch.compiler.reset()
    x = torch.tensor([[1.35, -0.7, 2.7], [-1.45, 0.4, -3.6]])
    if promise == "error":
        with pytest.raises(GradSwapError, match=r"`(fix_\w+|g|swapped|<lambda>)`"):
            transform(build(*kind), x)
        return
    values, derivatives = transform(build(*kind), x)
    reference = build(*kind)
    reference.reference = True
    expected_values, expected_derivatives = transform(reference, x)
    same_bits(values + 0.0, expected_values + 0.0)  # the oracle loses the sign of zero
    assert_close(derivatives, expected_derivatives, rtol=1e-4, atol=1e-4)
