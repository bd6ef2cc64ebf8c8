"""The text form of a program. It shows every node as it is, and never simplifies.

A size's terms come in the order in which the text defines their values, so that the text alone
decides how it is printed again.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import BuiltinMethodType
from typing import Any

import numpy as np

from qiln.ir import tree
from qiln.ir.errors import NOWHERE, Failure
from qiln.ir.nodes import Node, Program, Region, variables_in
from qiln.ir.sizes import Atom, Size
from qiln.ir.symbols import FIXED, Declaration, declaration, fixed_name
from qiln.ir.values import DTYPE_NAMES, INDEX, OBJECT, Const, Operand, Var, is_object

FORMAT_VERSION = 2
FORMS = ("array", "scalar", "python")
"""Those of numbers and arrays. An object has only the form "object", which is never spelled."""
RESERVED = frozenset(
    (*FORMS, *DTYPE_NAMES.values(), "numpy", "dtype", "partial", "method", "f", "b"),
) | {"None", "True", "False", "Ellipsis", "nan", "inf", "nanj", "infj"}
_LITERALS = (type(None), bool, int, float, complex, str, bytes, type(...))


def print_program(program: Program) -> str:
    return _Printer().program(program)


def print_node(node: Node) -> str:
    """One node without its regions, for error messages."""
    return _Printer().heading(node)


def plain_form(operand: Operand) -> str:
    if is_object(operand):
        return "object"
    return "array" if operand.shape else "scalar"


def _stem(name: str) -> str:
    return re.sub(r"\W+", "_", name).lstrip("_0123456789").rstrip("_")


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Atom, str] = {}
        self.counts: dict[str, int] = {}
        self.ordered: dict[Atom, Size] = {}
        self.sources: dict[tuple[str, str], int] = {}
        self.objects: dict[Declaration, str] = {}
        self.lines: list[str] = []

    def name(self, operand: Operand) -> str:
        if not isinstance(operand, Var):
            return repr(operand)
        if operand not in self.names:
            stem = _stem(operand.name)
            count = self.counts[stem] = self.counts.get(stem, -1) + 1
            suffix = str(count) if not stem else f".{count}" if count else ""
            self.names[operand] = f"%{stem}{suffix}"
            if operand.type == INDEX:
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
        if name := fixed_name(value):
            return name
        if (found := declaration(value)) not in self.objects:
            stem = _stem(found.name.rpartition(".")[2])
            name = stem = stem if stem.isidentifier() else "object"
            while name in FIXED or name in RESERVED or name in self.objects.values():
                name = f"{stem}_{len(self.objects)}" if name == stem else f"{name}_"
            self.objects[found] = name
        return self.objects[found]

    def value(self, value: Any, leaf: Callable[[tree.Leaf], str] = repr) -> str:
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
            # A call's leaves are its own operands.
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
            parts = [
                f"f{failure.template!r}",
                *[f"if_one={failure.if_one!r}"] * bool(failure.if_one),
            ]
        else:
            held = {k: v for k, v in vars(failure.prototype).items() if k.isidentifier()}
            parts = list(map(self.value, failure.prototype.args))
            parts += [f"{key}={self.value(part)}" for key, part in held.items()]
        return f"{self.object(failure.kind)}({', '.join(parts)})"

    def pytree(self, value: Any, operands: Sequence[Operand], seen: dict[int, str]) -> str:
        def leaf(leaf: tree.Leaf) -> str:
            operand, seen[leaf.position] = operands[leaf.position], leaf.form
            name = self.name(operand) if operands.index(operand) == leaf.position else repr(leaf)
            return name if leaf.form == plain_form(operand) else f"{leaf.form} {name}"

        return self.value(value, leaf)

    def heading(self, node: Node) -> str:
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

    def region(self, region: Region, indent: str) -> None:
        for node in region.nodes:
            line = indent + self.heading(node)
            if node.location != NOWHERE:
                file, number, function = node.location
                source = self.sources.setdefault((file, function), len(self.sources))
                line += f"  @{source}:{number}"
            self.lines.append(line)
            for inner in node.regions:
                params = f"({self.definitions(inner.params)}) " if inner.params else ""
                self.lines.append(f"{indent}  {params}{{")
                self.region(inner, indent + "    ")
                self.lines.append(f"{indent}  }}")
        self.lines.append(f"{indent}yield {', '.join(map(self.name, region.results))}".rstrip())

    def program(self, program: Program) -> str:
        body, lines = program.body, self.lines
        sizes = f"[{', '.join(map(self.name, program.sizes))}]" if program.sizes else ""
        lines.append(f"qiln {FORMAT_VERSION}")
        lines.append(
            f"program {json.dumps(program.name)} {sizes}({self.definitions(body.params)}) {{"
        )
        self.region(body, "  ")
        lines.append("}")
        (positional, keywords), seen = program.arguments, dict[int, str]()
        lines.append(f"arguments {self.pytree(positional, body.params, {})}")
        if keywords:
            lines.append(f"keywords {self.pytree(keywords, body.params, {})}")
        lines.append(f"returns {self.pytree(program.returns, body.results, seen)}")
        pairs = enumerate(zip(program.forms, body.results, strict=False))
        if any(form != seen.get(k, plain_form(result)) for k, (form, result) in pairs):
            lines.append(f"forms {self.value(program.forms)}")
        finals = body.results[len(body.results) - len(program.written) :]
        for position, final in zip(program.written, finals, strict=True):
            lines.append(f"writes {self.name(body.params[position])} = {self.name(final)}")
        for position in program.strided:
            layout = "rows" if position in program.rows else "strided"
            lines.append(f"layout {self.name(body.params[position])} {layout}")
        for found, name in self.objects.items():
            lines.append(
                f"declare {name} {' '.join(map(json.dumps, found[: 3 + bool(found.key)]))}"
            )
        for (file, function), number in self.sources.items():
            lines.append(f"source @{number} {json.dumps(file)} {json.dumps(function)}")
        return "\n".join(lines) + "\n"
