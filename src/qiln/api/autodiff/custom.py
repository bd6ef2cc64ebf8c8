"""`custom_jvp` and `custom_vjp`: functions that say how to differentiate them.

Neither changes what a call computes. Where no derivative can reach the call, it is plain.

A custom derivative becomes a `custom` node, with one region for the body and one for the rule:

>>> rounded = qiln.custom_jvp(lambda x: np.round(x))
>>> rounded.defjvps(lambda tangent, result, x: tangent)
>>> print(*qiln.value_and_grad(rounded)(2.4))
2.0 1.0

The rule is traced at the call, since the variables that it closes over may change afterwards.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from qiln import ir, ops
from qiln.analysis import picked
from qiln.api import core
from qiln.api.autodiff.linear import filled, inexact_types, slots, tangents_for
from qiln.api.autodiff.symbolic_zeros import (
    CustomVJPPrimal,
    SymbolicZero,
    is_perturbed,
    used_results,
    zero_like,
)
from qiln.api.autodiff.wrappers import Code, Wrapper, isolated
from qiln.api.core import (
    Function,
    at,
    is_leaf,
    is_value,
    stand_in,
    unified,
    value_leaves,
    with_values,
)
from qiln.api.pickling import Saved
from qiln.ir import Block, Node, Operand, Region, Var, is_inexact, signature_of, tree
from qiln.trace.calls import aware, call, held_by
from qiln.trace.control import Recursions, describe
from qiln.trace.core import Array, Unreachable, current

_Applied = tuple[Any, Callable[[Any], list[Operand]]]
"""A rule's result, and a function from that result in its final types to its tangents."""


def _isolated(name: str, body: Code) -> tuple[Block, list[Operand] | None]:
    return isolated(f"{name} has a custom derivative, so neither it nor its rule may", body)


def _region(name: str, params: Sequence[Var], body: Code, like: Code) -> Region:
    """Isolated code as a region. If the body always raises, `like` gives results of its types."""
    block, results = _isolated(name, body)
    with current().inside(block):
        return block.region(params, like() if results is None else results)


class _RuleInput(NamedTuple):
    """The user's rules for one call. `primals` are those of the `args` that have `tangents`."""

    rules: Sequence[Any]
    args: Sequence[Any]
    primals: Any
    tangents: Sequence[Var]
    op: ops.Custom
    perturbed: Sequence[bool] | None
    """With symbolic zeros, whether each value of the primals has one of the `tangents`."""


