"""How the linear part of a region gets each known value that it needs.

It computes the value again if that is cheap or does not change between iterations. Otherwise the
known part saves it. A region that runs at most once simply yields it. One that runs many times has
a table for it, with one row for each time, and the linear part finds its row by number: it never
pops, so it can run in either direction. An array whose size varies goes in a heap, and its place in
a table.

A number that was read from an array is saved itself. The array is not, unless most of it is used.
"""

from __future__ import annotations

from collections.abc import Iterable

from qiln import ops
from qiln.ir import (
    BOOL,
    INDEX,
    Builder,
    CompileError,
    Node,
    Region,
    Shape,
    Size,
    Type,
    Var,
    axis,
    dense_strides,
    identity_index,
    is_inexact,
    is_object,
    linear_offset,
    variables_in,
)

_CHEAP = 4
_MAX_CHAIN = 8
"""How many nodes deep a value is computed again from saved ones."""
_MAX_FREE_CHAIN = 40


class Store:
    """Arrays that grow together along their first axis. The variables are their final values."""

    def __init__(self) -> None:
        self.capacity = Var(INDEX, "capacity")
        self.arrays: list[Var] = []

    def add(self, like: Var, row: Shape) -> Var:
        self.arrays.append(Var(Type(like.dtype, (Size.of(self.capacity), *row)), "saved"))
        return self.arrays[-1]


class Frame:
    """What one region saves. It `repeats` if it is, or lies in, a loop's or a function's body."""

    def __init__(self, region: Region, parent: Frame | None, is_arm: bool) -> None:
        self.region, self.parent, self.is_arm = region, parent, is_arm
        self.repeats: bool = parent is not None and (parent.repeats or not is_arm)
        self.root: Frame = parent.root if parent and self.repeats else self
        """The nearest frame that runs at most once."""
        self.row = Var(INDEX, "row")
        self.table = Store()
        self.columns: dict[Var, int] = {}
        self.heaps: dict[Var, tuple[Store, Var]] = {}
        """With the variable for the array's place in it."""
        self.exports: dict[Var, tuple[ops.Carries, list[Var]]] = {}

    @property
    def stores(self) -> list[Store]:
        return [self.table] * bool(self.columns) + [heap for heap, _ in self.heaps.values()]


def heap_index(start: Size, shape: Shape) -> Shape:
    return (start + linear_offset(identity_index(len(shape)), dense_strides(shape)),)


def _is_cheap(node: Node) -> bool:
    op = node.op
    if isinstance(op, ops.Checked):
        return op.function in ("add", "subtract", "multiply")
    if not isinstance(op, ops.Fusible):
        free = ops.Reshape | ops.Empty | ops.Constant | ops.Platform | ops.StopGradient
        return isinstance(op, free | ops.CheckIndex)
    return op.cost(node) <= _CHEAP and not _may_change_course(node)


def _may_change_course(node: Node) -> bool:
    """Floats may round differently a second time, which must not move a branch or an index."""
    exact = (r for r in node.results if not is_inexact(r) and not (r.shape and r.dtype == BOOL))
    return any(exact) and any(map(is_inexact, node.uses))


def _keeps_most(node: Node) -> bool:
    """Whether the result is about as large as the array that it comes from."""
    if not isinstance(node.op, ops.View):
        return not isinstance(node.op, ops.Gather)
    lengths = [(axis(k), size.unclamped()) for k, size in enumerate(node.result.shape)]
    return all(
        whole.constant == 1
        or any(
            a in index.leaves and (whole.unclamped() - n).constant is not None for a, n in lengths
        )
        for index, whole in zip(node.sizes, node.operands[0].shape, strict=True)
    )


class Residuals:
    """Knows the frame and the node that each known value comes from."""

    def __init__(self, linear: set[Var]) -> None:
        self.linear = linear
        self.frames: dict[Region, Frame] = {}
        self.homes: dict[Var, Frame] = {}
        self.definitions: dict[Var, Node] = {}
        self.free: dict[Var, int] = {}
        """What needs nothing saved in any loop, with the length of the chain that computes it."""
        self.invariant: set[Var] = set()

    def open(self, region: Region, parent: Frame | None, node: Node | None) -> Frame:
        is_arm = node is not None and isinstance(node.op, ops.Branch)
        frame = self.frames[region] = Frame(region, parent, is_arm)
        self.homes.update(dict.fromkeys(region.defines, frame))
        if node is not None:
            self.free.update(dict.fromkeys(ops.boundary(node).indices, 0))
        for inner in region.nodes:
            if self.linear.isdisjoint(inner.results):
                self.definitions.update(dict.fromkeys(inner.results, inner))
                if frame.repeats:
                    self._classify(inner)
        return frame

    def _classify(self, node: Node) -> None:
        changing = [use for use in node.uses if not self.is_stable(use)]
        if not all(use in self.free for use in changing):
            return
        chain = 1 + max((self.free[use] for use in changing), default=0)
        invariant = self.invariant.issuperset(changing)
        pure = not node.effects and not _may_change_course(node)
        if chain <= _MAX_FREE_CHAIN and (_is_cheap(node) or (invariant and pure)):
            self.free.update(dict.fromkeys(node.results, chain))
            self.invariant.update(node.results if invariant else ())

    def is_stable(self, var: Var) -> bool:
        """Whether it is defined outside all loops."""
        return var not in self.homes or not self.homes[var].repeats

    def made_in(self, frame: Frame, name: str) -> Var:
        """An integer that the known part will define in a frame."""
        var = Var(INDEX, name)
        self.homes[var] = frame
        return var

    def prelude(self, frame: Frame, needs: Iterable[Var]) -> list[Node]:
        """Nodes that define those of the needed values that no outer frame provides."""
        prelude = _Prelude(self, frame)
        for var in sorted(needs, key=lambda var: var.key):
            prelude.provide(var, _MAX_CHAIN)
        if frame.columns:
            self.homes.update({store.capacity: frame.root for store in frame.stores})
            self.homes.update({a: frame.root for store in frame.stores for a in store.arrays})
        return prelude.builder.block.nodes


