"""How a C struct is declared, once, for Python, the runtime's language and the code generator.

    class Node(Record):
        value: Word
        next: Node
        flags: Word = c_int()
        items: Word = inline(32)

Fields are laid out in order as C would, and a subclass continues its base. An instance is an
address, so `Node(address)` is a cast, and `node[k]` is the k-th record from there on.

- A routine in the runtime's language writes `node.next.value`, which mypy checks too.
- Python reads and writes `node.value` in live memory, where every field reads as a plain int. It
  builds new records with `Node.pack`.
- The code generator takes `offset_of(Node.next)` and `Node.SIZE`.
"""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

T = TypeVar("T")
Word = Any
"""64 bits: an integer, or an address that has no type. `word[k]` is the k-th word there."""


class Address(int):
    """A word whose type says what lies there. Adding bytes to it gives a plain `Word`."""

    SIZE: ClassVar[int] = 0
    """The bytes of what it points to, or 0 if it points to words."""

    if TYPE_CHECKING:

        def __add__(self, offset: int) -> Word: ...


class Pointer(Address, Generic[T]):
    """The address of words that have the type `T`."""

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, value: T) -> None: ...


class Floats(Pointer[Any]):
    """The address of float64s. Each loads as a complex number, and a store keeps the real part."""

    SIZE = 8


class Complexes(Pointer[Any]):
    """The address of complex128s."""

    SIZE = 16


class Field:
    """A field's place in its record. Reading one that `is_inline` gives its address."""

    def __init__(self, size: int = 8, is_inline: bool = False) -> None:
        self.size, self.is_inline, self.offset = size, is_inline, 0

    def __get__(self, record: int | None, _: type) -> Any:
        if record is None:
            return self
        if self.is_inline:
            return record + self.offset
        data = ctypes.string_at(record + self.offset, self.size)
        return int.from_bytes(data, "little", signed=True)

    def __set__(self, record: int, value: int) -> None:
        data = value.to_bytes(self.size, "little", signed=True)
        ctypes.memmove(record + self.offset, data, self.size)


def c_int() -> Any:
    """Declares a field of 32 bits, which is sign-extended when it is read."""
    return Field(4)


def inline(size: int) -> Any:
    """Declares so many bytes inside the record. With 0, they are whatever follows it."""
    return Field(size, is_inline=True)


def offset_of(field: Any) -> int:
    """In bytes, for a field that is read from its class."""
    assert isinstance(field, Field)
    return field.offset


class Record(Address):
    def __init_subclass__(cls) -> None:
        # Only the names are needed here. The language's compiler evaluates the types.
        end = cls.SIZE
        for name in inspect.get_annotations(cls):
            field = vars(cls).get(name) or Field()
            field.offset = end + -end % (4 if field.size == 4 else 8)
            setattr(cls, name, field)
            end = field.offset + field.size
        cls.SIZE = end + -end % 8

    def __getitem__(self, index: int) -> Self:
        return type(self)(self + index * self.SIZE)

    @classmethod
    def pack(cls, **values: int) -> list[int]:
        """The words of a record with these fields of one word each. The others are 0."""
        packed = [0] * (cls.SIZE // 8)
        for name, value in values.items():
            packed[getattr(cls, name).offset // 8] = value
        return packed


def words(values: Iterable[int]) -> ctypes.Array[ctypes.c_int64]:
    """Memory that holds the values, for as long as the result lives."""
    listed = list(values)
    return (ctypes.c_int64 * len(listed))(*listed)


class Pinned(list[Any]):
    """Keeps alive the objects and the tables whose addresses compiled code holds."""

    def object(self, value: Any) -> int:
        self.append(value)
        return id(value)

    def words(self, values: Iterable[int]) -> int:
        self.append(words(values))
        return ctypes.addressof(self[-1])
