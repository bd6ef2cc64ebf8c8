"""Runs each pass and transformation on the small programs in the folder that has its name.

A case is a `.qiln` file. It opens with a comment that says what it shows. It ends either with the
line `// expect:` and the result in comments, or with the line `// expect no change`.

To add a case, write the program and one of those two lines, run `make expect`, and read the diff.
A result is recorded only if it passes the verifier and computes the right values on sample inputs.
"""

import os
from pathlib import Path

import pytest
from passes.checks import TRANSFORMATIONS, checked_pass

import qiln
from qiln.optimize import PASSES

FOLDER = Path(__file__).parent
CASES = sorted(FOLDER.glob("*/*.qiln"))
RUNNERS = {name: checked_pass(function) for name, function in PASSES.items()} | TRANSFORMATIONS
EXPECT, NO_CHANGE = "// expect:\n", "// expect no change\n"
IS_RECORDING = os.environ.get("RECORD_EXPECTATIONS") == "1"


def as_comments(program):
    """The program's text from `program` to the closing brace."""
    lines = str(program).splitlines()
    return "".join(f"// {line}\n" for line in lines[1 : lines.index("}") + 1])


@pytest.mark.parametrize("path", CASES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_case(path):
    text = path.read_text()
    before = qiln.parse(text)
    result = as_comments(RUNNERS[path.parent.name](before))
    if text.endswith(NO_CHANGE):
        assert result == as_comments(before)
        return
    source, marker, expected = text.partition(EXPECT)
    assert marker, f"end the file with {EXPECT!r} or {NO_CHANGE!r}"
    assert result != as_comments(before), f"nothing changes. If that is right, write {NO_CHANGE!r}"
    if IS_RECORDING:
        path.write_text(source + EXPECT + result)
    else:
        assert result == expected, "if the new result is right, run `make expect`"


@pytest.mark.parametrize("name", RUNNERS)
def test_every_pass_has_cases(name):
    texts = [path.read_text() for path in CASES if path.parent.name == name]
    assert any(EXPECT in text for text in texts), f"add a case in {FOLDER / name}"
    if name in PASSES:
        assert any(NO_CHANGE in text for text in texts), "add a case that it must leave alone"


@pytest.mark.parametrize(
    ("case", "old", "new"),
    [
        ("simplify/equal_nodes", "sin", "cos"),
        ("lower/strided_shared_array", "f64(1.0)", "f64(2.0)"),
        ("combine-global-phases/controlled", "bool(True)", "bool(False)"),
    ],
)
def test_a_wrong_result_is_refused(case, old, new):
    text = (FOLDER / f"{case}.qiln").read_text()
    with pytest.raises(AssertionError):
        checked_pass(lambda _: qiln.parse(text.replace(old, new)))(qiln.parse(text))
