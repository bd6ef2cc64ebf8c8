"""Lets a plugin take over another library's objects, such as PennyLane's, in a trace.

The plugin is imported when a trace first meets one of those objects, and lasts for that trace.
An `ArrayLibrary`, such as JAX's, is a simpler kind. It applies no gates and has nothing to close,
so a trace can use it beside a plugin.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import FunctionType, MethodType
from typing import Any, NamedTuple, Protocol, cast

from qiln.ir import load, tree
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


class ArrayLibrary(Protocol):
    """The functions of a module that traces a library with arrays of its own."""

    def owns(self, value: Any) -> bool:
        """Whether it is one of the arrays, callables or constants that this module handles."""

    def admit(self, source: Source, dynamic: bool | None, axes: Axes) -> Any:
        """As for a `Plugin`. None leaves the object to Python."""

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    def adopt(self, value: Any) -> Any:
        """What the traced code gets for an object that cannot change, and so needs no guard."""

    def lend_attribute(self, array: Any, name: str) -> Any:
        """An attribute that NumPy's arrays lack and may borrow from the library's, or None."""


class PluginSpec(NamedTuple):
    """It applies once the first of its packages is imported. `module.start()` gives a `Plugin`."""

    packages: tuple[str, ...]
    module: str


PLUGINS: list[PluginSpec] = []
ARRAY_LIBRARIES: list[PluginSpec] = []
"""For these, the module itself is the `ArrayLibrary`."""


class RunningPlugin:
    """The plugin that a trace has started, if any."""

    plugin: Plugin | None = None


@lru_cache(maxsize=4096)
def _packages_of(kind: type) -> frozenset[str]:
    return frozenset(package_of(base.__module__) for base in kind.__mro__)


def plugin_spec_of(value: Any, specs: Sequence[PluginSpec] = PLUGINS) -> PluginSpec | None:
    """The plugin whose library the value belongs to. A user's subclass counts as the library's."""
    for plugin in specs:
        if plugin.packages[0] not in sys.modules:
            continue
        if isinstance(value, MethodType):
            return plugin_spec_of(value.__self__, specs)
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
    return spec and getattr(load(spec.module), name, None)


def plugin_for(*values: Any) -> Plugin | None:
    """The plugin for the first of the values that has one. This starts it if need be."""
    for value in values:
        if isinstance(value, Conflict):
            value.raise_error()
    if (spec := next(filter(None, map(plugin_spec_of, values)), None)) is None:
        return None
    running = current()[RunningPlugin]
    if running.plugin is None:
        running.plugin = load(spec.module).start()
    return running.plugin


def array_libraries() -> list[ArrayLibrary]:
    """Those of the libraries that the program has imported."""
    specs = (spec for spec in ARRAY_LIBRARIES if spec.packages[0] in sys.modules)
    return [cast(ArrayLibrary, load(spec.module)) for spec in specs]


def library_for(value: Any) -> ArrayLibrary | None:
    if (spec := plugin_spec_of(value, ARRAY_LIBRARIES)) is None:
        return None
    library = cast(ArrayLibrary, load(spec.module))
    return library if library.owns(value) else None


def running_plugin() -> Plugin | None:
    return current()[RunningPlugin].plugin


def plugin_has_control() -> bool:
    return (plugin := running_plugin()) is not None and plugin.has_control


class Framework(NamedTuple):
    """A library that differentiates by passing objects of the class `module.kind` for arrays.

    If there is a `flag`, it tracks only those that have that attribute set. `call` gets a compiled
    function with its args and kwargs. It gives the result, or NotImplemented to leave the objects
    to Python. Unless `is_eager`, the objects have no elements for Python to compute with.
    """

    module: str
    kind: str
    flag: str | None
    is_eager: bool
    call: Callable[..., Any]


FRAMEWORKS: list[Framework] = []


def framework_of(value: Any) -> Framework | None:
    """The framework that tracks the value, or may do so in another call."""
    for each in FRAMEWORKS:
        if issubclass(type(value), getattr(sys.modules.get(each.module), each.kind, ())):
            return each
    return None


def is_tracked(value: Any) -> bool:
    framework = framework_of(value)
    return framework is not None and (not framework.flag or bool(getattr(value, framework.flag)))


def tracking_framework(structure: Any) -> Framework | None:
    """The framework that tracks a leaf of this tree, which may contain itself."""
    pending = [structure] if any(each.module in sys.modules for each in FRAMEWORKS) else []
    seen = set()
    while pending:
        if is_tracked(value := pending.pop()):
            return framework_of(value)
        if id(value) not in seen and (items := tree.children(value)):
            seen.add(id(value))
            pending += (item for item in items.values() if type(item) not in (int, float, str))
    return None