class _Custom(Wrapper):
    zero_class: ClassVar[type] = SymbolicZero
    primal_class: ClassVar[type] = CustomVJPPrimal
    """What the rules get with symbolic zeros. Rules that were written for JAX need its classes."""

    def __init__(
        self,
        fun: Function,
        nondiff_argnums: Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
    ) -> None:
        super().__init__(fun)
        names = list(signature_of(fun).parameters) if nondiff_argnames else []
        self._nondiff = sorted({*nondiff_argnums, *map(names.index, nondiff_argnames)})
        self._rules: tuple[Any, ...] = ()
        self._symbolic_zeros = False

    def _saved(self) -> Saved:
        settings = {"symbolic_zeros": True} if self._symbolic_zeros else {}
        return {"nondiff_argnums": self._nondiff, **settings}, (self.__wrapped__, self._rules)

    def _restore(self, *held: Any, **settings: Any) -> None:
        symbolic_zeros = settings.pop("symbolic_zeros", False)
        super()._restore(held[0], **settings)
        self._rules, self._symbolic_zeros = held[1], symbolic_zeros

    def _trace(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        trace, name, rules = current(), self.__name__, held_by(self, "_rules")
        if not rules:
            raise AttributeError(
                f"{name} has no derivative rule yet. Give it one with defjvp or defvjp"
            )
        args = self._positional(function, args, kwargs)
        if not trace.derivatives.order:
            return call(function, args, {})  # No derivative can reach it, so it is a plain call.
        args = list(map(unified, args))
        varied = [k for k in range(len(args)) if k not in self._nondiff]
        primals = tuple(args[k] for k in varied)
        leaves = core.values_in(primals, f"an argument of {name}")
        variables = list(map(core.marked, leaves))
        passed = list(map(stand_in, leaves, variables))
        op, perturbed = ops.Custom(name), None
        if held_by(self, "_symbolic_zeros"):
            # The others are no operands, so a tangent that reached one would be an error.
            perturbed = list(map(is_perturbed, variables))
            variables = list(itertools.compress(variables, perturbed))
        primals = with_values(primals, passed)
        args, output = core.with_items(args, varied, primals), None

        def body() -> list[Operand]:
            nonlocal output
            output = unified(call(function, args, {}))
            return list(map(core.operand_of, core.values_in(output, f"the result of {name}")))

        # A derivative takes the rule in place of the body, and so never looks inside the body.
        state = trace.derivatives
        with core.assigned(state, order=0):
            block, values = _isolated(name, body)
            if values is None:
                core.splice(block.nodes)
                raise Unreachable
            carries = ops.Carries(values, block.region((), ()).defines)
            with trace.inside(block):
                regions = [block.region((), carries.pack(trace, values))]
        # The rule serves one derivative, and is differentiated by the others. If it calls its own
        # function, that is no recursion: the nesting ends when the order reaches zero.
        tangents = [Var(var.type, "tangent") for var in variables if is_inexact(var)]
        order = state.order - 1
        with core.assigned(state, order=order), core.assigned(trace[Recursions], running={}):
            inputs = _RuleInput(rules, args, primals, tangents, op, perturbed)
            regions.append(self._rule(inputs, output, carries))
        results = carries.variables()
        trace.keep(Node(op, variables, results, (), regions, trace.location))
        for result in results:
            for size in result.shape:
                trace.facts.assume_extent(size)
        given = value_leaves(output)
        found = list(map(stand_in, given, carries.unpack(results)))
        # If the body returns a view of an argument, the result shares that argument's memory.
        pairs = itertools.product(zip(found, given, strict=True), zip(leaves, passed, strict=True))
        for (result, inner_result), (leaf, inner_leaf) in pairs:
            are_arrays = isinstance(inner_result, Array) and isinstance(inner_leaf, Array)
            if are_arrays and any(inner_result.storage.relation(inner_leaf.storage)):
                result.storage.overlaps(leaf.storage, ir.TRUE)
        return with_values(output, found)

    def _rule(self, inputs: _RuleInput, output: Any, carries: ops.Carries) -> Region:
        """The region from the arguments' tangents to the result, followed by its tangents."""
        trace, name = current(), self.__name__

        def body() -> list[Operand]:
            value, derivative = self._apply(inputs)
            found = []
            for path, wanted, given in core.matched(output, unified(value)):
                if is_value(wanted) != is_value(given) or not (is_leaf(wanted) and is_leaf(given)):
                    raise TypeError(
                        f"the rule of {name} must give a result like the function's, but{at(path)} "
                        f"it gives {describe(given)} for {describe(wanted)}"
                    )
                if is_value(wanted):
                    found.append((path, given))
            values = []
            for (path, given), (type, loose) in zip(found, carries.types, strict=True):
                # A size that only the body computes is taken from the rule's own result.
                own = core.type_of(given).shape
                if len(own) == len(type.shape):
                    sizes = zip(own, type.shape, loose, strict=True)
                    type = type._replace(shape=tuple(a if flag else b for a, b, flag in sizes))
                what = f"the result{at(path)} of the rule of {name}"
                values.append(core.conformed(given, type, what))
            packed = carries.pack(trace, values)
            like = with_values(output, map(stand_in, value_leaves(output), carries.unpack(packed)))
            return [*packed, *derivative(like)]

        def anything() -> list[Operand]:
            packed = carries.pack(trace, [None] * len(carries.types))
            return [*packed, *filter(is_inexact, packed)]

        return _region(name, inputs.tangents, body, anything)

    def _sparse(self, like: Any, given: Sequence[bool], operands: Sequence[Operand]) -> Any:
        """A tree of tangents with these operands for the `given` values, and symbolic zeros."""
        rest = iter(operands)
        found = [
            core.fresh(next(rest), core.is_array(v)) if flag else zero_like(v, self.zero_class)
            for v, flag in zip(value_leaves(like), given, strict=True)
        ]
        return with_values(like, found)

    def _apply(self, inputs: _RuleInput) -> _Applied:
        raise NotImplementedError


@aware
class custom_jvp(_Custom, kind="custom_jvp"):
    """A function whose derivative is the rule given to `defjvp`, in forward and reverse mode."""

    @aware
    def defjvp(self, jvp: Function, symbolic_zeros: bool = False) -> Function:
        """`jvp(*nondiff_args, primals, tangents)` gives the result and its tangent.

        With `symbolic_zeros`, a tangent that is known to be zero is a `SymbolicZero`.
        """
        self._rules, self._symbolic_zeros = ("whole", jvp), bool(symbolic_zeros)
        return jvp

    @aware
    def defjvps(self, *jvps: Function | None) -> None:
        """One rule for each argument: `jvp(tangent, result, *primals)` gives its contribution."""
        if self._nondiff:
            raise TypeError("defjvps cannot be used with nondiff_argnums")
        self._rules, self._symbolic_zeros = ("parts", *jvps), False

    def _apply(self, inputs: _RuleInput) -> _Applied:
        trace, name, (rules, args, primals, tangents, *_) = current(), self.__name__, inputs
        if inputs.perturbed is None:
            given = filled(slots(primals), tangents)
        else:
            given = self._sparse(primals, inputs.perturbed, tangents)
        if rules[0] == "whole":
            result = call(rules[1], [*(args[k] for k in self._nondiff), primals, given], {})
            value, *parts = core.as_pair(
                result, f"the rule of {name} must give a result and its tangent"
            )
        else:
            value, pairs = self(*primals), zip(rules[1:], given, strict=False)
            parts = [call(rule, [t, value, *primals], {}) for rule, t in pairs if rule is not None]

        def derivative(like: Any) -> list[Operand]:
            what = f"tangent that the rule of {name} gives"
            terms = [
                tangents_for(slots(like), _with_zeros(like, part, self.zero_class), what)
                for part in parts
            ]
            if not terms:
                return [ops.zeros(trace, *type) for type in inexact_types(like)]
            add = functools.partial(ops.ufunc, trace, "add")
            return [functools.reduce(add, each) for each in zip(*terms, strict=True)]

        return value, derivative


@aware
class custom_vjp(_Custom, kind="custom_vjp"):
    """A function whose derivative, in reverse mode only, is the pair of rules given to `defvjp`."""

    @aware
    def defvjp(
        self,
        fwd: Function,
        bwd: Function,
        symbolic_zeros: bool = False,
        optimize_remat: bool = False,
    ) -> None:
        """`fwd(*args)` gives the result and any residuals.

        `bwd(*nondiff_args, residuals, cotangent)` gives a tuple with the cotangent of each other
        argument, in which None stands for zeros.

        With `symbolic_zeros`, `fwd` gets each value as a `CustomVJPPrimal`, and a cotangent that is
        known to be zero is a `SymbolicZero`. `optimize_remat` changes nothing.
        """
        self._rules, self._symbolic_zeros = (fwd, bwd), bool(symbolic_zeros)

    def _apply(self, inputs: _RuleInput) -> _Applied:
        trace, name = current(), self.__name__
        (forward, backward), args, primals, tangents, op, perturbed = inputs
        given, used = args, None
        if perturbed is not None:
            wrapped = with_values(primals, map(self.primal_class, value_leaves(primals), perturbed))
            varied = [k for k in range(len(args)) if k not in self._nondiff]
            given, used = core.with_items(args, varied, wrapped), used_results(op)
        complaint = f"the forward rule of {name} must give a result and residuals"
        value, residuals = core.as_pair(call(forward, given, {}), complaint)

        def zeros() -> list[Operand]:
            return [ops.zeros(trace, *tangent.type) for tangent in tangents]

        def derivative(like: Any) -> list[Operand]:
            types = inexact_types(like)
            cotangents, results = [Var(t, "cotangent") for t in types], list(map(Var, types))

            def transpose() -> list[Operand]:
                if used is None:
                    given = filled(slots(like), cotangents)
                else:
                    numbers = itertools.count()
                    flags = [_has_tangent(v) and next(numbers) in used for v in value_leaves(like)]
                    given = self._sparse(like, flags, picked(cotangents, sorted(used)))
                found = call(backward, [*(args[k] for k in self._nondiff), residuals, given], {})
                if not isinstance(found, tuple | list) or len(found) != len(primals):
                    raise TypeError(
                        f"the backward rule of {name} must give a tuple with an entry for each of "
                        f"its {len(primals)} arguments, not {describe(found)}"
                    )
                what = f"cotangent that the backward rule of {name} gives"
                dense = _with_zeros(primals, tuple(found), self.zero_class | None)
                found = tangents_for(slots(primals), dense, what)
                if perturbed is None:
                    return found
                inexact = itertools.compress(perturbed, map(_has_tangent, value_leaves(primals)))
                return list(itertools.compress(found, inexact))

            # The tangents come from a linear op that cannot be run, but only transposed.
            region = _region(name, cotangents, transpose, zeros)
            trace.keep(Node(ops.CustomLinear(), tangents, results, (), [region], trace.location))
            return [*results]

        return value, derivative


def _has_tangent(value: Any) -> bool:
    return core.dtype(value).kind in "fc"


def _with_zeros(primal: Any, cotangent: Any, zero: Any) -> Any:
    """The cotangent with arrays of zeros wherever it has an instance of `zero`."""
    if isinstance(cotangent, zero):
        return filled(slots(primal), itertools.repeat(None))
    ours, theirs = tree.children(primal), tree.children(cotangent)
    if ours is None or theirs is None or ours.keys() != theirs.keys():
        return cotangent
    parts = [_with_zeros(ours[key], part, zero) for key, part in theirs.items()]
    return tree.assemble(type(cotangent), list(theirs), parts)
