"""The state of one trace: the program so far, and the run-time loops and branches now open."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from qiln.ir import (
    INDEX,
    TRUE,
    Block,
    Builder,
    CompileError,
    Effect,
    Evaluation,
    Location,
    Node,
    Operand,
    Region,
    Renaming,
    Size,
    Var,
    is_inexact,
)
from qiln.trace.core.limits import Limits

if TYPE_CHECKING:
    from qiln.trace.core.storage import State, Storage
    from qiln.trace.outside.members import Outside
    from qiln.trace.python.python_calls import Python
    from qiln.trace.values.journal import Place, Variable
    from qiln.trace.values.plugins import Guest


_SHORT = 8
_MOST_SPECIALISATIONS, _MOST_FOR_FLOATS = 256, 2
"""After so many variants, Python runs the code that needs a value instead. Floats seldom recur."""
_CAPTURED_ORDER = 2
PLUGIN_CALL = "a call of a plugin's library"
"""In `Trace.remedies`, before the boundary that such a call sets."""
_OUTSIDE = Effect.HOST | Effect.READS


class Signal(BaseException):
    """Steers the trace. No `except Exception` in a library catches it."""


class Retrace(Signal):
    """The trace's `Plan` has changed, so it must start again."""


class Unroll(Signal):
    """An open loop must start again, unrolled."""

    def __init__(self, key: Hashable) -> None:
        self.key = key


class Unreachable(Signal):
    """The code so far always raises at run time."""


@dataclass
class Plan:
    """What earlier attempts at this trace have learnt."""

    static: set[str] = field(default_factory=set)
    """The inputs and sizes whose values Python needs."""
    static_floats: int = 0
    unrolled: dict[Hashable, CompileError] = field(default_factory=dict)
    """Loops that cannot stay loops, each with the error to raise if it cannot unroll either."""
    unbounded: set[Hashable] = field(default_factory=set)
    """Loops whose count is no constant, though an outer loop's first trace may show one."""
    exact_views: bool = False
    """A view must not be a mere copy: `.real`, a reshape, or a row that is joined with a vector."""
    lays_out: bool = False
    """New arrays have NumPy's order in memory, even where that is not C order."""
    tied: dict[str, str] = field(default_factory=dict)
    """Axes of inputs that are guarded to be of one length. Those of a group have the same value."""
    numbers_storages: bool = False
    """A result comes out of a run-time list, and may share memory with another array."""
    splits_empty_lists: bool | None = None
    """Whether NumPy's array of a list may be a union with the empty one. None until one is made."""
    recursive: set[Hashable] = field(default_factory=set)
    peeled: set[Hashable] = field(default_factory=set)
    """Recursive functions whose first call is unlike the others, and so is inlined."""
    growing: dict[Hashable, Any] = field(default_factory=dict)
    """The expressions that make run-time lists, each with the template of their items."""
    rigid: dict[Hashable, CompileError] = field(default_factory=dict)
    """Those that turned out not to be able to, and why."""
    writing: set[Hashable] = field(default_factory=set)
    """Loops that turned out to write to an array whose elements a guest needed."""
    notes: dict[Hashable, Any] = field(default_factory=dict)
    """For the layers above."""
    in_python: dict[Hashable, str] = field(default_factory=dict)
    """The code and the objects that are left to Python, with the reason for a warning to give."""
    preloaded: list[Callable[[Outside], None]] = field(default_factory=list)
    """Reads of outside objects to make at the start, so that calls into Python know of them."""


@dataclass
class Listed:
    """What kinds of array have been put in run-time lists."""

    latest: Variable | None = None
    """The latest number that a storage has been given."""
    repeats: bool = False
    items: bool = False
    """Whether an array that came out of a list has been."""
    windows: bool = False
    """Whether a part of a lasting storage has been."""
    bases: dict[Storage, None] = field(default_factory=dict)
    """The storages from outside all loops and branches of which a part has been."""
    permutations: bool = False
    """Whether all of a storage has been, in another order than C's or Fortran's."""


class Fallback(NamedTuple):
    """Something that runs in "NumPy" or in "Python"."""

    location: Location
    runs_in: str
    reason: str = ""


class Stream:
    """Seeds that the caller sets for each call. They stand in for those of devices too."""

    source: ContextVar[np.random.Generator] = ContextVar("stream")

    def bytes(self, length: int) -> bytes:
        return self.source.get().bytes(length)


