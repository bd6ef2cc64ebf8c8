"""The text form of values, nodes and regions. It shows every node as it is, and never simplifies.

The terms of a size come in the order in which the text defines their values. So a program that is
parsed from the text prints as the same text again.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import BuiltinMethodType
from typing import Any

import numpy as np

from qiln.ir import tree
from qiln.ir.errors import NOWHERE, Failure
from qiln.ir.nodes import Node, Region, variables_in
from qiln.ir.sizes import Atom, Size
from qiln.ir.symbols import FIXED, LAZY_FIXED, Declaration, declaration, fixed_name
from qiln.ir.values import DTYPE_NAMES, INDEX, OBJECT, Const, Operand, Var, is_object

FORMS = ("array", "scalar", "python")
"""How Python may hold a number or an array. An object's form, "object", is never printed."""
RESERVED = frozenset(
    (*FORMS, *DTYPE_NAMES.values(), "numpy", "dtype", "partial", "method", "f", "b"),
) | {"None", "True", "False", "Ellipsis", "nan", "inf", "nanj", "infj"}
_LITERALS = (type(None), bool, int, float, complex, str, bytes, type(...))


def plain_form(operand: Operand) -> str:
    """The form that a value has unless the text names another."""
    if is_object(operand):
        return "object"
    return "array" if operand.shape else "scalar"


def _stem(name: str) -> str:
    """The name without the characters that the parser would not read as a part of it."""
    return re.sub(r"\W+", "_", name).lstrip("_0123456789").rstrip("_")


