"""Rewrites the lists in `numpy.md`, `circuits.md` and `api.md` from the compiler's own tables."""

import inspect
import math
import textwrap
from pathlib import Path

import numpy as np

import qiln
from qiln.numpy.functions import generators
from qiln.quantum import OPERATIONS
from qiln.trace.core import ATTRIBUTES, rule_for

PAGE = Path(__file__).with_name("numpy.md")
CIRCUITS = PAGE.with_name("circuits.md")
API = PAGE.with_name("api.md")
MARK = "<!-- list_functions.py writes all that follows. -->\n"


def functions(module, names):
    found = {name: getattr(module, name) for name in names if not name.startswith("_")}
    return {n: f for n, f in found.items() if callable(f) and not isinstance(f, type)}


def native(module, names):
    return [n for n, f in functions(module, names).items() if rule_for(f).implementation]


def others(module, names):
    return set(functions(module, names)).difference(native(module, names))


def page():
    ufuncs = [name for name in np.__all__ if isinstance(getattr(np, name), np.ufunc)]
    plain = set(np.__all__).difference(ufuncs)
    grids = [name for name in np.__all__ if rule_for(getattr(np, name)).subscript]
    methods = native(np.ufunc, dir(np.ufunc))
    sections = {
        "Native ufuncs": native(np, ufuncs),
        "Native methods of ufuncs": methods,
        "Native functions": [*native(np, plain), *grids, "ndarray", "sliding_window_view"],
        "Native in `np.linalg`": native(np.linalg, np.linalg.__all__),
        "Native attributes and methods of arrays": set(ATTRIBUTES) & set(dir(np.ndarray)),
        "Native methods of `np.random.default_rng()`": generators.native_methods(),
        "Native in `math`": native(math, dir(math)),
        "Left to NumPy or to Python": [
            *others(np, np.__all__),
            *(f"linalg.{name}" for name in others(np.linalg, np.linalg.__all__)),
            "fft.*",
        ],
    }
    text = PAGE.read_text().partition(MARK)[0] + MARK
    for title, names in sections.items():
        text += (
            f"\n### {title}\n\n{textwrap.fill(' '.join(f'`{n}`' for n in sorted(names)), 100)}\n"
        )
    return text


def circuits_page():
    """Operations that take the same arguments share a row."""
    rows = {}
    for name, operation in sorted(OPERATIONS.items()):
        parameters = inspect.signature(operation).parameters.values()
        shown = [
            p.replace(annotation=p.empty) for p in parameters if p.name not in ("id", "work_wires")
        ]
        wires = getattr(operation, "num_wires", None) or "any"
        rows.setdefault((str(wires), ", ".join(map(str, shown))), []).append(f"`{name}`")
    lines = (
        f"| {' '.join(names)} | `{shown}` | {wires} |\n"
        for (wires, shown), names in sorted(rows.items())
    )
    table = "\n| operation | arguments | wires |\n|---|---|---|\n" + "".join(lines)
    return CIRCUITS.read_text().partition(MARK)[0] + MARK + table


def api_page():
    text = API.read_text().partition(MARK)[0] + MARK
    for module in (qiln, qiln.lax, qiln.debug, qiln.passes):
        text += f"\n## `{module.__name__}`\n\n| name | what it is |\n|---|---|\n"
        for name in sorted(set(module.__all__) - set(OPERATIONS), key=lambda n: (n.lower(), n)):
            summary = inspect.getdoc(getattr(module, name)).partition("\n")[0].replace("|", "\\|")
            text += f"| `{name}` | {summary} |\n"
    return text


if __name__ == "__main__":
    API.write_text(api_page())
    CIRCUITS.write_text(circuits_page())
    PAGE.write_text(page())
