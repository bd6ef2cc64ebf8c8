"""Reads the Python values in attributes and pytrees. It calls nothing that the text names."""

from __future__ import annotations

import ast
import json
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qiln import ir
from qiln.ir import BOOL, Const, Failure, tree
from qiln.text.lines import Line

DTYPES = {name: dtype for dtype, name in ir.DTYPE_NAMES.items()}
_WORDS = {"None": None, "True": True, "False": False, "Ellipsis": ...}
_MAKERS: dict[str, Callable[..., Any]] = {
    "dtype": {dtype.name: dtype for dtype in (*ir.DTYPE_NAMES, ir.OBJECT)}.__getitem__,
    "partial": partial,
    "method": lambda text, name: {"format": str(text).format, "join": str(text).join}[name],
    "slice": slice,
    "range": range,
    **{kind.__name__: kind for kind in tree.DICTS[1:]},
}
_ACCEPTED = {"b": (bool,), "f": (bool, int, float), "c": (bool, int, float, complex)}
ReadLeaf = Callable[[Line, str | None], tree.Leaf]


class _Template(str):
    """A string with the prefix `f`: the message of a `Failure`. It is never evaluated."""


def quoted(line: Line) -> str:
    """A string as JSON spells it."""
    start = line.start
    try:
        return str(json.loads(line.of_kind("string", "a string")))
    except ValueError:
        line.fail("this is no string in double quotes", start)


def _string(line: Line) -> str | bytes:
    start, text = line.start, line.take()
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text.removeprefix("f"))
    except (SyntaxError, ValueError):
        line.fail("this string has a bad character or escape", start)
    return _Template(value) if text[0] == "f" else value


def number(line: Line) -> int | float | complex:
    sign = "-" if line.accept("-") else ""
    # Python refuses to convert an integer of more than 4300 digits.
    if line.token.isdecimal() and len(line.token) > 4000:
        line.fail("this number is too long")
    text = sign + line.of_kind("number", "a number")
    if line.token in ("+", "-") and text[-1] != "j":
        text += line.take()
        if not line.token.endswith("j"):
            line.unexpected("an imaginary number")
        text += line.of_kind("number", "an imaginary number")
    if text[-1] == "j":
        return complex(text)
    return int(text) if text.removeprefix("-").isdecimal() else float(text)


def constant(line: Line) -> Const:
    """Read a scalar literal, such as `f64(1.5)`."""
    dtype = DTYPES[line.take()]
    line.expect("(")
    start = line.start
    if dtype == BOOL and line.token not in ("True", "False"):
        line.unexpected("True or False")
    value = _WORDS[line.take()] if dtype == BOOL else number(line)
    try:
        (value,) = array([value], dtype)
    except ValueError as error:
        line.fail(str(error), start)
    line.expect(")")
    return Const(value, dtype)


