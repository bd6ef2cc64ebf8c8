"""Lets a plugin take over another library's objects, such as PennyLane's, in a trace.

The plugin is imported when a trace first meets one of those objects, and lasts for that trace.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from functools import lru_cache
from types import FunctionType, MethodType
from typing import Any, NamedTuple, Protocol

from qiln.trace.core import Axes, Source, current, package_of
from qiln.trace.values.journal import Conflict


class Plugin(Protocol):
    has_control: bool
    """Whether the library's own code is running, and not the user's."""

    @property
    def has_own_arrays(self) -> bool:
        """Whether a traced array stands for one of the library's, which Python would not get."""

    def admit(self, source: Source, dynamic: bool | None, axes: Axes) -> Any:
        """Guards an outside object of the library's, and gives what the traced code gets for it."""

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    def get_attribute(self, value: Any, name: str) -> Any:
        """It is also asked for the attributes that a traced array lacks."""

    def set_attribute(self, value: Any, name: str, new: Any) -> None: ...

    def settle(self) -> None:
        """Called after some other library has run, since that may have used this one."""

    def close(self) -> None: ...


class PluginSpec(NamedTuple):
    """It applies once the first of its packages is imported. `module.start()` gives a `Plugin`."""

    packages: tuple[str, ...]
    module: str


PLUGINS: list[PluginSpec] = []


class RunningPlugin:
    """The plugin that a trace has started, if any."""

    plugin: Plugin | None = None


@lru_cache(maxsize=4096)
def _packages_of(kind: type) -> frozenset[str]:
    return frozenset(package_of(base.__module__) for base in kind.__mro__)


def plugin_spec_of(value: Any) -> PluginSpec | None:
    """The plugin whose library the value belongs to. A user's subclass counts as the library's."""
    for plugin in PLUGINS:
        if plugin.packages[0] not in sys.modules:
            continue
        if isinstance(value, MethodType):
            return plugin_spec_of(value.__self__)
        if isinstance(value, FunctionType):
            packages = frozenset([package_of(value.__globals__.get("__name__"))])
        else:
            packages = _packages_of(value if isinstance(value, type) else type(value))
        if not packages.isdisjoint(plugin.packages):
            return plugin
    return None


def plugin_hook(value: Any, name: str) -> Any:
    """The function with this name in the module of the value's plugin, or None. Needs no trace."""
    spec = plugin_spec_of(value)
    return spec and getattr(importlib.import_module(spec.module), name, None)


def plugin_for(*values: Any) -> Plugin | None:
    """The plugin for the first of the values that has one. This starts it if need be."""
    for value in values:
        if isinstance(value, Conflict):
            value.raise_error()
    if (spec := next(filter(None, map(plugin_spec_of, values)), None)) is None:
        return None
    running = current()[RunningPlugin]
    if running.plugin is None:
        running.plugin = importlib.import_module(spec.module).start()
    return running.plugin


def running_plugin() -> Plugin | None:
    return current()[RunningPlugin].plugin


def plugin_has_control() -> bool:
    return (plugin := running_plugin()) is not None and plugin.has_control
