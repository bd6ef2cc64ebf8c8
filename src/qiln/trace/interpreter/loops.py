"""Python's `for` and `while`. A loop stays a loop, unless Python must see each iteration.

There are three ways to run one. `Loop.roll` traces the body for a run-time counter or condition.
`Loop.pull` does so for an iterator that Python advances. `Loop.unroll` traces each iteration.
"""

from __future__ import annotations

import ast
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from qiln.ir import BOOL, INT64, TRUE, ZERO, CompileError, Node, Size, tree
from qiln.trace import core, values
from qiln.trace.calls import by_position, call, get_item, iterator_of, logical_not, move_to_python
from qiln.trace.control import flow, select
from qiln.trace.core import Provenance, Retrace, Unroll, as_operand, integer
from qiln.trace.interpreter.expressions import Expressions, fork
from qiln.trace.interpreter.frame_state import FrameState
from qiln.trace.numbers import compare_sizes
from qiln.trace.outside import Outside
from qiln.trace.syntax import Jump, jumps
from qiln.trace.values import ADAPTERS, Choice, Counted, Hint, Object, Pulled, Variable, conversions

_LONG_LIST = 32
"""A list of more numbers than this becomes a table."""
_CANNOT_UNROLL = "unroll() needs to know the number of iterations, which is known only at run time"


def _as_iterable(items: Any) -> Any:
    """A `Counted` as something that Python can iterate over now. Its length must be known."""
    if not isinstance(items, Counted):
        return items
    if items.live is not None:
        iter(items.live)  # Python's own list can follow changes made while it is iterated over.
    return values.born(map(items.item, map(Size.of, range(operator.index(integer(items.length))))))


def _pulled(items: Any, iterator: Object) -> Pulled:
    def pull(k: Size) -> tuple[Any, Callable[[], Any]]:
        more, item = conversions.advance(iterator)
        native = items.item if isinstance(items, Object) else None
        return more, (lambda: item) if native is None else partial(native, k)

    return Pulled(pull)


class _UnboundedLoops(set[Hashable]):
    """The loops whose count is no constant, though an outer loop's first trace may show one."""


class _WhileLoop(flow.Loop):
    """A `while` loop. If it can never end by itself, it must be waiting for another thread."""

    clock = 0

    def emit(self, node: Node) -> None:
        trace, outside = self.trace, self.trace[Outside]
        # The condition is constant, so read all that it may depend on from Python each time.
        if node.regions[0].results[0] == TRUE and not trace.needs_native:
            for slot in outside.used_since(self.clock):
                trace.fallback.leave_to_python(slot.volatile_key)
            for source in outside.stand_ins():
                if any(type(leaf) is bool for leaf in tree.leaves(source.value)):
                    trace.fallback.leave_to_python(outside.key_of(source))
        super().emit(node)


def _item_of_choice(sequences: Choice, index: Size) -> Any:
    """An item of one of several sequences. Lists, as in an adjacency list, become one table."""
    rows = [() if row is values.DEAD else row for row in sequences.items]
    if not all(isinstance(row, list | tuple) for row in rows):
        return get_item(sequences, integer(index))
    starts = list(itertools.accumulate(map(len, rows), initial=0))
    items = [item for row in rows for item in row] or [0]
    return select(core.as_size(select(sequences.index, starts)) + index, items)


class Header:
    """The expression that a loop takes its items from."""

    def __init__(self, names: Expressions, loop: ast.AST) -> None:
        self.names, self.trace = names, names.trace
        self.key = loop, self.trace.stack.path
        self.rolled: bool | None = None
        """What `unroll` or `nounroll` asks for."""

    def sequence(self, node: ast.expr) -> Any:
        """The items. In a loop's header, `enumerate`, `zip` and `reversed` keep them `Counted`."""
        frame, site = self.names, self.names.site(node)
        if not isinstance(node, ast.Call) or frame.reason_for_python(site) is not None:
            return self.unwrapped(frame.evaluate(node))
        function = frame.callee(node.func)
        is_adapter = any(function is f for f in (*ADAPTERS, *Hint.MAKERS))
        if not is_adapter or any(isinstance(argument, ast.Starred) for argument in node.args):
            return self.unwrapped(frame.at_site(node, partial(frame.call, function=function)))
        if function in Hint.MAKERS and len(node.args) == 1:
            self.rolled = Hint.MAKERS[function]
            return self.sequence(node.args[0])
        args = [self.sequence(argument) for argument in node.args]
        kwargs = frame.arguments(ast.copy_location(ast.Call(node.func, [], node.keywords), node))[1]
        count = 1 if function is enumerate else len(args)
        sequences = [self.counted(value) for value in args[:count]]
        if function in ADAPTERS and sequences and None not in sequences:
            return ADAPTERS[function](*sequences, *args[count:], **kwargs)
        if function is enumerate and args and values.is_opaque(args[0]):
            return _pulled(args[0], iterator_of(args[0])).enumerated(*args[1:], **kwargs)
        # Python cannot take a `Pulled` or a `Counted`, so then it must make its own iterators.
        kinds = Pulled | Counted if any(map(values.is_opaque, args)) else Pulled
        if any(isinstance(each, kinds) for each in args):
            self.trace.fallback.leave_to_python(site)
            raise Retrace
        spelled = list(map(_as_iterable, args))
        return frame.at_site(node, lambda _: call(function, spelled, kwargs))

    def unwrapped(self, items: Any) -> Any:
        """Take the hint off the items, and make a choice of sequences `Counted`."""
        if isinstance(items := by_position(items), Choice):
            return Counted(core.as_size(call(len, [items])), partial(_item_of_choice, items))
        if isinstance(items, Hint):
            self.rolled, items = items.rolled, items.items
        return items

    def counted(self, items: Any) -> Counted | None:
        """The items as a length and an item for each index, if a run-time loop can take them."""
        if type(items) in (list, tuple) and items and self.key not in self.trace.plan.unrolled:
            is_table = len(items) > _LONG_LIST and all(map(core.is_number, items))
            if self.rolled or (is_table and len(set(map(type, items))) == 1):
                return Counted(Size.of(len(items)), lambda k: select(k, items))
        return values.counted(items)


