"""Functions that say how they are to be differentiated. Otherwise they run as they are."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType, MethodType
from typing import Any

from qiln import ops
from qiln.api.autodiff.linear import filled, slots, tangents_for
from qiln.api.jit import (
    Span,
    at,
    conformed,
    is_leaf,
    is_value,
    marked,
    matched,
    operand_of,
    splice,
    stand_in,
    type_of,
    unified,
    values_in,
    with_values,
)
from qiln.api.pickling import Portable, Saved
from qiln.ir import (
    INT64,
    TRUE,
    Block,
    Cloning,
    Const,
    Node,
    Operand,
    Region,
    Var,
    is_inexact,
    signature_of,
    tree,
)
from qiln.trace.calls import Inlined, Interpreted, adopt, aware, call, held_by
from qiln.trace.control import Recursions, describe, flow
from qiln.trace.core import Array, Scope, States, Unreachable, active, current
from qiln.trace.values import born

Function = Callable[..., Any]


class _Wrapper(Interpreted, Portable):
    __wrapped__: Function
    __name__ = "function"

    def __init__(self, fun: Function) -> None:
        if not callable(fun):
            raise TypeError(f"expected a function, not {type(fun).__name__}")
        functools.update_wrapper(self, fun, updated=())
        if active.get() is not None:
            born(self)

    def _saved(self) -> Saved:
        return {}, (self.__wrapped__,)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (trace := active.get()) is None:
            return self.__wrapped__(*args, **kwargs)
        function = held_by(self, "__wrapped__")
        if not trace.derivatives.order and not trace.options.standalone:
            return call(function, args, kwargs)
        return self._trace(function, args, kwargs)

    def _trace(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _Checkpointed(_Wrapper, kind="checkpoint"):
    def _trace(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        span, result = Span(), call(function, args, kwargs)
        span.enclose(ops.Checkpoint(), [Const(0, INT64)])
        return result


@aware
def checkpoint(
    fun: Function | None = None,
    *,
    prevent_cse: bool = True,
    policy: None = None,
    static_argnums: int | Iterable[int] = (),
) -> Function:
    """Make reverse mode save only the function's inputs, and run it again for the rest.

    `prevent_cse` and `static_argnums` are taken for JAX's sake, and change nothing.
    """
    if policy is not None:
        raise NotImplementedError("checkpoint has no policies: it saves the function's inputs")
    return checkpoint if fun is None else _Checkpointed(fun)


def _isolated(name: str, body: Callable[[], list[Operand]]) -> tuple[Block, list[Operand] | None]:
    """Trace code that may be left out, or run again. It gives None if it always raises."""
    trace, results = current(), []
    scope = Scope(trace.scope, Block(trace.block), selector=TRUE, is_isolated=True)
    finals = flow.run_in(scope, lambda: results.append(body()))
    if finals or any(trace.scope.within(storage.scope) for storage in scope[States]):
        trace.refuse(
            f"{name} has a custom derivative, so neither it nor its rule may write to its "
            "arguments or to anything outside it"
        )
    return scope.block, results[0] if results else None


def _region(
    name: str,
    params: Sequence[Var],
    body: Callable[[], list[Operand]],
    like: Callable[[], list[Operand]],
) -> Region:
    """`like` gives values of the right types, for a body that never gets as far."""
    block, results = _isolated(name, body)
    with current().inside(block):
        return block.region(params, like() if results is None else results)


def _pair(result: Any, what: str) -> Sequence[Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"{what}, not {describe(result)}")
    return result


class _Custom(_Wrapper):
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

    def _saved(self) -> Saved:
        return {"nondiff_argnums": self._nondiff}, (self.__wrapped__, self._rules)

    def _restore(self, *held: Any, **settings: Any) -> None:
        super()._restore(held[0], **settings)
        self._rules = held[1]

    def _positional(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        written = isinstance(function, FunctionType | MethodType | Interpreted | Inlined)
        bound = signature_of(function if written else lambda *args: None).bind(*args, **kwargs)
        bound.apply_defaults()
        if not kwargs.keys().isdisjoint(bound.kwargs):
            raise TypeError(
                f"{self.__name__} has a custom derivative, so it takes no keyword-only arguments"
            )
        return list(adopt(bound.args))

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
        leaves = values_in(primals, f"an argument of {name}")
        variables = list(map(marked, leaves))
        primals = with_values(primals, map(stand_in, leaves, variables))
        args = list((dict(enumerate(args)) | dict(zip(varied, primals, strict=True))).values())
        outputs: list[Any] = []

        def body() -> list[Operand]:
            outputs.append(unified(call(function, args, {})))
            return list(map(operand_of, values_in(outputs[0], f"the result of {name}")))

        # A derivative takes the rule in place of the body, and so never looks inside it.
        order, running, trace.derivatives.order = (
            trace.derivatives.order,
            trace[Recursions].running,
            0,
        )
        try:
            block, values = _isolated(name, body)
            if values is None:
                splice(block.nodes)
                raise Unreachable
            carries = ops.Carries(values, block.region((), ()).defines)
            with trace.inside(block):
                regions = [block.region((), carries.pack(trace, values))]
            if order:
                # A rule that calls its own function is no recursion: it ends when the order does.
                trace.derivatives.order, trace[Recursions].running = order - 1, {}
                tangents = [Var(var.type, "tangent") for var in variables if is_inexact(var)]
                regions.append(self._rule(rules, args, primals, tangents, outputs[0], carries))
        finally:
            trace.derivatives.order, trace[Recursions].running = order, running
        results = carries.variables()
        trace.keep(Node(ops.Custom(name), variables, results, (), regions, trace.location))
        for size in (size for result in results for size in result.shape):
            trace.facts.assume_extent(size)
        given = values_in(outputs[0], "")
        found = list(map(stand_in, given, carries.unpack(results)))
        for (result, own), (leaf, passed) in itertools.product(
            zip(found, given, strict=True), zip(leaves, values_in(primals, ""), strict=True)
        ):
            if (
                isinstance(own, Array)
                and isinstance(passed, Array)
                and any(own.storage.relation(passed.storage))
            ):
                result.storage.overlaps(leaf.storage, TRUE)  # In a plain call they share memory.
        return with_values(outputs[0], found)

    def _rule(
        self,
        rules: Sequence[Any],
        args: Sequence[Any],
        primals: Any,
        tangents: Sequence[Var],
        output: Any,
        carries: ops.Carries,
    ) -> Region:
        trace, name = current(), self.__name__

        def body() -> list[Operand]:
            value, derivative = self._apply(rules, args, primals, tangents)
            found = []
            for path, wanted, given in matched(output, unified(value)):
                if is_value(wanted) != is_value(given) or not (is_leaf(wanted) and is_leaf(given)):
                    raise TypeError(
                        f"the rule of {name} must give a result like the function's, but{at(path)} "
                        f"it gives {describe(given)} for {describe(wanted)}"
                    )
                found += [(path, given)] * is_value(wanted)
            values = []
            for (path, given), (type, loose) in zip(found, carries.types, strict=True):
                own = type_of(given).shape
                if len(own) == len(type.shape):
                    sizes = zip(own, type.shape, loose, strict=True)
                    type = type._replace(shape=tuple(a if flag else b for a, b, flag in sizes))
                values.append(conformed(given, type, f"the result{at(path)} of the rule of {name}"))
            packed = carries.pack(trace, values)
            like = with_values(output, map(stand_in, values_in(output, ""), carries.unpack(packed)))
            return [*packed, *derivative(like)]

        def anything() -> list[Operand]:
            packed = carries.pack(trace, [None] * len(carries.types))
            return [*packed, *filter(is_inexact, packed)]

        return _region(name, tangents, body, anything)

    def _apply(
        self, rules: Sequence[Any], args: Sequence[Any], primals: Any, tangents: Sequence[Var]
    ) -> tuple[Any, Callable[[Any], list[Operand]]]:
        """The rule's result, and a function from that, in its final types, to its tangents."""
        raise NotImplementedError


