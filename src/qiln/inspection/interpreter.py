"""`Interpreter`: runs a program with the user's rules in place of some ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from difflib import get_close_matches
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from qiln import ops
from qiln.api.core import born_if_traced
from qiln.api.jit import Inlining, evaluate_with, pickled_as, transformed
from qiln.api.pickling import Portable, Saved
from qiln.inspection import replay
from qiln.inspection.replay import EVERY, GATE, Rules, has_rules, results_of, rule_for, wanted
from qiln.ir import Evaluation, Node, Program, is_object
from qiln.ops import ALIASES, GATES
from qiln.trace.calls import Interpreted, aware, call, held_by
from qiln.trace.core import current
from qiln.trace.outside import Outside

Rule = TypeVar("Rule", bound=Callable[..., Any])


@pickled_as("interpreted")
def _rewritten(function: Any, _: None, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


class _Rewritten(Interpreted, Portable, kind="interpreted"):
    """A function under an interpreter. It is traced, and its nodes are then replayed."""

    def __init__(self, interpreter: Interpreter, function: Any) -> None:
        self.interpreter, self.__wrapped__ = interpreter, function
        self.__name__ = getattr(function, "__name__", "function")

    def _saved(self) -> Saved:
        return {}, (self.interpreter, self.__wrapped__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        interpreter, function = (held_by(self, name) for name in ("interpreter", "__wrapped__"))
        outside, rules = current()[Outside], dict[str, Any]()
        # The rules are read as outside state, so that registering another compiles again.
        for base in reversed(type(interpreter).__mro__[:-1]):
            rules |= dict(outside.attribute(base, "_own_rules").get())
        replaying = replay.Replay(Rules(interpreter, rules))
        with replay.unshared():
            result = call(function, args, kwargs)
        replaying.finish()
        return result


class _Evaluation(Evaluation):
    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self.rules = rules

    def results(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        interpreter, (rule, name) = self.rules.interpreter, rule_for(self.rules, node)
        if rule is None:
            return super().results(node, operands)
        pairs = zip(node.operands, operands, strict=True)
        # The rule gets copies, since it may write to them.
        args = [np.array(value) if operand.shape else value for operand, value in pairs]
        given = rule(interpreter, *name, *args, **wanted(rule, node))
        if given is NotImplemented:
            return super().results(node, operands)
        found = []
        for var, value in zip(node.results, results_of(node, given), strict=True):
            if is_object(var):
                found.append(value)
                continue
            what, array = f"the result of the rule for {node.op.name}", np.asarray(value)
            if not np.can_cast(array.dtype, var.dtype, "same_kind"):
                raise TypeError(f"{what} must have the dtype {var.dtype}, not {array.dtype}")
            if array.shape != (shape := self.shape(var.shape)):
                raise ValueError(f"{what} must have the shape {shape}, not {array.shape}")
            found.append(array.astype(var.dtype))
            # The shape of a later result may mention this one.
            self.values[var] = found[-1]
        return found


class Interpreter:
    """Subclass it, and give ops new meanings with `register`. The other ops keep theirs."""

    _own_rules: tuple[tuple[str, Any], ...] = ()

    def __init_subclass__(cls) -> None:
        cls._own_rules = ()

    @classmethod
    def register(cls, name: Any) -> Callable[[Rule], Rule]:
        """Decorates the rule for an op or a gate, which gives what the op would.

        An op's rule gets `self` and the operands, and a gate's gets its parameters. Either also
        gets the attributes for which it has parameters, such as a gate's `wires`. A rule for "gate"
        or for "*" serves the gates, or all the ops, that have none of their own, and gets their
        name first. A rule that returns `NotImplemented` leaves the op as it is.
        """
        if cls is Interpreter:
            raise TypeError("register rules on a subclass of Interpreter")
        name = getattr(name, "__name__", name)
        name = ALIASES.get(name, name)
        plain = [n for n, (kind, _) in ops.table().items() if has_rules(kind)]
        if name not in (known := [EVERY, GATE, *GATES, *plain]):
            near = ", ".join(get_close_matches(str(name), known))
            problem = "can have no rule" if name in ops.table() else "is no op or gate"
            raise ValueError(f"{name!r} {problem}{near and f'. Near matches: {near}'}")

        def add(rule: Rule) -> Rule:
            cls._own_rules += ((name, rule),)
            return rule

        return add

    def eval(self, program: Program, /, *args: Any, **kwargs: Any) -> Any:
        """Run a program on NumPy, as `evaluate` does. One with circuits is compiled."""
        if isinstance(program, Program) and any(node.op.contains for node in program.body.walk()):
            return self(program)(*args, **kwargs)
        own = (vars(base).get("_own_rules", ()) for base in reversed(type(self).__mro__))
        evaluation = _Evaluation(Rules(self, dict(chain.from_iterable(own))))
        return evaluate_with(evaluation, program, args, kwargs)

    @aware
    def __call__(self, function: Callable[..., Any] | Program) -> Callable[..., Any]:
        """The function under these rules. It can be compiled and transformed again."""
        inner = Inlining(function) if isinstance(function, Program) else function
        if not callable(inner):
            raise TypeError(f"an interpreter takes a function or a Program, not {function!r}")
        return transformed(_rewritten, born_if_traced(_Rewritten(self, inner)))
