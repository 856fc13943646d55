"""Every example runs, and beats the baseline that it prints."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
# name -> a test of the last two figures printed: the baseline, and the result
LEARNS = {
    "quickstart": lambda cut, swapped: swapped >= max(93, cut + 5),
    "quantization": lambda afterwards, trained: trained >= max(90, afterwards + 5),
    "find_the_cut": lambda cut, repaired: repaired >= max(90, cut + 10),
    "guided_saliency": lambda plain, guided: guided > plain + 10,
    "ternary_weights": lambda afterwards, trained: trained >= max(93, afterwards + 5),
    "discrete_latents": lambda cut, swapped: swapped < cut / 2,
    "spiking": lambda cut, swapped: swapped >= max(93, cut + 5),
    "routing": lambda before, after: before < 30 and after > 90,
    "where_to_crop": lambda before, after: before > 5 and after < 1,
    "jpeg_message": lambda without, through: through >= max(90, without + 15),
    "fit_ode": lambda guess, fitted: guess > 50 and fitted < 3,
    "learn_costs": lambda before, after: before < 40 and after > 85,
    "conductivity": lambda guess, recovered: guess > 99 and recovered < 25,
    "mesh_projection": lambda before, after: after < before / 100,
    "lookup_table": lambda start, end: start > 30 and end <= 1,
    "only_what_is_asked": lambda everything, one: (everything, one) == (3, 1),
    "learned_gradient": lambda before, after: before > 1 and after < 0.15,
    "branches": lambda before, after: (before, after) == (7, 0),
}


def test_none_is_missing():
    assert {file.stem for file in EXAMPLES.glob("*.py")} == {*LEARNS, "digits"}


@pytest.mark.parametrize("name", LEARNS)
def test_example(name, capsys, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    printed = capsys.readouterr().out
    assert LEARNS[name](*map(float, re.findall(r": ([\d.]+)", printed)[-2:])), printed
    assert name != "quickstart" or re.search(r"\ntest accuracy: \d\d\.\d%\n$", printed)