class Loop(Header):
    def __init__(self, frame: FrameState, node: ast.For | ast.While) -> None:
        super().__init__(frame, node)
        self.frame, self.node = frame, node
        self.clock, self.births = self.trace.stack.clock, len(self.trace[values.Objects].births)

    def run(self) -> None:
        frame, node = self.frame, self.node
        items = self.sequence(node.iter) if isinstance(node, ast.For) else None
        going = Variable("going", frame.test(node.test) if isinstance(node, ast.While) else True)
        if items is None:  # Another thread may change what the condition of a `while` reads.
            for slot in self.trace[Outside].used_since(self.clock):
                slot.is_polled = True
        outer, frame.around = frame.around, frame.liveness.around[node]
        frame.go_to(node)
        try:
            self.repeat(items, going)
        finally:
            frame.around = outer
        # Only a `return` leaves `while True` without a `break`, so what follows is dead.
        endless = isinstance(node, ast.While) and getattr(node.test, "value", None) in (True, 1)
        if endless and Jump.BREAK not in jumps(*node.body) and frame.returned.value is not False:
            frame.set_flags(True, True, True)
            return

        def ended_early() -> None:
            # The loop absorbs `break` and `continue`. Only a `return` goes further.
            frame.set_flags(frame.returned.value, frame.returned.value)

        def ran_out() -> None:
            frame.set_flags(False, False, False)
            frame.arm(node.orelse, node)

        if node.orelse:
            fork(frame.leaving.value, ended_early, ran_out)
        else:
            ended_early()

    def repeat(self, items: Any, going: Variable) -> None:
        """Choose the way to run the loop. `going` says whether there is another iteration."""
        trace, node, sequence = self.trace, self.node, self.counted(items)
        if going.value is False or (sequence is not None and sequence.length == 0):
            return
        if sequence is None and isinstance(node, ast.For):
            iterator = items if isinstance(items, Pulled) else iterator_of(items)
            if isinstance(iterator, Object):
                iterator = _pulled(items, iterator)
            if isinstance(iterator, Pulled):
                self.pull(iterator, going)
            else:
                self.unroll(iterator, going, items)
            return
        varies = sequence is not None and sequence.length.constant is None
        if varies and self.key not in trace.plan[_UnboundedLoops]:
            trace.plan[_UnboundedLoops].add(self.key)
            if trace.plan.unrolled.pop(self.key, None):
                raise Retrace  # It may have been unrolled only because it seemed short.
        if self.rolled is False:
            # The boundary keeps this error from falling back to Python.
            with trace.fallback.boundary():
                trace.fallback.attach(asked := CompileError(_CANNOT_UNROLL, trace.location))
            trace.plan.unrolled.setdefault(self.key, asked)
        if trace.options.autograph and self.key not in trace.plan.unrolled:
            try:
                self.roll(sequence, going)
                return
            except Unroll as signal:
                if signal.key != self.key:
                    raise
        error = trace.plan.unrolled.get(self.key)
        # Fail at once if the count is over the limit, and not after that many iterations.
        if error and sequence is not None and sequence.live is None:
            count = trace[Provenance].concrete(as_operand(integer(sequence.length), INT64), error)
            if count > trace.options.limits.unroll and not self.may_stop:
                raise trace.stack.too_many_iterations(error, trace.location)
        self.unroll(iterator_of(_as_iterable(items)) if sequence else None, going)

    def pull(self, items: Pulled, going: Variable) -> None:
        """Emit a loop that asks Python's iterator for each item. It cannot be unrolled."""
        if error := self.trace.plan.unrolled.get(self.key):
            raise error

        def body(counter: Size) -> None:
            self.frame.set_flags(False, False, False)
            self.frame.go_to(self.node)
            more, item = items.pull(counter)
            arms = [lambda: self.iteration(item(), going), lambda: going.assign(False)]
            flow.branch(as_operand(more, BOOL), arms)

        try:
            flow.Loop(self.key, None, going, body, self.places).run()
        except Unroll as signal:
            raise self.trace.plan.unrolled[self.key] if signal.key == self.key else signal from None

    @property
    def may_stop(self) -> bool:
        return bool(jumps(*self.node.body) - {Jump.CONTINUE})

    @property
    def places(self) -> dict[str, Variable]:
        """The variables that the loop may carry, by names that are the same in every attempt."""
        frame = self.frame
        return frame.variables | {f"${v.name}": v for v in (*frame.flags, frame.result)}

    def iteration(self, item: Any, going: Variable) -> None:
        frame, node = self.frame, self.node
        frame.go_to(node)
        if isinstance(node, ast.For):
            frame.assign(node.target, item)
        frame.block(node.body)
        frame.set_flags(False)
        if isinstance(node, ast.For):
            going.assign(logical_not(frame.leaving.value))
        else:
            stop = partial(going.assign, False)
            fork(frame.leaving.value, stop, lambda: going.assign(frame.test(node.test)))
        frame.forget(frame.around)

    def roll(self, sequence: Counted | None, going: Variable) -> None:
        """Emit a run-time loop. With no sequence it is a `while`."""
        frame, node = self.frame, self.node
        # A run-time list may grow or shrink in the loop, so its length is tested each time.
        live: values.RunTimeList | None = None if sequence is None else sequence.live
        limit = None if sequence is None or live is not None else sequence.length

        def has_item(index: Size) -> Any:
            return live is None or core.wrap(compare_sizes("less", index, live.length), weak=True)

        def body(counter: Size) -> None:
            frame.set_flags(False, False, False)
            frame.go_to(node)
            self.iteration(sequence and sequence.item(counter), going)
            if live is not None:
                going.assign(going.value & has_item(counter + 1))

        if live is not None:
            going.assign(has_item(ZERO))
        kind = flow.Loop if sequence else _WhileLoop
        condition = going if self.may_stop or limit is None else None
        loop = kind(self.key, limit, condition, body, self.places)
        if isinstance(loop, _WhileLoop):
            loop.clock = self.clock
        loop.is_independent = sequence is not None and sequence.is_independent
        is_unbounded = self.key in self.trace.plan[_UnboundedLoops]
        loop.stays_rolled = self.rolled or is_unbounded or loop.is_independent
        loop.run()

    def unroll(self, items: Any, going: Variable, source: Any = None) -> None:
        """Trace each iteration. `items` is an iterator over `source`, or None for a `while`."""
        frame, trace, ended = self.frame, self.trace, False
        error = trace.plan.unrolled.get(self.key)

        def once() -> None:
            nonlocal ended
            # Taking an item may have effects, so that too happens only if the loop goes on.
            if (item := None if items is None else next(items, values.UNBOUND)) is values.UNBOUND:
                ended = True
            else:
                frame.set_flags(False, False, False)
                self.iteration(item, going)

        for _ in range(trace.options.limits.unroll + 1):
            if isinstance(going.value, core.Tracer):
                # A `while` has no last item, so its condition must be known. In a `for`, the later
                # iterations go in branches.
                if items is None and error is not None:
                    condition = as_operand(going.value, BOOL)
                    going.value = bool(trace[Provenance].concrete(condition, error))
                elif isinstance(source, Iterator):
                    self.stop_at_run_time(source)
            if going.value is False:
                return
            fork(going.value, once, lambda: None)
            if ended:
                return
        frame.go_to(self.node)
        raise trace.stack.too_many_iterations(error, trace.location)

    def stop_at_run_time(self, iterator: Iterator[Any]) -> None:
        """Tracing takes all the items, which is wrong if other code can see the iterator."""
        trace = self.trace
        fresh = set(trace[values.Objects].born_since(self.births))
        header = ast.walk(self.node.iter) if isinstance(self.node, ast.For) else ()
        places = [self.frame.variables.get(n.id) for n in header if isinstance(n, ast.Name)]
        seen = [iterator, *(place.value for place in places if place is not None)]
        for each in seen:
            if isinstance(each, Iterator) and id(each) not in fresh:
                move_to_python(each)
                trace.refuse("this loop may leave an iterator half used")
        if isinstance(iterator, itertools.count | itertools.cycle | itertools.repeat):
            move_to_python(iterator)
