"""Traces a call so that a transformation can take its nodes.

The call is traced where it stands, so its effects and writes are those of a plain call. The
transformation then replaces its nodes with others that define the same variables.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from pickle import PicklingError
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from qiln import ops
from qiln.api.jit.bystanders import is_part_of_trace
from qiln.api.jit.compiled import Compiled, disable_jit
from qiln.api.jit.leaves import as_arrays, is_value, operand_of, unified, with_values
from qiln.api.jit.signature import Signature
from qiln.api.pickling import Portable, Saved
from qiln.ir import Cloning, Node, Op, Operand, Region, Var, is_inexact, tree
from qiln.numpy.base import new_array
from qiln.trace.calls import Interpreted, adopt, call, held_by
from qiln.trace.core import (
    Array,
    Limits,
    Options,
    Scalar,
    Stream,
    active,
    current,
    held_in_c_order,
    is_c_ordered,
    is_weak,
    known_order,
)
from qiln.trace.values import Object, Python, born, conversions

Rule = Callable[..., Any]
"""Gets the function, the transformation's options, and then the call's args and kwargs."""


_RULES: dict[str, tuple[Rule, Any]] = {}


def pickled_as(name: str, options: Any = None) -> Callable[[Rule], Rule]:
    """Gives a rule its name in pickles. Its options are None, or a named tuple of that class."""

    def register(rule: Rule) -> Rule:
        _RULES[name] = rule, options
        return rule

    return register


class Transformation(Interpreted, Portable, kind="transformation"):
    __wrapped__: Any

    def __init__(self, rule: Rule, function: Any, options: Any) -> None:
        if not callable(function):
            raise TypeError(f"expected a function to transform, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._rule, self._options = rule, options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if active.get() is None:  # Compiled code has left the call to Python.
            return transformed(self._rule, self.__wrapped__, self._options)(*args, **kwargs)
        return self._rule(held_by(self, "__wrapped__"), self._options, args, kwargs)

    def _saved(self) -> Saved:
        for name, (rule, options) in _RULES.items():
            if rule is self._rule:
                given = self._options._asdict() if options else {}
                return {"rule": name, **given}, (self.__wrapped__,)
        raise PicklingError(f"this transformation of {self.__wrapped__!r} cannot be pickled")

    def _restore(self, *held: Any, **settings: Any) -> None:
        rule, options = _RULES[settings.pop("rule")]
        Transformation.__init__(self, rule, held[0], options and options(**settings))


class Transformed(Compiled[..., Any], kind="transformed"):
    """It has no plain form, so it compiles even under `disable_jit`."""

    __slots__ = ()

    def __init__(self, transformation: Transformation, seeds: Stream | None = None) -> None:
        inner = transformation.__wrapped__
        limits = inner._options.limits if isinstance(inner, Compiled) else Limits()
        signature = Signature(transformation, None, None, None)
        super().__init__(transformation, signature, Options(seeds=seeds, limits=limits))
        self._is_copy = getattr(inner, "_is_copy", False)

    def _saved(self) -> Saved:
        return {"streams": self._options.seeds is not None}, (self.__wrapped__, self._attributes())

    def _restore(self, *held: Any, **settings: Any) -> None:
        Transformed.__init__(self, held[0], Stream() if settings["streams"] else None)
        vars(self).update(held[1])

    def _run_plainly(self, args: Any, kwargs: Any) -> Any:
        with disable_jit(False):
            return self(*args, **kwargs)


class _Kept(dict[Any, Transformed]):
    """A function's transformations. They go when it does, and are not pickled with it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


_recent, _MAX_RECENT = _Kept(), 16
"""Those of the latest callables that cannot keep their own."""


def transformed(rule: Rule, function: Any, options: Any = None) -> Callable[..., Any]:
    """Outside a trace the result compiles. `grad(f)(x)` in a loop does so only once."""
    transformation = Transformation(rule, function, options)
    if is_part_of_trace():
        born(transformation)
        return transformation
    # A bound method is made anew each time, and `functools.wraps` hands attributes on.
    parts = (
        (function.__func__, function.__self__) if isinstance(function, MethodType) else (function,)
    )
    key = *map(id, parts), rule, repr(options)
    if (
        len(parts) == 1
        and isinstance(function, FunctionType | Compiled | Interpreted | functools.partial)
        and not tree.is_record(type(function))
    ):
        kept = vars(function).setdefault("__transformed__", _Kept())
    else:
        kept = _recent
        for oldest in list(kept)[:-_MAX_RECENT]:
            kept.pop(oldest, None)
    compiled: Transformed = kept.get(key) or kept.setdefault(key, Transformed(transformation))
    return compiled


def stand_in(like: Any, var: Operand) -> Any:
    """The operand, held as `like` is."""
    if not isinstance(like, Array):
        return Scalar(var, is_weak(like))
    return new_array(var) if is_c_ordered(like) else held_in_c_order(var, known_order(like))


