"""A `Program` as a function that can be traced, and so compiled and transformed again."""

from __future__ import annotations

import copyreg
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from qiln import ops
from qiln.api.jit.leaves import (
    conformed,
    dtype,
    fresh,
    is_array,
    is_value,
    rank,
    type_text,
    unified,
)
from qiln.api.pickling import Portable, Saved, makes, record
from qiln.ir import Cloning, Node, Operand, Program, Var, is_object, named, tree
from qiln.numpy.base import shape_of
from qiln.optimize import without_ownership
from qiln.text import parse
from qiln.trace.calls import Interpreted, adopt
from qiln.trace.control import Recursions, select
from qiln.trace.core import as_size, current, wrap
from qiln.trace.values import Deferred, Invocation, Object, Pick, Recipe


def _match(expected: Any, value: Any, path: str) -> Iterator[tuple[tree.Leaf, Any]]:
    if isinstance(expected, tree.Leaf):
        yield expected, value
        return
    parts, given = tree.children(expected), tree.children(value)
    if (parts or {}).keys() != (given or {}).keys() or (
        type(expected) is not getattr(value, "python_type", type(value))
        and not hasattr(expected, "_declaration")
    ):
        raise TypeError(f"{path} does not have the structure that the program was captured with")
    if parts is None and expected != value:
        raise ValueError(f"{path} is {value!r}, but the program was captured for {expected!r}")
    for key, part in (parts or {}).items():
        yield from _match(part, (given or {})[key], path + tree.path_step(type(value), key))


def parameters(program: Program, args: Any, kwargs: Any) -> list[Any]:
    """A call's value for each of the program's parameters."""
    params, found = program.body.params, dict[int, Any]()
    for expected, given, name in zip(
        program.arguments, (args, kwargs), ("args", "kwargs"), strict=True
    ):
        for leaf, value in _match(expected, given, name):
            param, wants_array = params[leaf.position], leaf.form == "array"
            fits = is_value(value) and (is_array(value), rank(value)) == (
                wants_array,
                len(param.shape),
            )
            if not is_object(param) and not (
                fits and np.can_cast(dtype(value), param.dtype, "no" if wants_array else "safe")
            ):
                wanted = f"a {len(param.shape)}-dimensional array" if wants_array else "a scalar"
                raise TypeError(
                    f"argument {param.name} must be {wanted} of {param.dtype}, "
                    f"not {type_text(value)}"
                )
            if found.setdefault(leaf.position, value) is not value:
                raise ValueError(f"the program takes one array twice, as {param.name}")
    for k, param in enumerate(params):
        if k not in found:
            raise TypeError(
                f"no argument gives {param.name}, which the function read from outside. Use capture"
            )
    return [found[k] for k in range(len(params))]


@named("same")
def _same(value: Any) -> Any:
    return value


def _result(operand: Operand, form: str) -> Any:
    if isinstance(operand, Var) and is_object(operand):
        return Object(operand)
    return wrap(operand, weak=True) if form == "python" else fresh(operand, form == "array")


class _Relabelling(Cloning):
    """The program's recursive functions must not be taken for those around it."""

    def node(self, node: Node) -> Node:
        if isinstance(node.op, ops.Call):
            node = node.replace(
                op=replace(node.op, label=node.op.label + current()[Recursions].labels + 1)
            )
        return super().node(node)


makes("program")(parse)
copyreg.pickle(Program, lambda program: record("program", str(program)))


class Inlining(Interpreted, Portable, kind="inlined program"):
    def __init__(self, program: Program) -> None:
        self.__name__, self.program = program.name, without_ownership(program)

    def _saved(self) -> Saved:
        return {"program": self.program}, ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        program, trace = self.program, current()
        body, values = program.body, parameters(program, *unified((args, kwargs)))
        labels = [node.op.label for node in body.walk() if isinstance(node.op, ops.Recursion)]
        cloning = _Relabelling()
        for param, value in zip(body.params, values, strict=True):
            for size, extent in zip(
                param.shape, shape_of(value) if param.shape else (), strict=True
            ):
                if (
                    isinstance(size.atom, Var)
                    and size.atom in program.sizes
                    and size.atom not in cloning.values
                ):
                    cloning.bind(size.atom, ops.size(trace, extent))
            cloning.bind(
                param,
                conformed(value, param.type.substitute(cloning.sizes), f"argument {param.name}"),
            )
        storages = [getattr(value, "storage", None) for value in values]
        for k in program.written:
            if storages.count(storages[k]) > 1:
                raise ValueError(f"argument {body.params[k].name} is written, and overlaps another")
        flat = cloning.inline(trace, body)
        trace[Recursions].labels += max(labels, default=-1) + 1
        for k, final in zip(reversed(program.written), reversed(flat), strict=False):
            values[k].write(ops.cast(trace, final, values[k].extents))
        results = [
            _result(operand, form) for operand, form in zip(flat, program.forms, strict=False)
        ]

        def made(part: Any) -> Any:
            if isinstance(part, Pick):
                options = [tree.map_leaves(made, option) for option in part.options]
                return select(as_size(results[part.index.position]), options)
            if isinstance(part, Recipe):
                return Deferred(Invocation(_same, ((part,), {}), program.forms), *results)
            return results[part.position] if isinstance(part, tree.Leaf) else part

        return adopt(tree.map_leaves(made, program.returns))
