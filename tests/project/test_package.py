"""Imports, static types, and the code in the docs."""

import re
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parents[2]
matplotlib.use("Agg")


def test_optional_libraries_are_not_imported():
    program = """
import sys, torch
from gradswap import *
check(grad_from(estimators.smoothed())(ops.round), torch.randn(3))
print(sorted({"scipy", "matplotlib", "dask", "cloudpickle", "torch._dynamo"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_mypy_sees_a_decorated_functions_parameters():
    program = """
import gradswap

@gradswap.grad_from(gradswap.identity)
def quantize(x: float, bits: int = 4) -> float:
    return x

reveal_type(quantize)
quantize(1.0, bits="four")
"""
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--config-file=",
        "--follow-imports=silent",
        "-c",
        program,
    ]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.search(r"x: (builtins\.)?float, bits: (builtins\.)?int =", report), report
    assert (
        'Argument "bits" to "quantize" has incompatible type' in report
        and "Found 1 error" in report
    )


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:::distributed")
@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_page(page, capsys):
    """The blocks of a page run in order; a `text` block is what the block before it prints."""
    text, space = page.read_text(), {"__name__": "page"}
    for language, block in re.findall(r"```(python|text)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, space)
            printed = capsys.readouterr().out
        else:
            assert block == printed
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists(), link