class _Prelude:
    def __init__(self, residuals: Residuals, frame: Frame) -> None:
        self.residuals, self.frame = residuals, frame
        self.builder = Builder()
        self.have: set[Var] = set()

    def costs_no_memory(self, var: Var) -> bool:
        return self.residuals.is_stable(var) or var in self.residuals.free

    def is_at_hand(self, var: Var, depth: int) -> bool:
        """Whether it takes no more saved array than there is already."""
        residuals = self.residuals
        if var in self.have or var in residuals.free:
            return True
        if residuals.homes.get(var) is not self.frame:
            return not var.shape or self.costs_no_memory(var)
        node = residuals.definitions.get(var)
        if node is None or not depth or not _is_cheap(node):
            return False
        if isinstance(node.op, ops.View) and len(var.shape) > len(node.operands[0].shape):
            return _keeps_most(node) or self.are_at_hand(node.uses, depth - 1)
        return self.are_at_hand(node.uses, depth - 1)

    def are_at_hand(self, variables: Iterable[Var], depth: int) -> bool:
        return all(self.is_at_hand(var, depth) for var in variables)

    def is_worth_repeating(self, node: Node, depth: int) -> bool:
        """Saving an operand instead costs no more, and other values may then share it."""
        if not depth or not _is_cheap(node):
            return False
        result = node.result
        missing = [use for use in node.uses if not self.is_at_hand(use, depth - 1)]
        missing = [use for use in missing if use.shape or not result.shape]
        if len(missing) != 1:
            return not missing
        (source,) = missing
        smaller = source.dtype.itemsize <= result.dtype.itemsize
        return smaller and (not source.shape or (bool(result.shape) and _keeps_most(node)))

    def provide(self, var: Var, depth: int) -> None:
        residuals, frame = self.residuals, self.frame
        if var in self.have:
            return
        node = residuals.definitions.get(var)
        if residuals.homes.get(var) is not frame:
            # An arm that seldom runs must not make every iteration save its arrays.
            if frame.is_arm and var.shape and not self.costs_no_memory(var):
                self.save(var)
        elif (
            frame.parent is None
            and var.type == INDEX
            and not (node and isinstance(node.op, ops.Platform))
        ):
            self.save(var)  # The types of the arrays that are taken as they are may mention it.
        elif node and (var in residuals.free or self.is_worth_repeating(node, depth)):
            self.provide_all(node.uses, max(depth - 1, 0))
            self.builder.location = node.location
            if isinstance(node.op, ops.CheckIndex | ops.Checked):
                ops.define(self.builder, var, node.op.unchecked(self.builder, node))
            else:
                self.builder.keep(node)
            self.have.update(node.results)
        elif var not in residuals.free:
            self.save(var)

    def provide_all(self, variables: Iterable[Var], depth: int = _MAX_CHAIN) -> None:
        for var in sorted(variables, key=lambda var: var.key):
            self.provide(var, depth)

    def save(self, var: Var) -> None:
        frame, sizes = self.frame, set(variables_in(var.shape))
        self.provide_all(sizes)
        self.have.add(var)
        if frame.parent is None:
            return
        if not frame.repeats:
            carries = ops.Carries([var], sizes)
            exported = carries.variables()
            frame.exports[var] = carries, exported
            self.residuals.homes.update(dict.fromkeys(exported, frame.parent))
            ops.define(self.builder, var, exported[-1])
        elif is_object(var):
            node = self.residuals.definitions.get(var)
            raise CompileError(
                "a derivative rule uses a Python object that is made in a loop, and only numbers "
                "and arrays can be saved for each iteration. Make the object before the loop",
                node.location if node else None,
            )
        elif all(map(self.residuals.is_stable, sizes)):
            frame.columns[var] = len(frame.table.arrays)
            # Sizes are checked where they are used, which may be after the table is made.
            table = frame.table.add(var, tuple(size.clamped() for size in var.shape))
            self.load(var, table, (Size.of(frame.row), *identity_index(len(var.shape))))
        else:
            heap, start = frame.heaps[var] = Store(), self.residuals.made_in(frame, "start")
            self.save(start)
            self.load(var, heap.add(var, ()), heap_index(Size.of(start), var.shape))

    def load(self, var: Var, source: Var, index: Shape) -> None:
        self.builder.keep(Node(ops.View(), [source], [var], index, (), self.builder.here()))
