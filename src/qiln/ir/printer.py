"""The text form of a program. It shows every node as it is, and never simplifies."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

from qiln.ir import tree
from qiln.ir.errors import NOWHERE
from qiln.ir.nodes import Node, Program, Region
from qiln.ir.sizes import Size
from qiln.ir.values import DTYPE_NAMES, Operand, Var

FORMAT_VERSION = 1


def print_program(program: Program) -> str:
    return _Printer().program(program)


def print_node(node: Node) -> str:
    """One node without its regions, for error messages."""
    return _Printer().heading(node)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Var, str] = {}
        self.counts: dict[str, int] = {}
        self.sources: dict[tuple[str, str], int] = {}
        self.lines: list[str] = []

    def name(self, operand: Operand) -> str:
        if not isinstance(operand, Var):
            return repr(operand)
        if operand not in self.names:
            stem = re.sub(r"\W+", "_", operand.name).strip("_").lstrip("0123456789")
            count = self.counts[stem] = self.counts.get(stem, -1) + 1
            suffix = str(count) if not stem else f".{count}" if count else ""
            self.names[operand] = f"%{stem}{suffix}"
        return self.names[operand]

    def sizes(self, sizes: Iterable[Size]) -> str:
        return f"[{', '.join(size.format(self.name) for size in sizes)}]"

    def definitions(self, variables: Iterable[Var]) -> str:
        return ", ".join(
            f"{self.name(v)}: {DTYPE_NAMES[v.dtype]}{self.sizes(v.shape) if v.shape else ''}"
            for v in variables
        )

    def pytree(self, value: Any, operands: tuple[Operand, ...]) -> str:
        if isinstance(value, tree.Leaf):
            operand = operands[value.position]
            plain = value.form == ("array" if operand.shape else "scalar")
            return self.name(operand) if plain else f"{value.form} {self.name(operand)}"
        items, kind = tree.children(value), type(value)
        if items is None:
            return repr(value)
        parts = {key: self.pytree(child, operands) for key, child in items.items()}
        if kind is dict:
            return "{" + ", ".join(f"{key!r}: {part}" for key, part in parts.items()) + "}"
        if kind in (list, tuple):
            inner = ", ".join(parts.values())
            return f"[{inner}]" if kind is list else f"({inner}{',' * (len(parts) == 1)})"
        fields = (f"{tree.path_step(kind, key)[1:]}={part}" for key, part in parts.items())
        return f"{kind.__qualname__}({', '.join(fields)})"

    def heading(self, node: Node) -> str:
        text = f"{self.definitions(node.results)} = " if node.results else ""
        text += node.op.name
        if attributes := node.op.attributes():
            text += "<" + ", ".join(f"{key}={value!r}" for key, value in attributes.items()) + ">"
        operands = [self.name(operand) for operand in node.operands]
        if node.op.indexed:
            operands[0] += self.sizes(node.sizes)
        elif node.sizes:
            text += f" {self.sizes(node.sizes)}"
        return f"{text} {', '.join(operands)}".rstrip()

    def region(self, region: Region, indent: str) -> None:
        for node in region.nodes:
            line = indent + self.heading(node)
            if node.location != NOWHERE:
                file, number, function = node.location
                line += (
                    f"  @{self.sources.setdefault((file, function), len(self.sources))}:{number}"
                )
            self.lines.append(line)
            for inner in node.regions:
                params = f"({self.definitions(inner.params)}) " if inner.params else ""
                self.lines.append(f"{indent}  {params}{{")
                self.region(inner, indent + "    ")
                self.lines.append(f"{indent}  }}")
        self.lines.append(f"{indent}yield {', '.join(map(self.name, region.results))}".rstrip())

    def program(self, program: Program) -> str:
        body = program.body
        sizes = f"[{', '.join(map(self.name, program.sizes))}]" if program.sizes else ""
        self.lines = [
            f"qiln {FORMAT_VERSION}",
            f"program {json.dumps(program.name)} {sizes}({self.definitions(body.params)}) {{",
        ]
        self.region(body, "  ")
        self.lines.append("}")
        positional, keywords = program.arguments
        self.lines.append(f"arguments {self.pytree(positional, body.params)}")
        if keywords:
            self.lines.append(f"keywords {self.pytree(keywords, body.params)}")
        self.lines.append(f"returns {self.pytree(program.returns, body.results)}")
        finals = body.results[len(body.results) - len(program.written) :]
        for position, final in zip(program.written, finals, strict=True):
            self.lines.append(f"writes {self.name(body.params[position])} = {self.name(final)}")
        for position in program.strided:
            layout = "rows" if position in program.rows else "strided"
            self.lines.append(f"layout {self.name(body.params[position])} {layout}")
        for (file, function), number in self.sources.items():
            self.lines.append(f"source @{number} {json.dumps(file)} {json.dumps(function)}")
        return "\n".join(self.lines) + "\n"