@dataclass(frozen=True)
class Options:
    dynamic: bool = True
    autograph: bool = True
    checks: bool = True
    standalone: bool = False
    """The program will run without guards, so all that it reads from outside is baked in."""
    seeds: np.random.Generator | Stream | None = None
    """Where the program's own random numbers start from, at each call."""
    watcher: Any = None
    """Gets each circuit once its passes have run, and adds what will report its gates."""
    exporting: bool = False
    """Circuits are for another machine, so they keep their measurements and shots."""
    limits: Limits = field(default_factory=Limits)


class Memo:
    """What a loop's last trace learnt, for when a loop around it is traced again."""

    def __init__(self) -> None:
        self.entries: dict[Any, Any] = {}
        self.params: set[Var] = set()
        self.inner: dict[Hashable, Memo] = {}


class Scope:
    """The whole function, one trace of a run-time loop's body, or one arm of a run-time branch."""

    def __init__(
        self,
        parent: Scope | None,
        block: Block,
        loop: Hashable | None = None,
        selector: Operand | None = None,
        memo: Memo | None = None,
    ) -> None:
        self.parent, self.block, self.loop, self.selector = parent, block, loop, selector
        self.memo: Memo = memo or (parent.memo if parent else Memo())
        self.visits: dict[Hashable, int] = parent.visits if parent and memo is None else {}
        self.lineage: tuple[Hashable, ...] = parent.lineage if parent else ()
        if parent and memo is not None:
            self.lineage += (loop, parent.visits.get(loop))
        self.start = Var(INDEX).key
        self.clock: int = current().clock if parent else 0
        self.depth: int = parent.depth + 1 if parent else 0
        self.count: int | None = None
        """A loop's number of iterations, if that is constant and it may be unrolled unasked."""
        self.states: WeakKeyDictionary[Storage, State] = WeakKeyDictionary()
        self.carries: dict[Storage, tuple[Operand, Var]] = {}
        self.assumed: set[Var] = set()
        """The carried arrays that were taken to stay as they entered the loop."""
        self.writes_parts = False
        """Whether a write inside it rewrites the neighbours of its element, in a wider dtype."""
        self.journal: dict[Place, Any] = {}
        self.finals: dict[Place, Any] = {}

    def chain(self) -> Iterator[Scope]:
        """This scope and those around it."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def within(self, other: Scope) -> bool:
        return other in self.chain()


class Trace(Builder):
    outside: Outside
    python: Python
    call: Callable[[Any, Sequence[Any], dict[str, Any]], Any]
    """Calls anything. Attributes need it for properties, and it needs attributes."""
    interpret: Callable[[Any, Sequence[Any], dict[str, Any]], Any]
    """Runs a Python function of the user's."""
    outline: Callable[..., tuple[Any, Any]]
    """Has Python run a statement or an expression."""

    def __init__(self, options: Options, plan: Plan) -> None:
        super().__init__()
        self.options, self.plan = options, plan
        self.root = self.scope = Scope(None, self.block)
        self.definitions: dict[Var, Node] = {}
        self._turns: dict[Node, int] = {}
        """Orders the nodes as the program does."""
        self._clock = itertools.count()
        self.inputs: dict[Var, str | None] = {}
        """The program's parameters and sizes. Those that can be specialised have a name."""
        self.loop_params: dict[Var, Scope] = {}
        self.births: dict[int, tuple[Any, Scope]] = {}
        """The mutable objects that the function made, by `id`."""
        self.frozen: set[int] = set()
        """Those that may be one another at run time, and so must not change."""
        self.bookkeeping: set[Var] = set()
        self.transformation: Any = None
        """What is being compiled, if that is no Python function, which Python could run instead."""
        self.package: str | None = None
        """The package that the function comes from."""
        self.sites: dict[int, Hashable] = {}
        """The expression that made each list, by the list's `id`."""
        self.path: tuple[Location, ...] = ()
        """The calls that lead here."""
        self.running: dict[Hashable, Any] = {}
        self.inlined: Counter[Hashable] = Counter()
        self.labels = -1
        self.has_copied_views = self.has_deferred_layouts = False
        self.swapped: set[np.dtype[Any]] = set()
        """The native dtypes of the byte-swapped inputs that Python could take instead."""
        self.is_in_numpy = False
        """With such inputs, whether the implementation of a NumPy function is running."""
        self.listed = Listed()
        self.fallbacks: dict[str, Fallback] = {}
        """What the program leaves to NumPy or to Python, by name."""
        self.origins: dict[int, Hashable] = {}
        """The key in `Plan.in_python` that would have Python make each object, by its `id`."""
        self.pending: dict[Hashable, str] = {}
        """What this attempt has found must be left to Python. With any, it is not the last."""
        self.remedies: list[Hashable | None] = []
        """The keys of the statements and expressions being run. None outside them can help."""
        self.circuits = 0
        """How many QNodes are open. Python could not apply their gates."""
        self.suspects: list[tuple[Exception, CompileError | None]] = []
        """The exceptions met so far. One that may be the compiler's own has an error beside it."""
        self.order = _CAPTURED_ORDER if options.standalone else 0
        """How often the code that is being traced may come to be differentiated."""
        self.open_derivatives = 0
        self.negates_bools = False
        """Whether `~` means `not` for Python's bools, as it does once a circuit has measured."""
        self.generators: dict[int, Any] = {}
        """The program's own random generators, by the `id` of what seeds them."""
        self.perturbed: set[Var] = set()
        """The values that open transformations differentiate with respect to."""
        self.guest: Guest | None = None
        self.contents: dict[Var, str] = {}
        """The array parameters, by the names under which a guest has their elements specialised."""
        self.token = object()
        """Its traced values hold this, and so can tell whether they have outlived it."""
        self.seeds: list[np.random.Generator] = []
        """The seeds of `jit` and of devices that the program draws from."""
        self.calls_back = False
        self.allowance = options.limits.operations

    @property
    def clock(self) -> int:
        """Counts the statements and the ops so far."""
        return self.options.limits.operations - self.allowance

    @property
    def needs_native(self) -> bool:
        """Whether a derivative, a circuit or an export may have to see through this code."""
        return bool(self.order or self.circuits)

    @property
    def is_isolated(self) -> bool:
        """Whether this code may be left out or run again, as a custom derivative's rule may."""
        return any(scope.selector is TRUE for scope in self.scope.chain())

    def leave_to_python(self, key: Hashable, reason: str = "") -> bool:
        """Plan that for the next attempt. Tells whether that is news."""
        if key in self.plan.in_python:
            return False
        self.pending.setdefault(key, reason)
        return True

    def offer_remedies(self, error: CompileError, *first: Hashable) -> None:
        """Note what could run in Python instead, from the inside out, unless that is known."""
        if not hasattr(error, "remedies"):
            around = itertools.takewhile(lambda key: key is not None, reversed(self.remedies))
            error.remedies = () if self.circuits else (*first, *around)  # type: ignore[attr-defined]

    @contextmanager
    def boundary(self, is_circuit: bool = False, is_plugin: bool = False) -> Iterator[None]:
        """Inside a transformation or an explicit form. To run it in Python would not help."""
        count, self.outside.history.is_transformed = len(self.remedies), True
        self.remedies += [PLUGIN_CALL, None] if is_plugin else [None]
        self.circuits += is_circuit
        try:
            yield
        except CompileError as error:
            self.offer_remedies(error)
            raise
        finally:
            del self.remedies[count:]
            self.circuits -= is_circuit

    def spend(self) -> None:
        """Count one statement or op."""
        self.allowance -= 1
        if self.allowance < 0:
            limits = self.options.limits
            self.forbid(
                f"tracing this function takes more than {limits.operations} operations. Loop over "
                f"ranges and arrays, which are not unrolled, {limits.advice('operations')}"
            )

    def too_deep(self) -> CompileError:
        limits = self.options.limits
        return CompileError(
            f"the calls, loops and branches nest more than {limits.depth} deep, or deeper than "
            "Python's stack allows while compiling. Write a recursion as a loop and a long chain "
            f"of elif as a table, {limits.advice('depth')}",
            self.location,
        )

    def require_room(self) -> None:
        """A call, a loop or a branch is about to be entered."""
        if len(self.path) + self.scope.depth > self.options.limits.depth:
            raise RecursionError

    def too_many_iterations(self, reason: CompileError | None) -> NoReturn:
        limits = self.options.limits
        error = CompileError(
            f"this loop would be unrolled more than {limits.unroll} times. Let it stay a loop, "
            f"{limits.advice('unroll')}.{f' It is unrolled because {reason}' if reason else ''}",
            self.location,
        )
        is_chosen = "unroll" in limits.chosen
        if reason is not None or is_chosen:
            error.remedies = () if is_chosen else getattr(reason, "remedies", ())  # type: ignore[attr-defined]
        raise error

    def add(self, node: Node) -> tuple[Var, ...]:
        self.spend()
        if Effect.RAISES in node.effects:
            self.python.sync.before_failure(node)
        results = super().add(node)
        if results is node.results:
            self.define(node)
        return results

    def keep(self, node: Node) -> None:
        super().keep(node)
        self.define(node)

    def define(self, node: Node) -> None:
        self._turns[node] = next(self._clock)
        for result in node.results:
            self.definitions[result] = node

    @contextmanager
    def at(self, scope: Scope) -> Iterator[Scope]:
        """Emit into a scope, which may be an outer one, or one that has been left."""
        outer, self.scope = self.scope, scope
        try:
            with self.inside(scope.block):
                yield scope
        finally:
            self.scope = outer

    def is_older(self, size: Size, scope: Scope) -> bool:
        """Whether the size means something before the scope starts."""
        return all(leaf.key < scope.start or leaf in self.inputs for leaf in size.leaves)

    def refuse(self, message: str) -> NoReturn:
        """This has no native form. The code around it will run in Python, if that can help."""
        raise CompileError(message, self.location)

    def forbid(self, message: str) -> NoReturn:
        """This is an error, whatever runs it."""
        with self.boundary():
            self.refuse(message)

    def leave_to_plugin(self, message: str) -> NoReturn:
        """qiln cannot do this, but the plugin's library can if Python makes the outermost call."""
        error, outer = CompileError(message, self.location), self.remedies
        outer = list(itertools.takewhile(lambda key: key is not None, outer))
        is_possible = not self.order and (outer[-1] is PLUGIN_CALL or None not in self.remedies)
        keys = [key for key in reversed(outer) if key is not PLUGIN_CALL and is_possible]
        error.remedies = tuple(keys)  # type: ignore[attr-defined]
        raise error

    def give_up(self, message: str) -> NoReturn:
        """No part of the function can be native, as when an array's shape is changed in place."""
        error = CompileError(message, self.location)
        error.remedies = () if None in self.remedies else self.remedies[:1]  # type: ignore[attr-defined]
        raise error

    def unroll(self, key: Hashable, error: CompileError) -> NoReturn:
        self.offer_remedies(error)
        self.plan.unrolled[key] = error
        raise Unroll(key) if any(s.loop == key for s in self.scope.chain()) else Retrace

    def site(self, maker: Hashable) -> Hashable:
        """Names this one making of an object, and gives it the same name in every trace."""
        key, visits = ("site", maker, self.path), self.scope.visits
        visits[key] = visits.get(key, 0) + 1
        return key, self.scope.lineage, visits[key]

    def needs_exact_views(self) -> None:
        """The difference between a copy and a view is about to matter."""
        self.needs_layouts()
        if self.has_copied_views:
            self.plan.exact_views = True
            raise Retrace

    def needs_layouts(self) -> None:
        """The order of an array in memory is about to matter."""
        if self.has_deferred_layouts:
            self.plan.lays_out = True
            raise Retrace

    def _on_entry(self, var: Var) -> Operand | None:
        """What an array was before the loop that carries it, unless that loop is known to write."""
        scope = self.loop_params.get(var)
        if scope is None or scope.loop in self.plan.writing:
            return None
        return next((before for before, param in scope.carries.values() if param is var), None)

    def _origins(self, operand: Operand) -> tuple[set[Node], set[str], set[Scope]] | None:
        """The nodes, inputs and loops that a value comes from. None if it depends on array data."""
        nodes: set[Node] = set()
        keys, loops, todo = set(), set(), [operand] if isinstance(operand, Var) else []
        # Python cannot stand in for a part of a circuit, so there an array's elements count too.
        for_guest = self.circuits > 0 or (self.guest is not None and self.guest.has_control)
        while todo:
            var = todo.pop()
            if for_guest and (before := self._on_entry(var)) is not None:
                todo += [before] if isinstance(before, Var) else []
            elif var in self.loop_params:
                loops.add(self.loop_params[var])
            elif (key := self.inputs.get(var)) is not None:
                keys.add(key)
            elif for_guest and var in self.contents:
                keys.add(self.contents[var])
            elif (node := self.definitions.get(var)) is None or node.effects & _OUTSIDE:
                return None
            elif Effect.QUANTUM in node.effects:
                return None  # An outcome depends on the gates before it, which it does not use.
            elif node not in nodes:
                nodes.add(node)
                todo += node.uses
        return nodes, keys, loops

    def concrete(self, operand: Operand, error: CompileError) -> Any:
        """The operand's value now. This may specialise inputs or unroll loops, and start again."""
        if (origins := self._origins(operand)) is None:
            raise error
        nodes, keys, loops = origins
        if is_inexact(operand) and any(not self.perturbed.isdisjoint(n.results) for n in nodes):
            self.forbid(f"{error.args[0]}. Its derivative would otherwise be lost")
        for scope in reversed(list(self.scope.chain())):
            if scope in loops:
                self.unroll(scope.loop, error)
        floats = {name for var, name in self.inputs.items() if keys and is_inexact(var)}
        most = _MOST_FOR_FLOATS if keys & floats else _MOST_SPECIALISATIONS
        is_endless = self.outside.history.specialisations >= most
        is_endless |= bool(keys & floats) and self.plan.static_floats >= _SHORT
        if (
            loops
            or not keys.isdisjoint(self.plan.static)
            or (keys and is_endless and not self.needs_native)
        ):
            raise error
        if keys:
            self.plan.static |= keys
            self.plan.static_floats += len(keys & floats)
            raise Retrace
        region = Region((), sorted(nodes, key=self._turns.__getitem__), [operand])
        if carried := region.uses & self.loop_params.keys():
            renaming = Renaming()
            for var in carried:
                first: Operand = var
                while isinstance(first, Var) and (before := self._on_entry(first)) is not None:
                    self.loop_params[first].assumed.add(first)
                    first = before
                renaming.bind(var, first)
            region = renaming.region(region)
        with np.errstate(all="ignore"):
            return Evaluation().run(region, ())[0]

    def may_vary(self, operand: Operand) -> bool:
        """Whether an open transformation may give the value a tangent."""
        oldest = min((var.key for var in self.perturbed), default=None)
        seen, todo = (
            set[Var](),
            [operand] if isinstance(operand, Var) and oldest and is_inexact(operand) else [],
        )
        while todo:
            var = todo.pop()
            loop = self.loop_params.get(var)
            if var in self.perturbed or (loop and oldest and loop.start > oldest):
                return True
            if var in self.definitions:
                todo += self.definitions[var].uses - seen
                seen |= self.definitions[var].uses
        return False

    def is_cheap_to_know(self, operand: Operand) -> bool:
        """Whether unrolling a few iterations is all that it takes to know a value."""
        origins = self._origins(operand)
        return origins is not None and not origins[1] and are_short(origins[2])

    def differs_by_iteration(self, operand: Operand) -> bool:
        """Whether knowing a value would take data, or unrolling more than a few iterations."""
        origins = self._origins(operand)
        return origins is None or not are_short(origins[2])

    def is_constant(self, operand: Operand) -> bool:
        origins = self._origins(operand)
        return origins is not None and not origins[1] and not origins[2]

    def born_since(self, count: int) -> Iterator[int]:
        """The `id`s of the objects that have been made since there were so many, latest first."""
        return itertools.islice(reversed(self.births), len(self.births) - count)

    def since(self, birth: Scope) -> list[Scope]:
        """The run-time loops and branches between a scope and here, from the inside out."""
        return [scope for scope in self.scope.chain() if not birth.within(scope)]

    def happens_once(self, birth: Scope, error: CompileError) -> None:
        """Remove all run-time control flow between a scope and here, or refuse."""
        if between := self.since(birth):
            if between[-1].selector is None:
                self.unroll(between[-1].loop, error)
            self.concrete(between[-1].selector, error)
            raise error


def are_short(loops: Collection[Scope]) -> bool:
    """Whether these are loops that together unroll to little code."""
    return math.prod(scope.count or math.inf for scope in loops) <= _SHORT


active: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current() -> Trace:
    trace = active.get()
    if trace is None:
        raise CompileError("a traced value was used after the call that made it had been compiled")
    return trace
