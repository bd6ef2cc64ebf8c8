"""Pickles a function by value, inside the stream of any pickler.

The state of a function is `(classes, data, capsule)`.

- The **capsule** is a pickle of its own, by cloudpickle. It has the code that cannot be imported,
  as source, with the globals and cells that it reads.
- The **data** is what the capsule refers to by number: the arrays, containers and objects that
  plain `pickle` can take. They are in the outer stream, so they stay the very objects that the rest
  of that stream holds. A model that keeps a compiled method of its own comes back as one model.
- The outer stream names a class of `__main__`, which a notebook's worker does not have. So
  **classes** comes first, and gives the loading process's `__main__` those that it lacks.
"""

from __future__ import annotations

import hashlib
import io
import marshal
import pickle
import sys
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from importlib.util import MAGIC_NUMBER
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakSet

import cloudpickle

from qiln.api.pickling.pickles import (
    MAIN,
    Restorable,
    is_importable,
    is_named,
    makes,
    member_at,
    record,
)
from qiln.api.pickling.source_excerpts import Excerpt, code_of, excerpt_of
from qiln.ir import load, with_readable_annotations
from qiln.trace.core import is_own_file

_PROTOCOL = 5
_ROOT, _LOADER = -1, -2
"""The persistent ids of the function itself, and of the `_Unpacker` that loads it."""
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, tuple, frozenset})
_CODE = (
    *(FunctionType, CodeType, CellType, MethodType, ModuleType, partial),
    *(property, staticmethod, classmethod, Restorable, pickle.PickleBuffer),
)
_PUBLIC_MODULES = ("qiln", "qiln.lax", "qiln.debug", "qiln.passes")

_sent, _received = WeakSet[type](), WeakSet[type]()
"""The classes that have left this process by value, and those that have come into it by value."""
_provided: dict[str, bytes] = {}
"""The classes that were added to `__main__`, each with the digest of what it came from."""


def _is_in_main(value: Any) -> bool:
    return isinstance(value, type) and value.__module__ in MAIN and is_named(value)


def _is_qilns(value: Any) -> bool:
    """Whether it is a function or a class whose pickle would name the inside of qiln."""
    if not isinstance(value, FunctionType | type):
        return False
    if isinstance(value, type) or is_importable(value):
        return value.__module__.startswith("qiln.")
    return is_own_file(value.__code__.co_filename)


@cache
def _public_names() -> dict[int, tuple[str, str]]:
    modules = map(load, _PUBLIC_MODULES)
    return {id(getattr(m, name)): (m.__name__, name) for m in modules for name in m.__all__}


class _Probe(pickle.Pickler):
    """Finds out what plain `pickle` would meet in an object, and writes nothing."""

    def __init__(self, root: Restorable | None) -> None:
        super().__init__(self, _PROTOCOL, buffer_callback=lambda _: None)
        self.root, self.classes = root, dict[type, None]()
        self.fails = self.meets_root = self.meets_functions = False

    def write(self, data: Any) -> None:
        pass

    def reducer_override(self, value: Any) -> Any:
        is_by_name = isinstance(value, FunctionType | type | ModuleType)
        if _is_in_main(value):
            self.classes[value] = None
        elif isinstance(value, Restorable):
            self.meets_functions = True
            self.meets_root |= value is self.root
        elif isinstance(value, type) and value.__module__ == "builtins":
            return NotImplemented
        elif _is_qilns(value) or (is_by_name and not is_importable(value)):
            self.fails = True
        else:
            return NotImplemented
        return int, ()  # Anything that pickles will do, so that the probe looks no deeper.

    def is_for_outer_stream(self, value: Any) -> bool:
        try:
            self.dump(value)
        except Exception:
            return False  # cloudpickle takes more, and says what is wrong with the rest.
        if isinstance(value, list | dict | set):
            return not self.fails and not self.meets_functions
        # An object that holds the function must keep its identity in the outer stream.
        return self.meets_root or not self.fails


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes a capsule. Without a `root`, it leaves nothing to the outer stream."""

    def __init__(self, root: Restorable | None) -> None:
        self.file, self.root, self.loader = io.BytesIO(), root, object()
        super().__init__(self.file, _PROTOCOL)
        self.data: list[Any] = []
        self.classes: dict[type, None] = {}
        self.places: dict[int, tuple[Any, int | None]] = {id(self.loader): (self.loader, _LOADER)}
        """By `id`: each object so far, and its number if it is not in the capsule."""
        if root is not None:
            self.places[id(root)] = root, _ROOT

    def packed(self, value: Any) -> bytes:
        self.dump(value)
        return self.file.getvalue()

    def state(self, function: Restorable) -> tuple[Any, ...]:
        return self.loader, *function._saved()

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in _IMMUTABLE:
            return None
        if id(value) not in self.places:
            is_data = self.root is not None and self.is_data(value)
            self.places[id(value)] = value, len(self.data) if is_data else None
            if is_data:
                self.data.append(value)
        return self.places[id(value)][1]

    def is_data(self, value: Any) -> bool:
        if isinstance(value, _CODE) or (isinstance(value, type) and not _is_in_main(value)):
            return False
        probe = _Probe(self.root)
        if is_data := probe.is_for_outer_stream(value):
            self.classes |= probe.classes
        return is_data

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return _reduced_code(value)
        if isinstance(value, Restorable):
            if is_importable(value):
                return value.__qualname__  # type: ignore[attr-defined]
            return *value._blank(), self.state(value)
        if _is_qilns(value):
            if id(value) not in _public_names():
                raise pickle.PicklingError(
                    f"this function reads {value.__name__}, which qiln has made and cannot pickle. "
                    "Make it inside the function"
                )
            return record("public", *_public_names()[id(value)])
        if isinstance(value, FunctionType) and not is_importable(value):
            value = with_readable_annotations(value)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            # cloudpickle sends this class by value. Wrap that, so a loader can keep its own class.
            maker, args, state, _, _, setter = reduced
            if value not in _received:
                _sent.add(value)
            name = value.__qualname__ if _is_in_main(value) else None
            fill = _Record("class state", setter)
            return *record("class", name, maker, args), state, None, None, fill
        return reduced


class _Record:
    """A placeholder that is loaded as whatever the maker of its kind gives."""

    def __init__(self, kind: str, *fields: Any) -> None:
        self.reduced = record(kind, *fields)

    def __call__(self) -> None:
        raise TypeError("pickle only asks that what sets a state be callable")

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduced


class _Unpacker(pickle.Unpickler):
    def __init__(self, capsule: bytes, root: Restorable | None, data: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(capsule))
        self.data = {**dict(enumerate(data)), _ROOT: root}
        self.waiting: dict[int, tuple[Restorable, dict[str, Any], tuple[Any, ...]]] = {}

    def persistent_load(self, number: int) -> Any:
        return self if number == _LOADER else self.data[number]

    def unpacked(self) -> Any:
        """qiln's wrappers inspect the functions they wrap, so they are filled last, inner first."""
        value = self.load()
        if (root := self.data[_ROOT]) is not None:
            restore(root, value)
        while self.waiting:
            self.fill(next(iter(self.waiting)))
        return value

    def fill(self, key: int) -> None:
        function, settings, held = self.waiting.pop(key)
        for part in held:
            if id(part) in self.waiting:
                self.fill(id(part))
        function._restore(*held, **settings)
        function._arrived()


