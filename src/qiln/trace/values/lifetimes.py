"""Keeps an object alive for as long as Python would, which is while something holds it.

The IR frees an object after its last use. That is too early for one with a finalizer, such as a
temporary directory whose name is still in use. So the end of a variable counts as a use.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from qiln.trace.core import Provenance, Scope, current
from qiln.trace.values.journal import Variable
from qiln.trace.values.python_access import Python
from qiln.trace.values.python_objects import Object


def _nothing(*objects: Any) -> None:
    pass


class Lifetimes:
    def __init__(self) -> None:
        self._held: dict[object, dict[Hashable, Variable]] = {}

    def hold(self, owner: object, birth: Scope, key: Hashable, value: Any) -> None:
        """A variable or an attribute gets a value. Those of an `owner` end together."""
        is_object = isinstance(value, Object) and value.may_finalize
        if not is_object and key not in self._held.get(owner, ()):
            return
        variables = self._held.setdefault(owner, {})
        if key not in variables:
            variables[key] = Variable("a held object", None)
            variables[key].birth = birth
        old = variables[key].value
        # What a loop carries in has been held to the end of the iteration before.
        if isinstance(old, Object) and old.operand not in current()[Provenance].loop_params:
            self._use([old])
        variables[key].assign(value if is_object else None)

    def end(self, owner: object) -> None:
        values = [variable.value for variable in self._held.pop(owner, {}).values()]
        self._use([value for value in values if isinstance(value, Object)])

    def _use(self, objects: list[Object]) -> None:
        if objects:
            current()[Python].access("letting go of objects", _nothing, objects, result=None)
