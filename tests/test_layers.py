"""The shape of the source: small folders, used through their `__init__`, and imports one way."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import qiln

ROOT = Path(qiln.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.rglob("*.py"))
}
PACKAGES = [name for name, path in FILES.items() if path.name == "__init__.py"]

CORE = {"ir", "ops"}
MIDDLE = CORE | {"analysis"}
FRONT = CORE | {"trace", "numpy"}
BELOW_API = FRONT | MIDDLE | {"transforms", "optimize", "text", "exporters", "native"}
ALLOWED = {
    "ir": set(),
    "ops": {"ir"},
    "analysis": CORE,
    "transforms": MIDDLE,
    "optimize": MIDDLE,
    "text": CORE,
    "exporters": MIDDLE | {"optimize"},
    "native": MIDDLE,
    "trace": CORE,
    "numpy": CORE | {"trace"},
    "api": BELOW_API,
    "simulators": FRONT | {"api", "native"},
    "quantum": FRONT | {"api", "simulators"},
    "interop": FRONT | {"api", "simulators", "quantum", "inspection"},
    "inspection": BELOW_API | {"api", "quantum"},
}


@cache
def imports(module):
    """Each module and name that it imports from qiln, also in functions and for typing alone."""
    found = []
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            found += [alias.name.rpartition(".")[::2] for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            found += [(node.module, alias.name) for alias in node.names]
    return [(source, name) for source, name in found if source.split(".")[0] == "qiln"]


def is_neighbour(module, other):
    return FILES[module].parent == FILES[other].parent


def needed(module):
    """The files that it imports. A name from another folder comes by way of its `__init__`."""
    for source, name in imports(module):
        inner = f"{source}.{name}"
        is_direct = inner in PACKAGES or (inner in FILES and is_neighbour(module, inner))
        yield inner if is_direct else source


@pytest.mark.parametrize("package", PACKAGES)
def test_a_folder_has_at_most_twenty_files(package):
    assert len(list(FILES[package].parent.glob("*.py"))) <= 20


@pytest.mark.parametrize("layer", [name[5:] for name in PACKAGES if name.count(".") == 1])
def test_imports_go_down_the_layers(layer):
    for module in (name for name in FILES if f"{name}.".startswith(f"qiln.{layer}.")):
        layers = {other.split(".")[1] for other in needed(module)}
        assert layers <= ALLOWED[layer] | {layer}, module


def test_no_files_import_each_other_in_a_circle():
    """A circle raises `CycleError`, which names its files."""
    graph = {module: set(needed(module)) - {module} for module in FILES}
    assert set(TopologicalSorter(graph).static_order()) == set(FILES)


def test_the_tests_mirror_the_source():
    tests = Path(__file__).parent
    folders = {path.parent.relative_to(tests) for path in tests.rglob("test_*.py")}
    # The cases of all passes share one runner, whichever folder the pass is in.
    assert {str(each) for each in folders if not (ROOT / each).is_dir()} <= {"passes"}


def offered(package):
    """The names that its `__init__` binds."""
    for node in ast.walk(ast.parse(FILES[package].read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module in FILES:
            for alias in node.names:
                yield from offered(node.module) if alias.name == "*" else [alias.name]
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def test_a_package_is_used_through_what_it_offers():
    offers = {package: {*offered(package), "*"} for package in PACKAGES if package != "qiln"}
    intrusions = [
        f"{module} takes {name} from {source}"
        for module in FILES
        for source, name in imports(module)
        if not is_neighbour(module, source)
        and f"{source}.{name}" not in PACKAGES
        and name not in offers.get(source, ())
    ]
    assert not intrusions