def _no_symbolic_zeros(asked: bool) -> None:
    if asked:
        raise NotImplementedError("symbolic_zeros is not supported: rules get arrays of zeros")


@aware
class custom_jvp(_Custom, kind="custom_jvp"):
    """A function whose derivative is the rule given to `defjvp`, in forward and reverse mode."""

    @aware
    def defjvp(self, jvp: Function, symbolic_zeros: bool = False) -> Function:
        """`jvp(*nondiff_args, primals, tangents)` gives the result and its tangent."""
        _no_symbolic_zeros(symbolic_zeros)
        self._rules = ("whole", jvp)
        return jvp

    @aware
    def defjvps(self, *jvps: Function | None) -> None:
        """One rule for each argument: `jvp(tangent, result, *primals)` gives its contribution."""
        if self._nondiff:
            raise TypeError("defjvps cannot be used with nondiff_argnums")
        self._rules = ("parts", *jvps)

    def _apply(
        self, rules: Sequence[Any], args: Sequence[Any], primals: Any, tangents: Sequence[Var]
    ) -> tuple[Any, Callable[[Any], list[Operand]]]:
        trace, what = current(), f"tangent that the rule of {self.__name__} gives"
        given = filled(slots(primals), tangents, Cloning())
        if rules[0] == "whole":
            result = call(rules[1], [*(args[k] for k in self._nondiff), primals, given], {})
            value, *parts = _pair(
                result, f"the rule of {self.__name__} must give a result and its tangent"
            )
        else:
            value, pairs = self(*primals), zip(rules[1:], given, strict=False)
            parts = [call(rule, [t, value, *primals], {}) for rule, t in pairs if rule is not None]

        def derivative(like: Any) -> list[Operand]:
            template = slots(like)
            columns = [tangents_for(template, part, what, Cloning()) for part in parts]
            if not columns:
                return [
                    ops.zeros(trace, *s.type) for s in tree.leaves(template) if s and s.is_inexact
                ]
            add = functools.partial(ops.ufunc, trace, "add")
            return [functools.reduce(add, each) for each in zip(*columns, strict=True)]

        return value, derivative


