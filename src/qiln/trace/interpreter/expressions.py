"""Evaluates Python's expressions on a mix of ordinary objects and traced values."""

from __future__ import annotations

import ast
import operator
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from types import FunctionType
from typing import Any

from qiln.ir import BOOL, CompileError, Failure, Location, tree
from qiln.trace import calls, core, values
from qiln.trace.calls import apply_operator, call, errstate, iterate, set_item, truth
from qiln.trace.control import flow
from qiln.trace.core import Array, Scalar, current
from qiln.trace.interpreter.unbound import unbound_local
from qiln.trace.numbers import compare_sizes, require
from qiln.trace.outside import Outside
from qiln.trace.syntax import FunctionNode, fold, is_fold, targets, unstarred
from qiln.trace.values import Objects, Python, Variable, born, conversions, new_site, repeated

BINARY: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and", ast.BitOr: "or",
    ast.BitXor: "xor", ast.LShift: "lshift", ast.RShift: "rshift",
}  # fmt: skip
_OTHERS: dict[type, Callable[..., Any]] = {
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_CONVERSIONS: dict[int, Callable[[Any], Any]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}


def _undefined(name: str) -> Exception:
    return NameError(f"name '{name}' is not defined")


def fork(condition: Any, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
    """Run one of two bodies. The condition is a Python bool, perhaps a traced one."""
    trace = current()
    if not isinstance(condition, core.Tracer):
        (if_true if condition else if_false)()
    elif trace.options.autograph:
        flow.branch(core.as_operand(condition, BOOL), [if_true, if_false])
    else:
        trace.forbid(
            "this condition is known only at run time, and autograph is off. "
            "Use qiln.cond or qiln.while_loop"
        )


def choose(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """As `fork`, for two expressions. Gives the value of the one that runs."""
    result = Variable("this expression", values.DEAD)
    fork(condition, lambda: result.assign(if_true()), lambda: result.assign(if_false()))
    return values.read(result, _undefined)


class Names:
    """One scope's variables. `function` is the real function whose globals and cells lie beyond."""

    def __init__(
        self, function: FunctionType, name: str, variables: Sequence[str], parent: Names | None
    ) -> None:
        self.function, self.name, self.parent = function, name, parent
        self.trace = trace = current()
        self.variables = {
            name: self._cell_or_variable(name) if trace.plan.in_python else Variable(name)
            for name in variables
        }
        self.globals: set[str] = set()
        self.is_users = not core.is_own_file(function.__code__.co_filename)
        """False in qiln's own traced functions, whose errors name the line of the user's call."""
        trace[Python].globals.setdefault(function.__code__.co_filename, function.__globals__)

    def site(self, node: ast.AST, kind: str = "expression") -> tuple[Any, ...]:
        """The fallback site of this node, in the call that is being traced."""
        return kind, node, self.trace.stack.path

    def reason_for_python(self, site: Hashable) -> str | None:
        """None unless the plan leaves the site to Python. The reason may be empty."""
        planned = self.trace.plan.in_python
        return planned.get(site) if planned else None  # Hashing a long path is slow.

    def cell_key(self, name: str, is_volatile: bool) -> Hashable:
        """The key in `Plan.in_python` that makes this variable a `Cell`, which Python can share."""
        return "cell", self.function.__code__, self.name, name, is_volatile

    def _cell_or_variable(self, name: str) -> Variable:
        for is_volatile in (True, False):
            if self.cell_key(name, is_volatile) in self.trace.plan.in_python:
                return values.Cell(name, is_volatile)
        return Variable(name)

    def may_rebind(self, name: str) -> bool:
        """Whether a variable may yet get another value."""
        return True

    def bind(self, name: str, value: Any) -> None:
        place = self.place(name)
        if self.trace[Python].count and name in self.variables:
            self.trace[values.Lifetimes].hold(self, place.birth, name, value)
        if isinstance(place, values.Cell):
            place.bind(value)
        else:
            self.trace[Outside].assign(place, value)

    def place(self, name: str) -> values.Place:
        """Resolve a name as Python does: locals, outer scopes, closure cells, and then globals."""
        if name in self.variables:
            return self.variables[name]
        function, outside = self.function, self.trace[Outside]
        if name not in self.globals:
            if self.parent is not None:
                return self.parent.place(name)
            if name in function.__code__.co_freevars and function.__closure__:
                cell = function.__closure__[function.__code__.co_freevars.index(name)]
                return outside.attribute(cell, "cell_contents", name)
        return outside.global_of(function, name)

    def go_to(self, node: ast.expr | ast.stmt) -> None:
        """Make the node's line the location of new ops and errors."""
        if self.is_users and self.trace.location[1:] != (node.lineno, self.name):
            file = self.function.__code__.co_filename
            self.trace.location = Location(file, node.lineno, self.name)


class Expressions(Names):
    """`Comprehension` fills in the first three methods, which need statements and loops."""

    def closure(self, node: FunctionNode) -> Any:
        raise NotImplementedError

    def header(self, items: ast.expr, loop: ast.AST) -> Any:
        raise NotImplementedError

    def comprehension_scope(self, variables: Sequence[str]) -> Expressions:
        raise NotImplementedError

    def outline(self, node: ast.expr, reason: str) -> Any:
        """Have Python evaluate the expression."""
        self.go_to(node)
        return self.trace.upcalls.outline(self, node, reason, None, None)[0]

    def each(self, nodes: Sequence[ast.expr]) -> list[Any]:
        results: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                results += iterate(self.evaluate(node.value))
            else:
                results.append(self.evaluate(node))
        return results

    def evaluate(self, node: ast.expr | None) -> Any:
        match node:
            case None:
                return None
            case ast.Constant():
                return node.value
            case ast.Name():
                self.go_to(node)
                unbound = unbound_local if node.id in self.variables else _undefined
                return values.read(self.place(node.id), unbound)
            case ast.Attribute():
                return calls.get_attribute(self.evaluate(node.value), node.attr)
            case ast.Slice():
                return slice(*map(self.evaluate, (node.lower, node.upper, node.step)))
            case ast.UnaryOp(op=ast.Not()):
                return calls.logical_not(self.test(node.operand))
            case ast.BoolOp():
                return self.connect(node.op, node.values, self.evaluate)
            case ast.IfExp(test, body, orelse):
                arms = (partial(self.evaluate, arm) for arm in (body, orelse))
                return choose(self.test(test), *arms)
            case ast.NamedExpr():
                value = self.evaluate(node.value)
                self.assign(node.target, value)
                return value
            case ast.Lambda():
                return self.closure(node)
            case ast.JoinedStr():
                return call("".join, [list(map(self.evaluate, node.values))])
            case ast.FormattedValue():
                value = self.evaluate(node.value)
                if node.conversion in _CONVERSIONS:
                    value = call(_CONVERSIONS[node.conversion], [value])
                return call(format, [value, self.evaluate(node.format_spec) or ""])
        return self.at_site(node, self.compute)

    def compute(self, node: ast.expr) -> Any:
        """Evaluate one of the expressions that are fallback sites."""
        match node:
            case ast.Subscript():
                value, key = self.evaluate(node.value), self.evaluate(node.slice)
                self.go_to(node)
                item = calls.get_item(value, key)
                return self.made(item, node) if isinstance(key, slice) else item
            case ast.BinOp():
                return self.binary(node)
            case ast.UnaryOp():
                return apply_operator(_OTHERS[type(node.op)], self.evaluate(node.operand))
            case ast.Compare():
                return self.compare(node, self.evaluate(node.left), 0)
            case ast.Call():
                return self.call(node, self.callee(node.func))
            case ast.Tuple():
                return tuple(self.each(node.elts))
            case ast.List():
                return self.made(self.each(node.elts), node)
            case ast.Set():
                return self.set_of(self.each(node.elts))
            case ast.Dict():
                result = born({})
                for key, value in zip(node.keys, node.values, strict=True):
                    if key is None:
                        result.update(self.mapping(self.evaluate(value)))
                    else:
                        set_item(result, self.evaluate(key), self.evaluate(value))
                return result
            case ast.DictComp(value=None):  # `{**each for each in dicts}`, since Python 3.15.
                result = born({})
                for each in self.generate(node.generators, node.key):
                    result.update(self.mapping(each))
                return result
            case ast.DictComp():
                result = born({})
                for name, item in self.generate(node.generators, ast.Tuple([node.key, node.value])):
                    set_item(result, name, item)
                return result
            case ast.GeneratorExp():
                return born(self.generate(*unstarred(node)))
            case ast.ListComp():
                return self.fold(list, node, self.made([], node))
            case ast.SetComp():
                return self.set_of(list(self.generate(*unstarred(node))))
        self.trace.refuse(f"`{ast.unparse(node)}` has no native form")

    def at_site(self, node: Any, make: Callable[[Any], Any]) -> Any:
        """Run `make(node)` as a fallback site, and note the origin of any new array or object."""
        trace = self.trace
        if not self.is_users:
            return make(node)
        reason = self.reason_for_python(key := self.site(node))
        # A call is not outlined whole: its arguments stay native, and `call` hands them over.
        if reason is not None and not isinstance(node, ast.Call | ast.AugAssign):
            return self.outline(node, reason)
        serial, births = core.next_serial(), len(trace[Objects].births)
        trace.fallback.sites.append(key)
        try:
            value = make(node)
        except CompileError as error:
            trace.fallback.attach(error)
            raise
        finally:
            trace.fallback.sites.pop()
        is_plain = isinstance(value, Scalar) or (
            not isinstance(value, Array | tuple) and id(value) not in trace[Objects].births
        )
        return value if is_plain else noted(value, key, serial, births)

    def callee(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return calls.get_method(self.evaluate(node.value), node.attr)
        return self.evaluate(node)

    def binary(self, node: ast.BinOp) -> Any:
        # A long sum nests to the left, deeper than Python could recurse.
        chain = [node]
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.evaluate(chain[-1].left)
        for step in reversed(chain):
            right = self.evaluate(step.right)
            self.go_to(step)
            value = self.combine(step, value, right)
        return value

    def combine(self, node: ast.BinOp, left: Any, right: Any) -> Any:
        if isinstance(node.op, ast.Mult):
            # `[x] * n` with a run-time `n` makes a run-time list, if `x` can be its item.
            items, count = (left, right) if type(left) is list else (right, left)
            is_repeated = type(items) is list and len(items) == 1 and isinstance(count, Scalar)
            if is_repeated and (result := repeated(items[0], count, new_site(node))) is not None:
                return result
        function = getattr(operator, f"__{BINARY[type(node.op)]}__")
        if self.is_users:
            errstate.repeat_operator(function, left, right)
        return self.made(apply_operator(function, left, right), node)

    def made(self, value: Any, node: ast.expr) -> Any:
        """Tie a new list to the expression that made it, so that it can become a run-time list."""
        return values.made(value, new_site(node)) if type(value) in (list, deque) else value

    def fold(self, function: Any, node: ast.ListComp | ast.GeneratorExp, start: Any) -> Any:
        """Run a comprehension, or a generator and its consumer, as a loop. See `desugar.py`."""
        (first, *others), _ = unstarred(node)
        items = self.header(first.iter, node)
        result = self.closure(fold(function, node))(items, start)
        is_run_time_list = function is list and isinstance(result, values.RunTimeList)
        sequence = values.counted(items) if is_run_time_list else None
        # With one clause and no condition, there is an item for each of the sequence's.
        if sequence and sequence.live is None and not others and not first.ifs:
            result.assume_length(sequence.length)
        return result

    def set_of(self, members: list[Any]) -> Any:
        if not all(map(calls.is_key_known, members)):
            self.trace.refuse("the members of this set are known only at run time")
        return born(set(members))

    def mapping(self, value: Any) -> Any:
        """Check the value that follows `**`."""
        if calls.needs_python(value, "keys", "__getitem__") or core.is_user_class(type(value)):
            self.trace.refuse("only Python knows the keys of this mapping")
        has_keys = hasattr(getattr(value, "python_type", value), "keys")
        if not has_keys and not isinstance(value, values.Choice):
            raise TypeError(f"'{calls.python_type(value).__name__}' object is not a mapping")
        return value

    def generate(self, clauses: Sequence[ast.comprehension], element: ast.expr) -> Iterator[Any]:
        """A generator whose loops are unrolled as its items are taken."""
        inner = self.comprehension_scope([n for clause in clauses for n in targets(clause.target)])

        def run(items: Iterator[Any], depth: int) -> Iterator[Any]:
            for item in items:
                inner.assign(clauses[depth].target, item)
                if not all(inner.test(condition) for condition in clauses[depth].ifs):
                    continue
                if depth + 1 < len(clauses):
                    yield from run(iterate(inner.evaluate(clauses[depth + 1].iter)), depth + 1)
                else:
                    yield inner.evaluate(element)

        # As in Python, the first iterable is evaluated at once, and in the outer scope.
        return run(iterate(self.evaluate(clauses[0].iter)), 0)

    def test(self, node: ast.expr) -> Any:
        """The expression's truth. The operands of `and` and `or` then need no common type."""
        if isinstance(node, ast.BoolOp):
            return self.connect(node.op, node.values, self.test)
        return truth(self.evaluate(node))

    def connect(
        self, op: ast.boolop, nodes: Sequence[ast.expr], evaluate: Callable[[ast.expr], Any]
    ) -> Any:
        """Evaluate `and` or `or`. Each further operand is in a branch on the one before it."""
        first = evaluate(nodes[0])
        if len(nodes) == 1:
            return first
        rest = partial(self.connect, op, nodes[1:], evaluate)
        if isinstance(op, ast.And):
            return choose(truth(first), rest, lambda: first)
        return choose(truth(first), lambda: first, rest)

    def compare(self, node: ast.Compare, left: Any, k: int) -> Any:
        """Evaluate a chain of comparisons from its link `k`, whose left operand is given."""
        op, right = node.ops[k], self.evaluate(node.comparators[k])
        if isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn):
            is_identity = isinstance(op, ast.Is | ast.IsNot)
            result = calls.identical(left, right) if is_identity else calls.contains(right, left)
            result = calls.logical_not(result) if isinstance(op, ast.IsNot | ast.NotIn) else result
        else:
            result = apply_operator(_OTHERS[type(op)], left, right)
        if k + 1 == len(node.ops):
            return result
        return choose(truth(result), lambda: self.compare(node, right, k + 1), lambda: result)

    def arguments(self, node: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = self.each(node.args), dict[str, Any]()
        for keyword in node.keywords:
            if keyword.arg is None:
                named = self.mapping(self.evaluate(keyword.value))
            else:
                named = {keyword.arg: self.evaluate(keyword.value)}
            if repeated := kwargs.keys() & named.keys():
                raise TypeError(f"got multiple values for keyword argument {repeated.pop()!r}")
            kwargs.update(named)
        self.go_to(node)
        return args, kwargs

    def call(self, node: ast.Call, function: Any) -> Any:
        reason = self.reason_for_python(self.site(node))
        if reason is not None and (function is super or _has_star(node)):
            return self.outline(node, reason)
        if reason is None and is_fold(function, node):
            items, *rest = node.args
            assert isinstance(items, ast.GeneratorExp)
            extra: Any = tuple(self.each([*rest, *(keyword.value for keyword in node.keywords)]))
            if function is sum:
                extra = extra[0] if extra else 0
            elif function is list:
                extra = self.made([], items)
            return self.fold(function, items, extra)
        args, kwargs = self.arguments(node)
        # Bare `super()` takes its class from a cell, and its instance from the first argument.
        if function is super and not args:
            names = "__class__", self.function.__code__.co_varnames[0]
            args = [values.read(self.place(name), _undefined) for name in names]
        location = self.trace.location
        if reason is not None:
            return self.trace[Python].call(function, args, kwargs, reason)
        if self.is_users:
            errstate.repeat_call(function, args, kwargs)
        result = call(function, args, kwargs)
        self.trace.location = location
        is_copy = getattr(node.func, "attr", "") == "copy"
        makes_list = is_copy or any(function is f for f in (list, sorted, deque))
        return self.made(result, node) if makes_list else result

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name():
                self.bind(target.id, value)
            case ast.Attribute():
                calls.set_attribute(self.evaluate(target.value), target.attr, value)
            case ast.Subscript():
                set_item(self.evaluate(target.value), self.evaluate(target.slice), value)
            case ast.Tuple(parts) | ast.List(parts):
                for part, item in zip(parts, _unpack(parts, value), strict=True):
                    self.assign(part.value if isinstance(part, ast.Starred) else part, item)


def _has_star(node: ast.Call) -> bool:
    named = all(keyword.arg for keyword in node.keywords)
    return not named or any(isinstance(argument, ast.Starred) for argument in node.args)


def _unpack(parts: Sequence[ast.expr], value: Any) -> list[Any]:
    count, value = len(parts), calls.by_position(value)
    star = next((k for k, part in enumerate(parts) if isinstance(part, ast.Starred)), None)
    if calls.needs_python(value, "__iter__"):
        return conversions.unpack(value, count, star)
    # The targets give the length, so it is checked at run time and need not be known.
    if isinstance(value, Array | values.RunTimeList | values.Choice) and star is None:
        failure = Failure(ValueError, f"expected {count} values to unpack, but got {{0}}")
        length = core.as_size(call(len, [value]))
        require(compare_sizes("equal", length, count), failure, sizes=[length])
        return [calls.get_item(value, k) for k in range(count)]
    items = list(iterate(value))
    if len(items) < count - (star is not None):
        raise ValueError(f"not enough values to unpack (expected {count}, got {len(items)})")
    if star is None:
        if len(items) > count:
            raise ValueError(f"too many values to unpack (expected {count})")
        return items
    stop = len(items) - (count - star - 1)
    return [*items[:star], born(items[star:stop]), *items[stop:]]


def noted(value: Any, key: tuple[Any, ...], serial: int, births: int) -> Any:
    """Note the site that made a new array or object. If it is known to reach Python, share it now.

    `serial` and `births` are the counts of storages and objects before the site ran. Arrays, lists
    and dicts are made natively and then shared. For all else, Python must run the site itself.
    """
    trace, shared, is_shareable = current(), ("shared", *key[1:]), False
    if isinstance(value, tuple):
        for part in value:
            if isinstance(part, Array):
                noted(part, key, serial, births)
    elif isinstance(value, Array):
        storage = value.storage
        is_new = storage.serial > serial and storage.scope is trace.scope and not storage.shared
        is_new &= storage.origin != values.INPUTS
        # An inner site that could share it has the better claim.
        if is_new and not (isinstance(storage.origin, tuple) and storage.origin[0] == "shared"):
            is_shareable = not storage.sealed and not storage.relatives(trace.scope)
            is_shareable &= storage.ordered and value.is_whole  # It must have NumPy's layout.
            storage.origin = shared if is_shareable else storage.origin or key
    elif id(value) not in trace[Objects].origins and id(value) in trace[Objects].born_since(births):
        is_shareable = type(value) in (list, *tree.DICTS) or isinstance(value, values.RunTimeList)
        is_shareable |= isinstance(value, values.Shareable) and trace.scope is trace.root
        is_shareable &= id(value) not in trace[Objects].frozen
        trace[Objects].origins[id(value)] = shared if is_shareable else key
    planned = trace.plan.in_python
    is_shared = is_shareable and shared in planned
    return trace[Python].share(value, planned[shared]) if is_shared else value