def array(data: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """Nested lists as an array. Raises `ValueError` if a number's kind or range does not fit."""
    kinds = _ACCEPTED.get(dtype.kind, (bool, int))
    try:
        if all(type(leaf) in kinds for leaf in tree.leaves(data)):
            with np.errstate(over="raise"):
                return np.array(data, dtype)
    except (ArithmeticError, ValueError):
        pass
    raise ValueError(f"the data does not fit the dtype {ir.DTYPE_NAMES[dtype]}, or is ragged")


def _position(line: Line, form: str | None) -> tree.Leaf:
    line.expect("#")
    return tree.Leaf(line.integer(), form or "array")


class Literals:
    """Reads values, given the `declare` lines of the text."""

    def __init__(self) -> None:
        self.declarations: dict[str, ir.Declaration] = {}
        self.stand_ins: dict[str, Any] = {}

    def declare(self, line: Line) -> None:
        name = line.of_kind("word", "a name")
        kind, module, path = (quoted(line) for _ in range(3))
        self.declarations[name] = ir.Declaration(
            kind, module, path, quoted(line) if line.token else ""
        )

    def value(self, line: Line, leaf: ReadLeaf = _position) -> Any:
        token, each = line.token, partial(self.value, line, leaf)
        if line.kind == "number" or token == "-":
            return number(line)
        if line.kind == "string":
            return _string(line)
        if token in _WORDS:
            return _WORDS[line.take()]
        is_constant = token in DTYPES and line.text.startswith("(", line.stop)
        if line.kind == "value" or token == "#" or is_constant:
            return leaf(line, None)
        if token in ir.FORMS:
            return leaf(line, line.take())
        if line.accept("numpy"):
            return constant(line).value if line.token in DTYPES else line.unexpected("a dtype")
        if line.kind == "word":
            return self.named(line, leaf)
        if line.accept("["):
            return line.until("]", each)
        if line.accept("{"):
            return dict(line.until("}", lambda: self.entry(line, each)))
        if not line.accept("("):
            line.unexpected("a value")
        commas = []

        def item() -> Any:
            found = each()
            commas.append(line.token == ",")
            return found

        items = line.until(")", item)
        # As in Python, `(x)` is `x` and `(x,)` is a tuple.
        return items[0] if commas == [False] else tuple(items)

    def entry(self, line: Line, each: Callable[[], Any]) -> tuple[Any, Any]:
        start, key = line.start, each()
        try:
            hash(key)
        except TypeError:
            line.fail("this cannot be a key", start)
        line.expect(":")
        return key, each()

    def arguments(
        self, line: Line, closing: str, leaf: ReadLeaf = _position
    ) -> tuple[list[Any], dict[str, Any]]:
        args, named = [], dict[str, Any]()

        def argument() -> None:
            if line.kind == "word" and line.text[line.stop : line.stop + 80].lstrip()[:1] == "=":
                if line.token in named:
                    line.fail(f"{line.token} is given twice")
                key, _ = line.take(), line.take()
                named[key] = self.value(line, leaf)
            else:
                args.append(self.value(line, leaf))

        line.until(closing, argument)
        return args, named

    def named(self, line: Line, leaf: ReadLeaf) -> Any:
        """Read a name, with its arguments if it has any."""
        start, name = line.start, line.take()
        if name not in ir.FIXED and name not in self.declarations and name not in _MAKERS:
            line.fail(f"{name} is not declared", start)
        is_call, own = line.accept("("), getattr(ir.FIXED.get(name), "has_own_leaves", False)
        args, named = self.arguments(line, ")", _position if own else leaf) if is_call else ([], {})
        try:
            if is_call and name in _MAKERS:
                return _MAKERS[name](*args, **named)
            found = self.find(name, list(named))
            return _made(name, found, args, named) if is_call else found
        except (TypeError, ValueError, KeyError, AttributeError, SyntaxError):
            line.fail(f"{name} cannot be made of these arguments", start)

    def find(self, name: str, fields: list[str]) -> Any:
        """The object of this name, or a stand-in if this process has none of the declared kind."""
        if name in ir.FIXED:
            return ir.FIXED[name]
        declared = self.declarations[name]
        found = declared.find()
        if found is not None and ir.kind_of(found) == declared.kind:
            return found
        if name not in self.stand_ins:
            self.stand_ins[name] = declared.stand_in(fields)
        return self.stand_ins[name]


def _made(name: str, kind: Any, args: list[Any], named: dict[str, Any]) -> Any:
    """The value of `kind(*args, **named)`, built without running a constructor of the user's."""
    if ir.is_exception_class(kind):
        if args and isinstance(args[0], _Template):
            (template,), extra = args, named.pop("if_one", "")
            if named or not isinstance(extra, str):
                raise TypeError
            return Failure(kind, str(template), if_one=extra)
        # Call the `__new__` of its built-in base class, since its own could run any code.
        prototype = ir.FIXED[ir.kind_of(kind)].__new__(kind, *args)
        prototype.args = tuple(args)
        vars(prototype).update(named)
        return Failure(kind, None, prototype)
    if name in ir.FIXED and hasattr(kind, "spelling"):
        return kind(*args)
    if (
        args
        or ir.kind_of(kind) == "object"
        or tuple(named) != getattr(kind, "_fields", tuple(named))
    ):
        raise TypeError
    return tree.assemble(kind, list(named), list(named.values()))
