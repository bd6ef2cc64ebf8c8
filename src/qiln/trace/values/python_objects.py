"""The stand-in for an object that Python holds at run time, and tests for what only Python can use.

A value is *opaque* if qiln cannot operate on it, and *known* if a pure function may use it while
compiling.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NoReturn

import numpy as np

from qiln.ir import Size, Var, tree
from qiln.trace import core
from qiln.trace.core import RunTime, current, is_user_class
from qiln.trace.values.data_libraries import is_passive
from qiln.trace.values.journal import Objects, Variable, born, without_dead
from qiln.trace.values.plugins import library_for, plugin_spec_of
from qiln.trace.values.python_access import Python
from qiln.trace.values.unions import Choice

_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodType, MethodWrapperType, np.ufunc, partial)
_CODE = (*_FUNCTIONS, ModuleType, type, CodeType)
_NEVER_IMPLICIT = (
    "__init__",
    "__post_init__",
    "__call__",
    "__init_subclass__",
    "__class_getitem__",
)


class Object(RunTime):
    """A run-time reference to one of Python's objects. `kind` is its class, if that is known."""

    python_type = object

    def __init__(self, operand: Var, kind: type | None = None) -> None:
        self.operand, self.kind = operand, kind
        self.item: Callable[[Size], Any] | None = None
        """For a progress bar, the native items that it passes on."""
        self.may_finalize = False
        """Whether a call has made it, so that dropping it may run a finalizer."""
        self.is_fetched = False
        """Whether it may have come out of an outside container, and so may be anything."""
        self.is_clean = False
        """Whether it is known to hold nothing that a derivative would have to follow."""
        born(self)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        current().refuse("this needs an object that Python makes only at run time")

    __bool__ = __eq__ = __hash__ = __iter__ = __len__ = __repr__ = __call__ = __array__ = _refuse
    __index__ = __float__ = __complex__ = __getitem__ = __setitem__ = __reduce_ex__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __contains__ = _refuse


class BoundMethod:
    """A method that Python will look up as it calls it."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name


class Shareable(RunTime):
    """Native state, such as a generator's. If Python needs it too, it has a `backing` object."""

    backing: Var | None = None

    def share(self) -> None:
        """Makes the backing object. This is called before anything has used the state."""
        raise NotImplementedError


def is_code(value: Any) -> bool:
    """Whether it is a function, a descriptor, a class or a module. These count by identity."""
    return isinstance(value, _CODE) or hasattr(type(value), "__get__")


def is_opaque(value: Any) -> bool:
    """Whether only Python can operate on it, as on a file or a data frame."""
    if isinstance(value, RunTime):
        return isinstance(value, Object)
    transparent = tuple, frozenset, slice, np.ndarray, enum.Enum
    if core.is_constant(value) or isinstance(value, transparent):
        return False
    if id(value) in current()[Objects].births or is_code(value) or core.is_own(value):
        return False
    if type(value) is list or type(value) in tree.DICTS:
        return False  # The interpreter made it. One from outside has a stand-in.
    is_handled = is_user_class(type(value)) or plugin_spec_of(value) or is_passive(value)
    return not is_handled and (core.offers_array(type(value)) or not library_for(value))


def parts_of(value: Any) -> Iterator[Any]:
    """The value, and all that is in its containers."""
    yield value
    parts: Any = ()
    if isinstance(value, Choice):
        parts = without_dead(value.items)
    elif isinstance(value, slice):
        parts = value.start, value.stop, value.step
    elif isinstance(value, tuple | frozenset):
        parts = value
    elif not isinstance(value, RunTime) and (
        type(value) is list or id(value) in current()[Objects].births
    ):
        # Other containers are entered only if the function made them. The rest are Python's.
        if type(value) in core.CONTAINERS or isinstance(value, core.VIEWS):
            parts = [*value, *value.values()] if isinstance(value, tree.DICTS) else value
        elif tree.is_record(type(value)) or type(value) is SimpleNamespace:
            parts = (tree.children(value) or vars(value)).values()
    for part in parts:
        yield from parts_of(part)


def holds_opaque(value: Any) -> bool:
    return any(map(is_opaque, parts_of(value)))


def has_own_operators(kind: type) -> bool:
    """Whether a built-in function that is given an instance may run code that no guard covers."""
    for base in kind.__mro__[:-1]:
        if not is_user_class(base):
            if base is not tuple and base.__module__ not in ("abc", "typing", "enum"):
                return not issubclass(kind, enum.Enum)
        elif any(
            name.endswith("__")
            and name not in _NEVER_IMPLICIT
            and core.is_user_function(member)
            and not is_generated(member)
            for name, member in vars(base).items()
        ):
            return True
    return False


def is_generated(method: FunctionType) -> bool:
    """Whether `dataclasses` or `namedtuple` wrote it."""
    code = getattr(method, "__wrapped__", method).__code__
    return "__create_fn__" in code.co_qualname or method.__module__.startswith("namedtuple_")


def _has_equality(kind: type) -> bool:
    return any("__eq__" in vars(base) for base in kind.__mro__[:-1])


def is_known(value: Any, reads_attributes: bool = False) -> bool:
    """Whether a pure function may compute with the value while compiling.

    An outside object of the user's counts by its identity alone, and is then guarded for that.
    """
    outside, pinned = current()[core.Steps], []
    for part in parts_of(value):
        kind = type(part)
        if is_opaque(part) or (is_user_class(kind) and has_own_operators(kind)):
            return False
        if is_user_class(kind) and outside.holds(part) and not isinstance(part, enum.Enum):
            if reads_attributes:
                return False
            pinned.append(part)
        # With no `__eq__`, a dataclass is hashed and compared by its identity.
        elif id(part) in outside.sources and tree.is_record(kind) and not _has_equality(kind):
            pinned.append(part)
        elif reads_attributes and is_user_class(kind) and tree.children(part) is None:
            held = tuple(getattr(part, "__dict__", {}).values())
            if not is_known(held):
                return False
    for part in pinned:
        outside.pin(part)
    return True


def _keep_alive(*objects: Any) -> None:
    pass


class Lifetimes:
    """Keeps an object alive for as long as Python would, which is while something holds it.

    The IR frees an object after its last use. That is too early for one with a finalizer, such as a
    temporary directory whose name is still in use. So the end of a variable counts as a use.
    """

    def __init__(self) -> None:
        self._held: dict[object, dict[Hashable, Variable]] = {}

    def hold(self, owner: object, birth: core.Scope, key: Hashable, value: Any) -> None:
        """Notes that a variable or an attribute gets a value. Those of an `owner` end together."""
        is_object = isinstance(value, Object) and value.may_finalize
        if not is_object and key not in self._held.get(owner, ()):
            return
        variables = self._held.setdefault(owner, {})
        variable = variables.setdefault(key, Variable("a held object", None, birth))
        old = variable.value
        # What a loop carries in has been held to the end of the iteration before.
        if isinstance(old, Object) and old.operand not in current()[core.Provenance].loop_params:
            self._use([old])
        variable.assign(value if is_object else None)

    def end(self, owner: object) -> None:
        values = [variable.value for variable in self._held.pop(owner, {}).values()]
        self._use([value for value in values if isinstance(value, Object)])

    def _use(self, objects: list[Object]) -> None:
        if objects:
            current()[Python].access("letting go of objects", _keep_alive, objects, result=None)
