"""Lets a plugin take over another library's objects, such as PennyLane's, in a trace.

The plugin is imported when a trace first meets one of those objects, and lasts for that trace.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from functools import lru_cache
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from qiln.trace.core import current
from qiln.trace.values.journal import Conflict

if TYPE_CHECKING:
    from qiln.trace.core.steps import Source
    from qiln.trace.outside.inputs import Axes


class Guest(Protocol):
    has_control: bool
    """Whether the library's own code is running, and not the user's."""

    @property
    def has_own_arrays(self) -> bool:
        """Whether a traced array stands for one of the library's, which Python would not get."""

    def admit(self, source: Source, dynamic: bool | None, axes: Axes) -> Any:
        """What the traced code gets for an outside object, which this guards."""

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    def get_attribute(self, value: Any, name: str) -> Any:
        """Also asked for what a traced array lacks."""

    def set_attribute(self, value: Any, name: str, new: Any) -> None: ...

    def settle(self) -> None:
        """Some other library has run, and may have used this one."""

    def close(self) -> None: ...


class Plugin(NamedTuple):
    """It applies once the first of its packages is imported. `module.start()` gives a `Guest`."""

    packages: tuple[str, ...]
    module: str


PLUGINS: list[Plugin] = []


@lru_cache(maxsize=4096)
def _packages_of(kind: type) -> frozenset[str]:
    return frozenset(str(base.__module__).partition(".")[0] for base in kind.__mro__)


def plugin_of(value: Any) -> Plugin | None:
    """A user's subclass of one of the library's classes counts as the library's."""
    for plugin in PLUGINS:
        if plugin.packages[0] not in sys.modules:
            continue
        if isinstance(value, MethodType):
            return plugin_of(value.__self__)
        if isinstance(value, FunctionType):
            packages = frozenset([str(value.__globals__.get("__name__")).partition(".")[0]])
        else:
            packages = _packages_of(value if isinstance(value, type) else type(value))
        if not packages.isdisjoint(plugin.packages):
            return plugin
    return None


def guest_of(*values: Any) -> Guest | None:
    for value in values:
        if isinstance(value, Conflict):
            value.raise_error()
    if (plugin := next(filter(None, map(plugin_of, values)), None)) is None:
        return None
    trace = current()
    if trace.guest is None:
        trace.guest = importlib.import_module(plugin.module).start()
    return trace.guest