def state_of(function: Restorable) -> tuple[Any, ...]:
    packer = _Packer(function)
    capsule = packer.packed(packer.state(function))
    around = getattr(function, "__qualname__", "").split(".")[:-1]
    if _is_in_main(owner := member_at(sys.modules.get(function.__module__), around)):
        packer.classes[owner] = None  # Its other methods need their source too.
    names = sorted({kind.__qualname__.partition(".")[0] for kind in packer.classes})
    classes = None
    if names:
        main = sys.modules["__main__"]
        by_value = _Packer(None).packed([getattr(main, name) for name in names])
        classes = _Record("classes", tuple(names), by_value)
    return classes, tuple(packer.data), capsule


def restore(function: Restorable, state: tuple[Any, ...]) -> None:
    if isinstance(state[0], _Unpacker):  # It is inside a capsule that is still loading.
        state[0].waiting[id(function)] = function, state[1], state[2]
    else:
        _, data, capsule = state
        _Unpacker(capsule, function, data).unpacked()


def _reduced_code(code: CodeType) -> tuple[Any, ...]:
    if (excerpt := excerpt_of(code)) is not None:
        return record("source", *excerpt)
    python = sys.version_info[:2]
    return record("bytecode", code.co_qualname, python, MAGIC_NUMBER, marshal.dumps(code))


@makes("source")
def _from_source(*fields: Any) -> CodeType:
    return code_of(Excerpt(*fields))


@makes("bytecode")
def _from_bytecode(name: str, python: tuple[int, int], magic: bytes, data: bytes) -> CodeType:
    if magic != MAGIC_NUMBER:
        raise pickle.UnpicklingError(
            f"{name} had no source when it was pickled, so only Python {python[0]}.{python[1]} "
            "can load it"
        )
    code: CodeType = marshal.loads(data)
    return code


def _own_class(name: str) -> Any:
    """The class that this process's `__main__` itself defines under a qualified name."""
    parts = name.split(".")
    found = None if parts[0] in _provided else member_at(sys.modules["__main__"], parts)
    return found if isinstance(found, type) else None


@lru_cache(maxsize=16)
def _learn_source(capsule: bytes) -> None:
    """If the outer stream is cloudpickle's, it brings the same classes without their source."""
    _Unpacker(capsule, None, ()).unpacked()


@makes("classes")
def _provide(names: tuple[str, ...], capsule: bytes) -> None:
    """Add the classes that `__main__` lacks, or has from an earlier and different pickle."""
    main, digest = sys.modules["__main__"], hashlib.blake2b(capsule).digest()
    for name in list(_provided):
        if not (isinstance(kind := getattr(main, name, None), type) and kind in _received):
            _provided.pop(name, None)  # The process has since defined its own.
    wanted = [n for n in names if not hasattr(main, n) or _provided.get(n, digest) != digest]
    if not wanted:
        _learn_source(capsule)
    else:
        for name, kind in zip(names, _Unpacker(capsule, None, ()).unpacked(), strict=True):
            if name in wanted:
                _provided[name] = digest
                _received.add(kind)
                setattr(main, name, kind)


@makes("class")
def _class(name: str | None, maker: Any, args: tuple[Any, ...]) -> Any:
    if name is not None and (own := _own_class(name)) is not None and own not in _received:
        return own
    kind = maker(*args)
    if kind not in _sent:
        _received.add(kind)
    return kind


@makes("class state")
def _class_setter(setter: Any) -> Any:
    """Fill only a received class. This process's own must keep its methods and globals."""
    return lambda kind, state: kind in _received and setter(kind, state)