def marked(value: Any) -> Var:
    """The value under a variable of its own, which nothing else uses."""
    operand = operand_of(value)
    var = Var(operand.type)
    ops.define(current(), var, operand)
    return var


def splice(nodes: Iterable[Node]) -> None:
    for node in nodes:
        current().keep(node)


class Span:
    """The nodes that the current block gets from now on."""

    def __init__(self) -> None:
        self.block = current().block
        self.start = len(self.block.nodes)

    @property
    def nodes(self) -> list[Node]:
        return self.block.nodes[self.start :]

    def replace(self, nodes: Iterable[Node]) -> None:
        del self.block.nodes[self.start :]
        splice(nodes)

    def enclose(self, op: Op, operands: Sequence[Operand]) -> None:
        """Make the nodes the region of one node, which gives all that they define."""
        results = [var for node in self.nodes for var in node.results]
        region = Cloning().region(Region((), self.nodes, results))
        self.replace([Node(op, operands, results, (), [region], current().location)])


def _zero(_: Any) -> float:
    return 0.0


def _spread(value: Any, derivative: Any) -> Any:
    """A derivative of one number, for each element of what Python has made."""

    def repeated(leaf: Any) -> Any:
        shape = np.shape(leaf)
        return tree.map_leaves(lambda d: np.full((*shape, *np.shape(d)), d)[()], derivative)

    return tree.map_leaves(repeated, value)


class Recording(Span):
    """A call whose arguments at `positions` are differentiated. `variables` are their leaves.

    An object of Python's in the result is taken for a real number. With `any_shape`, a zero that
    depends on it stands in for it instead. Its derivative is zero, or else an error, in any shape.
    """

    def __init__(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        positions: Sequence[int],
        any_shape: bool = False,
    ) -> None:
        self._objects: dict[int, Object] = {}
        """By the `id` of the zero that stands in for each."""

        def number(leaf: Any) -> Any:
            if not isinstance(leaf, Object):
                return leaf
            if not any_shape:
                return conversions.real(leaf)
            zero = trace[Python].operate("a result", _zero, [leaf], float, copies=True)
            self._objects[id(zero)] = leaf
            return zero

        trace, self.inputs = current(), tuple(args[k] for k in positions)
        self.leaves = list(filter(is_value, tree.leaves(self.inputs)))
        self.variables = list(map(marked, self.leaves))
        own = list(map(stand_in, self.leaves, self.variables))
        self._arrays = [
            (leaf, leaf.storage.read(), copy, var)
            for leaf, copy, var in zip(self.leaves, own, self.variables, strict=True)
            if isinstance(leaf, Array)
        ]
        given = dict(enumerate(args)) | dict(
            zip(positions, with_values(self.inputs, own), strict=True)
        )
        super().__init__()
        trace.derivatives.perturbed.update(self.variables)
        trace.derivatives.order, trace.derivatives.count = (
            trace.derivatives.order + 1,
            trace.derivatives.count + 1,
        )
        try:
            self.result = as_arrays(unified(call(function, list(given.values()), kwargs)))
            if any(isinstance(leaf, Object) for leaf in tree.leaves(self.result)):
                self.result = adopt(tree.map_leaves(number, self.result))
        finally:
            trace.derivatives.order, trace.derivatives.count = (
                trace.derivatives.order - 1,
                trace.derivatives.count - 1,
            )
            trace.derivatives.perturbed.difference_update(self.variables)

    @property
    def seeds(self) -> list[Var]:
        return list(filter(is_inexact, self.variables))

    def with_objects(self, part: Any) -> Any:
        """A part of the result as the function gave it."""
        if not self._objects:
            return part
        return adopt(tree.map_leaves(lambda leaf: self._objects.get(id(leaf), leaf), part))

    def spread(self, output: Any, derivative: Any) -> Any:
        """The derivative, whose tree starts as that of `output`, with the axes of the objects."""
        if not self._objects:
            return derivative
        if (items := tree.children(output)) is not None:
            parts = map(self.spread, items.values(), (tree.children(derivative) or {}).values())
            return adopt(tree.assemble(type(output), list(items), list(parts)))
        if id(output) not in self._objects:
            return derivative
        values = [self._objects[id(output)], derivative]
        return current()[Python].operate("a result", _spread, values, copies=True)

    def write_back(self) -> None:
        """The function has written to stand-ins. Give the arguments what a plain call would."""
        trace, used = current(), Region((), self.nodes, ()).uses
        storages = [leaf.storage for leaf, *_ in self._arrays]
        written = []
        for leaf, before, copy, var in self._arrays:
            changed = copy.storage.read() is not var
            shared = before in used or storages.count(leaf.storage) > 1
            is_moved = leaf.storage.shared is None and leaf.storage.read() is not before
            if (changed and shared) or is_moved:
                trace.refuse(
                    "an array that is differentiated is also reached by another name, and the "
                    "function writes to it. Pass a copy"
                )
            written += [(leaf, copy)] * changed
        for leaf, copy in written:
            (leaf.replace_contents if leaf.is_whole else leaf.write)(copy.read())
