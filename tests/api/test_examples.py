"""The examples with which the transformations' modules open."""

import doctest
import importlib
from pathlib import Path

import numpy as np
import pytest

import qiln

ROOT = Path(qiln.__file__).parent
MODULES = [
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
    for path in sorted((ROOT / "api").rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_an_example_prints_what_it_says(name):
    results = doctest.testmod(importlib.import_module(name), globs={"np": np, "qiln": qiln})
    assert results.attempted and not results.failed
