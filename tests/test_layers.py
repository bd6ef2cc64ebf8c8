"""A folder imports only from the folders above it."""

import ast
from pathlib import Path

import pytest

import qiln

CORE = {"ir", "ops"}
ALLOWED = {
    "ir": set(),
    "ops": {"ir"},
    "transforms": CORE,
    "optimize": CORE,
    "text": CORE,
    "exporters": CORE | {"optimize"},
    "native": CORE,
    "trace": CORE,
    "numpy": CORE | {"trace"},
    "api": CORE | {"transforms", "optimize", "text", "exporters", "native", "trace", "numpy"},
    "quantum": CORE | {"trace", "numpy", "api"},
    "plugin": CORE | {"trace", "numpy", "api", "quantum"},
    "inspection": CORE
    | {"transforms", "optimize", "text", "exporters", "native", "trace", "numpy", "api", "quantum"},
}
ROOT = Path(qiln.__file__).parent


def imported_folders(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (name.split(".")[1] for name in names if name.startswith("qiln."))


@pytest.mark.parametrize("folder", sorted(path.parent.name for path in ROOT.glob("*/__init__.py")))
def test_imports_go_one_way(folder):
    for path in (ROOT / folder).rglob("*.py"):
        assert set(imported_folders(path)) <= ALLOWED[folder] | {folder}, path