@aware
class custom_vjp(_Custom, kind="custom_vjp"):
    """A function whose derivative, in reverse mode only, is the pair of rules given to `defvjp`."""

    @aware
    def defvjp(self, fwd: Function, bwd: Function, symbolic_zeros: bool = False) -> None:
        """`fwd(*args)` gives the result and any residuals.

        `bwd(*nondiff_args, residuals, cotangent)` gives a tuple with the cotangent of each other
        argument, in which None stands for zeros.
        """
        _no_symbolic_zeros(symbolic_zeros)
        self._rules = (fwd, bwd)

    def _apply(
        self, rules: Sequence[Any], args: Sequence[Any], primals: Any, tangents: Sequence[Var]
    ) -> tuple[Any, Callable[[Any], list[Operand]]]:
        trace, name, (forward, backward) = current(), self.__name__, rules
        result = call(forward, args, {})
        value, residuals = _pair(
            result, f"the forward rule of {name} must give a result and residuals"
        )

        def zeros() -> list[Operand]:
            return [ops.zeros(trace, *tangent.type) for tangent in tangents]

        def derivative(like: Any) -> list[Operand]:
            types = [s.type for s in tree.leaves(slots(like)) if s and s.is_inexact]
            cotangents, results = [Var(t, "cotangent") for t in types], list(map(Var, types))

            def transpose() -> list[Operand]:
                given = filled(slots(like), cotangents, Cloning())
                found = call(backward, [*(args[k] for k in self._nondiff), residuals, given], {})
                if not isinstance(found, tuple | list) or len(found) != len(primals):
                    raise TypeError(
                        f"the backward rule of {name} must give a tuple with an entry for each of "
                        f"its {len(primals)} arguments, not {describe(found)}"
                    )
                what = f"cotangent that the backward rule of {name} gives"
                return tangents_for(
                    slots(primals), _with_zeros(primals, tuple(found)), what, Cloning()
                )

            region = _region(name, cotangents, transpose, zeros)
            trace.keep(Node(ops.CustomLinear(), tangents, results, (), [region], trace.location))
            return [*results]

        return value, derivative


def _with_zeros(primal: Any, cotangent: Any) -> Any:
    """The cotangent with zeros wherever it has None."""
    if cotangent is None:
        return filled(slots(primal), [None] * len(list(tree.leaves(primal))), Cloning())
    ours, theirs = tree.children(primal), tree.children(cotangent)
    if ours is None or theirs is None or ours.keys() != theirs.keys():
        return cotangent
    parts = [_with_zeros(ours[key], part) for key, part in theirs.items()]
    return tree.assemble(type(cotangent), list(theirs), parts)
