"""The static types of the runtime's language: `Word`, and the `Address`es of `native/abi/`.

Parameters, results and fields are annotated. A variable has the type of its annotation, or else of
its first value, as for mypy. Arithmetic gives a `Word`, and a `Word` converts to and from any
address, like C's `void *`. No type changes the code, but for the layout of what is read through it.
"""

from __future__ import annotations

import ast
import inspect
import sys
from functools import cache
from typing import Any, get_args, get_origin

from qiln.native.abi import Address, Field, Pointer, Record, Word


class LanguageError(Exception):
    """A routine is not valid in the runtime's language."""


def is_kind(found: Any, base: type) -> bool:
    return isinstance(found, type) and issubclass(found, base)


def resolve(annotation: str, names: dict[str, Any]) -> Any:
    """The type that an annotation's text means among these global names."""
    try:
        found = names.get(annotation) or eval(annotation, names)  # A plain name is quicker.
    except NameError:
        found = annotation
    if found in (Word, None) or is_kind(get_origin(found) or found, Address):
        return found
    raise LanguageError(f"unknown type `{annotation}`")


@cache
def declared(owner: Any, name: str) -> Any:
    """The type of a record's own field, or of a routine's parameter or "return"."""
    if (annotation := inspect.get_annotations(owner).get(name)) is None:
        raise LanguageError(f"`{name}` of `{owner.__name__}` has no type")
    return resolve(annotation, vars(sys.modules[owner.__module__]))


def check_fits(found: Any, wanted: Any) -> None:
    if is_kind(found, Record) and is_kind(wanted, Record) and not issubclass(found, wanted):
        raise LanguageError(f"expected `{wanted.__name__}`, not `{found.__name__}`")


class Types:
    """The types of the expressions in one routine, whose module has these global `names`."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names
        self.variables: dict[str, Any] = {}

    def meaning(self, node: ast.expr) -> Any:
        """The Python object that a global, or a member of a module or a class, stands for."""
        match node:
            case ast.Name(name) if name not in self.variables:
                return self.names.get(name)
            case ast.Attribute(base, member):
                owner = self.meaning(base)
                if inspect.ismodule(owner) or inspect.isclass(owner):
                    return getattr(owner, member, None)
        return None

    def field(self, node: ast.Attribute) -> tuple[Field, Any]:
        """The field that `p.name` reads, and its type."""
        record = self.of(node.value)
        for owner in record.__mro__ if is_kind(record, Record) else ():
            if isinstance(field := vars(owner).get(node.attr), Field):
                return field, declared(owner, node.attr)
        text = ast.unparse(node.value)
        what = f"a `{record.__name__}`" if is_kind(record, Record) else "not a record"
        raise LanguageError(f"`{text}` is {what}, so it has no field `{node.attr}`")

    def of(self, node: ast.expr) -> Any:
        if (meaning := self.meaning(node)) is not None:
            return type(meaning) if isinstance(meaning, Record) else Word
        match node:
            case ast.Name(name):
                return self.variables.get(name, Word)
            case ast.Attribute(ast.Name("c")):
                return Word
            case ast.Attribute():
                return self.field(node)[1]
            case ast.Subscript(base):
                pointer = self.of(base)
                if get_origin(pointer) is Pointer:
                    return get_args(pointer)[0]
                return pointer if is_kind(pointer, Record) else Word
            case ast.IfExp(_, if_true, if_false):
                # One arm may be `NULL`.
                return self.of(if_false) if self.of(if_true) is Word else self.of(if_true)
            case ast.Call(ast.Name("address"), [place]):
                return Pointer[self.of(place)]  # type: ignore[misc]
            case ast.Call(ast.Name("new"), [record, *_]):
                return self.meaning(record)
            case ast.Call(callee):
                function = self.meaning(callee)
                if inspect.isfunction(function):
                    return declared(function, "return")
                return function if is_kind(function, Address) else Word
        return Word