class Printer:
    """Prints parts of one program. It names values, objects and sources as it meets them."""

    def __init__(self) -> None:
        self.names: dict[Atom, str] = {}
        self.counts: dict[str, int] = {}
        self.ordered: dict[Atom, Size] = {}
        self.sources: dict[tuple[str, str], int] = {}
        self.objects: dict[Declaration, str] = {}

    def name(self, operand: Operand) -> str:
        if not isinstance(operand, Var):
            return repr(operand)
        if operand not in self.names:
            stem = _stem(operand.name)
            count = self.counts[stem] = self.counts.get(stem, -1) + 1
            # Unnamed values are `%0`, `%1`. Named ones are `%x`, `%x.1`, `%x.2`.
            suffix = str(count) if not stem else f".{count}" if count else ""
            self.names[operand] = f"%{stem}{suffix}"
            if operand.type == INDEX:
                # Sizes sort their terms by the age of the variables. They are printed in terms of
                # twins, whose ages follow the text.
                self.names[twin := Var(INDEX)] = self.names[operand]
                self.ordered[operand] = Size.of(twin)
        return self.names[operand]

    def sizes(self, sizes: Sequence[Size]) -> str:
        for var in sorted(set(variables_in(sizes)).difference(self.names), key=lambda v: v.key):
            self.name(var)
        texts = (size.substitute(self.ordered).format(self.names.__getitem__) for size in sizes)
        return f"[{', '.join(texts)}]"

    def definitions(self, variables: Iterable[Var]) -> str:
        return ", ".join(
            f"{self.name(v)}: {DTYPE_NAMES.get(v.dtype, v.dtype)}"
            + (self.sizes(v.shape) if v.shape else "")
            for v in variables
        )

    def object(self, value: Any) -> str:
        """The name of a Python object. One without a fixed name gets a `declare` line."""
        if name := fixed_name(value):
            return name
        if (found := declaration(value)) not in self.objects:
            stem = _stem(found.name.rpartition(".")[2])
            name = stem = stem if stem.isidentifier() else "object"
            # The name must not be one that the parser would read as something else.
            while name in (*FIXED, *LAZY_FIXED, *RESERVED, *self.objects.values()):
                name = f"{stem}_{len(self.objects)}" if name == stem else f"{name}_"
            self.objects[found] = name
        return self.objects[found]

    def value(self, value: Any, leaf: Callable[[tree.Leaf], str] = repr) -> str:
        """An attribute or a pytree, as `text/literals.py` reads it."""

        def call(head: str, *args: Any, **named: Any) -> str:
            parts = [*map(each, args), *(f"{key}={each(part)}" for key, part in named.items())]
            return f"{head}({', '.join(parts)})"

        kind, each = type(value), partial(self.value, leaf=leaf)
        if kind in _LITERALS:
            return repr(value)
        if kind is tree.Leaf:
            return leaf(value)
        if kind is Failure:
            return self.failure(value)
        if isinstance(value, np.generic) and value.dtype in DTYPE_NAMES:
            return f"numpy {Const(value, value.dtype)!r}"
        if isinstance(value, np.dtype) and (value in DTYPE_NAMES or value == OBJECT):
            return call("dtype", value.name)
        if kind in (slice, range):
            return call(kind.__name__, value.start, value.stop, value.step)
        if kind is partial:
            return call("partial", value.func, *value.args, **value.keywords)
        if kind is BuiltinMethodType and type(value.__self__) is str:
            return call("method", value.__self__, value.__name__)
        if fixed_name(kind) and hasattr(kind, "spelling"):
            # The leaves of a recorded call stand for its own operands, not for the program's.
            each = partial(self.value) if getattr(kind, "has_own_leaves", False) else each
            return call(self.object(kind), *value.spelling())
        items = tree.children(value)
        if items is None:
            return self.object(value)
        if kind is dict:
            return "{" + ", ".join(f"{each(k)}: {each(part)}" for k, part in items.items()) + "}"
        if kind in tree.DICTS:
            return call(kind.__name__, items)
        if kind in (list, tuple):
            inner = ", ".join(map(each, value))
            return f"[{inner}]" if kind is list else f"({inner}{',' * (len(value) == 1)})"
        parts = (f"{tree.path_step(kind, key)[1:]}={each(part)}" for key, part in items.items())
        return f"{self.object(kind)}({', '.join(parts)})"

    def failure(self, failure: Failure) -> str:
        if failure.prototype is None:
            parts = [f"f{failure.template!r}"]
            if failure.if_one:
                parts.append(f"if_one={failure.if_one!r}")
        else:
            held = {k: v for k, v in vars(failure.prototype).items() if k.isidentifier()}
            parts = list(map(self.value, failure.prototype.args))
            parts += [f"{key}={self.value(part)}" for key, part in held.items()]
        return f"{self.object(failure.kind)}({', '.join(parts)})"

    def pytree(self, value: Any, operands: Sequence[Operand], seen: dict[int, str]) -> str:
        """A pytree whose leaves stand for `operands`. Each leaf's form is noted in `seen`."""

        def leaf(leaf: tree.Leaf) -> str:
            operand, seen[leaf.position] = operands[leaf.position], leaf.form
            # The parser takes a name for its first position, so a repeat is printed as `#position`.
            name = self.name(operand) if operands.index(operand) == leaf.position else repr(leaf)
            return name if leaf.form == plain_form(operand) else f"{leaf.form} {name}"

        return self.value(value, leaf)

    def heading(self, node: Node) -> str:
        """One node without its regions."""
        text = f"{self.definitions(node.results)} = " if node.results else ""
        text += node.op.name
        if attributes := node.op.attributes():
            text += f"<{', '.join(f'{k}={self.value(v)}' for k, v in attributes.items())}>"
        operands = [self.name(operand) for operand in node.operands]
        if node.op.indexed and operands:
            operands[0] += self.sizes(node.sizes)
        elif node.sizes:
            text += f" {self.sizes(node.sizes)}"
        return f"{text} {', '.join(operands)}".rstrip()

    def region(self, region: Region, indent: str) -> Iterator[str]:
        for node in region.nodes:
            line = indent + self.heading(node)
            if node.location != NOWHERE:
                file, number, function = node.location
                source = self.sources.setdefault((file, function), len(self.sources))
                line += f"  @{source}:{number}"
            yield line
            for inner in node.regions:
                params = f"({self.definitions(inner.params)}) " if inner.params else ""
                yield f"{indent}  {params}{{"
                yield from self.region(inner, indent + "    ")
                yield f"{indent}  }}"
        yield f"{indent}yield {', '.join(map(self.name, region.results))}".rstrip()
