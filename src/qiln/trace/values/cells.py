"""Places whose value lives in Python, because Python's code may read or assign them at run time.

Each access is a call into Python. That is slow, so a place becomes one of these only after an
earlier attempt has found that it must.
"""

from __future__ import annotations

from functools import partial
from types import CellType
from typing import Any

from qiln.ir import MISSING, Action
from qiln.trace.core import Steps, current, is_lazy, resolve
from qiln.trace.values.journal import UNBOUND, Place, Variable
from qiln.trace.values.outside_writes import write, write_counter
from qiln.trace.values.python_access import Python
from qiln.trace.values.recipes import Literal


def _read_cell(cell: CellType, name: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        raise NameError(f"cannot access variable '{name}' before it has a value") from None


def cell_contents(cell: CellType, default: Any = None) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return default


def _read_global(names: dict[str, Any], name: str, builtins: dict[str, Any]) -> Any:
    if (value := names.get(name, builtins.get(name, MISSING))) is MISSING:
        raise NameError(f"name '{name}' is not defined")
    return resolve(names, name) if is_lazy(value) else value


def _write_cell(cell: CellType, *value: Any) -> None:
    if value:
        (cell.cell_contents,) = value
    else:
        del cell.cell_contents


class Cell(Variable):
    """A local variable that a real closure can see. Each assignment also goes to its cell.

    If the closure may assign to it too, it `is_volatile`, and each read comes from the cell.
    """

    def __init__(self, name: str, is_volatile: bool) -> None:
        super().__init__(name)
        self.is_volatile = is_volatile
        self._access = partial(current()[Python].access, f"the variable {name}")
        self.cell = self._access(CellType, [])

    def get(self) -> Any:
        return self._access(_read_cell, [self.cell, self.name]) if self.is_volatile else self.value

    def bind(self, value: Any) -> None:
        """An assignment in the user's code. `assign` alone is for joins, and skips the cell."""
        values = [self.cell] if value is UNBOUND else [self.cell, value]
        self._access(_write_cell, values, result=None)
        self.assign(value)

    def assign(self, value: Any) -> None:
        if not self.is_volatile:
            super().assign(value)


class Volatile(Place):
    """A global, a cell or an attribute from outside that only Python reads and writes."""

    def __init__(self, name: str, owner: Any, action: Action, key: str, builtins: Any) -> None:
        self.name, self.birth = name, current().root
        self.owner, self.action, self.key, self.builtins = owner, action, key, builtins

    def get(self) -> Any:
        value = self._read()
        value.is_fetched = True  # Python may have put anything there.
        trace = current()
        trace[Steps].last_read = value, (self.name, trace.scope, trace[Python].count)
        return value

    def _read(self) -> Any:
        python, owner = current()[Python], self.owner
        held = getattr(owner, "__dict__", {}) if self.action == Action.ATTRIBUTE else owner
        python.may_reach(owner if isinstance(owner, CellType) else held.get(self.key))
        if self.action == Action.ITEM:
            names = [Literal(owner), self.key, Literal(self.builtins)]
            return python.access(self.name, _read_global, names)
        if isinstance(owner, CellType):
            return python.access(self.name, _read_cell, [Literal(owner), self.name])
        return python.access(self.name, getattr, [owner, self.key])

    def assign(self, value: Any) -> None:
        python, steps = current()[Python], current()[Steps]
        owner = Literal(self.owner) if self.action == Action.ITEM else self.owner
        steps.changed_in_python.append(self.name)
        values = [owner, Literal(self.action), self.key, value]
        base, when = steps.last_read
        # It is a counter if the addition is the only Python that has run since it was read.
        if steps.is_adding and when == (self.name, current().scope, python.count - 1):
            python.access(self.name, write_counter, [*values, base], result=None)
        else:
            python.access(self.name, write, values, result=None)
