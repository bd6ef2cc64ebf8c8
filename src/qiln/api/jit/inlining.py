"""A `Program` as a function that can be traced, and so compiled and transformed again."""

from __future__ import annotations

import copyreg
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from qiln import ops
from qiln.api.core import conformed, dtype, fresh, is_array, is_value, rank, type_text, unified
from qiln.api.pickling import Portable, Saved, makes, record
from qiln.ir import Cloning, Node, Operand, Program, Var, is_object, named, tree
from qiln.numpy.base import shape_of
from qiln.optimize import without_ownership
from qiln.trace.calls import Interpreted, adopt
from qiln.trace.control import Recursions, select
from qiln.trace.core import as_size, current, wrap
from qiln.trace.values import Deferred, Invocation, Object, Pick, Recipe


def _match(expected: Any, value: Any, path: str) -> Iterator[tuple[tree.Leaf, Any]]:
    """Pair each parameter in a program's tree of arguments with the value that a call gives."""
    if isinstance(expected, tree.Leaf):
        yield expected, value
        return
    parts, given = tree.children(expected), tree.children(value)
    # A class that was parsed from text only describes the user's, so it cannot be compared.
    is_parsed = hasattr(expected, "_declaration")
    is_same_kind = is_parsed or type(expected) is getattr(value, "python_type", type(value))
    if not is_same_kind or (parts or {}).keys() != (given or {}).keys():
        raise TypeError(f"{path} does not have the structure that the program was captured with")
    if parts is None and expected != value:
        raise ValueError(f"{path} is {value!r}, but the program was captured for {expected!r}")
    for key, part in (parts or {}).items():
        yield from _match(part, (given or {})[key], path + tree.path_step(type(value), key))


def _require_fit(param: Var, wants_array: bool, value: Any) -> None:
    fits = is_value(value) and is_array(value) == wants_array and rank(value) == len(param.shape)
    if not fits or not np.can_cast(dtype(value), param.dtype, "no" if wants_array else "safe"):
        wanted = f"a {len(param.shape)}-dimensional array" if wants_array else "a scalar"
        raise TypeError(
            f"argument {param.name} must be {wanted} of {param.dtype}, not {type_text(value)}"
        )


def parameters(program: Program, args: Any, kwargs: Any) -> list[Any]:
    """A call's value for each of the program's parameters."""
    params, found = program.body.params, dict[int, Any]()
    positional, keywords = program.arguments
    for leaf, value in chain(_match(positional, args, "args"), _match(keywords, kwargs, "kwargs")):
        if not is_object(param := params[leaf.position]):
            _require_fit(param, leaf.form == "array", value)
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
    """Gives the program's recursive functions labels that the trace has not used yet."""

    def node(self, node: Node) -> Node:
        if isinstance(node.op, ops.Call):
            label = node.op.label + current()[Recursions].labels + 1
            node = node.replace(op=replace(node.op, label=label))
        return super().node(node)


@makes("program")
def _from_text(text: str) -> Program:
    from qiln.text import parse  # Few programs need the parser.

    return parse(text)


copyreg.pickle(Program, lambda program: record("program", str(program)))


class Inlining(Interpreted, Portable, kind="inlined program"):
    """Calling it in a trace copies the program's nodes into that trace."""

    always_compiles = True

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
            # A size gets its value from the first axis that has it. Later axes must agree.
            extents = shape_of(value) if param.shape else ()
            for size, extent in zip(param.shape, extents, strict=True):
                var = size.atom
                if isinstance(var, Var) and var in program.sizes and var not in cloning.values:
                    cloning.bind(var, ops.size(trace, extent))
            type = param.type.substitute(cloning.sizes)
            cloning.bind(param, conformed(value, type, f"argument {param.name}"))
        storages = [getattr(value, "storage", None) for value in values]
        for k in program.written:
            if storages.count(storages[k]) > 1:
                raise ValueError(f"argument {body.params[k].name} is written, and overlaps another")
        flat = cloning.inline(trace, body)
        trace[Recursions].labels += max(labels, default=-1) + 1
        # The last results are the final contents of the arguments that the program writes to.
        for k, final in zip(reversed(program.written), reversed(flat), strict=False):
            values[k].write(ops.cast(trace, final, values[k].extents))
        results = list(map(_result, flat, program.forms))

        def made(part: Any) -> Any:
            if isinstance(part, Pick):
                options = [tree.map_leaves(made, option) for option in part.options]
                return select(as_size(results[part.index.position]), options)
            if isinstance(part, Recipe):
                return Deferred(Invocation(_same, ((part,), {}), program.forms), *results)
            return results[part.position] if isinstance(part, tree.Leaf) else part

        return adopt(tree.map_leaves(made, program.returns))
