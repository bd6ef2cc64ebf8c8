"""The manual's examples run, and its lists are the compiler's."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_examples(page, tmp_path):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    assert "assert" in script.read_text()
    runpy.run_path(str(script))


def test_the_lists_of_functions_are_current():
    names = runpy.run_path(str(ROOT / "docs" / "list_functions.py"))
    listed = names["PAGE"].read_text()
    assert names["circuits_page"]() == names["CIRCUITS"].read_text()
    assert names["api_page"]() == names["API"].read_text()
    # Each release of NumPy adds and drops a few functions, and those are left to it.
    assert names["page"]().partition("### Left")[0] == listed.partition("### Left")[0]


def test_the_demo_runs(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    assert re.search(r"(?s)compile time.*speed-up.*compiled 1 time", capsys.readouterr().out)


def test_the_ode_example_finds_its_rates(capsys):
    runpy.run_path(str(ROOT / "examples" / "fit_ode.py"), run_name="__main__")
    assert "fitted rates [1.1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("vqe_h2", "ground energy -1.13727"),
        ("qaoa_maxcut", "cuts 12 edges"),
        ("grover", "found 12345"),
        ("shor", "21 = 3 x 7"),
        ("repetition_code", "3 qubits fail at a rate of 0.1040"),
    ],
)
def test_the_quantum_examples_find_their_known_answers(name, words, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert words in capsys.readouterr().out
