"""How the linear part of a region gets its *residuals*, the known values that it needs.

It computes a value again if that is cheap, or if the value is the same in every iteration.
Otherwise the known part saves it, in one of three ways:

- A branch's arm that runs at most once yields it.
- A region that runs many times has a table, with one row for each run. The linear part finds its
  row by number and never pops, so it can run in either direction.
- An array whose size varies between runs goes in a flat heap, and its offset in the table.

A number that was read from an array is saved itself. The array is not, unless most of it is used.

In a checkpoint with a policy, that decides instead of the cost. The carries of the loops there, and
what its loops and branches give, are saved like any other region's.
"""

from __future__ import annotations

from collections.abc import Iterable

from qiln import ir, ops
from qiln.analysis import by_age, leaves_of
from qiln.ir import INDEX, Builder, CompileError, Node, Region, Shape, Size, Type, Var
from qiln.transforms.policies import kind_of

_CHEAP = 4
"""The greatest cost of an op that is computed again, where an addition is 1."""
_MAX_CHAIN = 8
"""How many nodes deep a value is computed again from saved ones."""
_MAX_FREE_CHAIN = 40
"""The same limit for a value that needs nothing saved."""


class Table:
    """Arrays that grow together along their first axis. The variables are their final values."""

    def __init__(self) -> None:
        self.capacity = Var(INDEX, "capacity")
        self.arrays: list[Var] = []

    @property
    def variables(self) -> list[Var]:
        return [self.capacity, *self.arrays]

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
        self.saves: tuple[str, ...] = parent.saves if parent else ()
        """The kinds of node whose results a policy saves, if there is one around the region."""
        self.row = Var(INDEX, "row")
        self.table = Table()
        self.columns: dict[Var, int] = {}
        """For each value in the table, the number of its array there."""
        self.heaps: dict[Var, tuple[Table, Var]] = {}
        """For each array of varying size, its heap and the variable for its offset."""
        self.shapes: dict[Var, Shape] = {}
        """The part of each array that is saved. It has length 1 along an axis that only repeats."""
        self.needed: set[Var] = set()
        """What the linear nodes use, apart from those in inner regions."""
        self.exports: dict[Var, tuple[ops.Carries, list[Var]]] = {}
        """For each value that an arm yields, how it is packed and the branch's new results."""

    @property
    def tables(self) -> list[Table]:
        # A frame that has a heap also has a column, for the offset.
        return [self.table, *(heap for heap, _ in self.heaps.values())] if self.columns else []


def heap_index(start: Size, shape: Shape) -> Shape:
    return (start + ir.linear_offset(ir.identity_index(len(shape)), ir.dense_strides(shape)),)


def _is_cheap(node: Node) -> bool:
    op = node.op
    if isinstance(op, ops.Checked):
        return op.function in ("add", "subtract", "multiply")
    if not isinstance(op, ops.Fusible):
        free = ops.Reshape | ops.Empty | ops.Constant | ops.Platform | ops.StopGradient
        return isinstance(op, free | ops.CheckIndex)
    return op.cost(node) <= _CHEAP and not _may_steer(node)


def _may_steer(node: Node) -> bool:
    """Whether it turns floats into a scalar flag or an integer.

    Floats may round differently a second time, which must not change a branch or an index.
    """
    results = (r for r in node.results if not (r.shape and r.dtype == ir.BOOL))
    return not all(map(ir.is_inexact, results)) and any(map(ir.is_inexact, node.uses))


def _keeps_most(node: Node) -> bool:
    """Whether the result is about as large as the array that it comes from."""
    if not isinstance(node.op, ops.View):
        return not isinstance(node.op, ops.Gather)
    lengths = {ir.axis(k): size.unclamped() for k, size in enumerate(node.result.shape)}
    # Each axis of the array must be 1, or be shown in full but for a constant number of elements.
    for index, whole in zip(node.sizes, node.operands[0].shape, strict=True):
        left_out = (whole.unclamped() - n for a, n in lengths.items() if a in index.leaves)
        if whole != 1 and all(size.constant is None for size in left_out):
            return False
    return True


class Residuals:
    """Knows the frame and the node that each known value comes from."""

    def __init__(self, linear: set[Var]) -> None:
        self.linear = linear
        self.frames: dict[Region, Frame] = {}
        self.frame_of: dict[Var, Frame] = {}
        self.definitions: dict[Var, Node] = {}
        self.free: dict[Var, int] = {}
        """The values in loops that need nothing saved, with the length of the chain to each."""
        self.invariant: set[Var] = set()
        """The free values that are the same in every iteration."""

    def open(self, region: Region, parent: Frame | None, node: Node | None) -> Frame:
        """Make the frame for a region of `node`, or for the outermost region."""
        is_arm = node is not None and isinstance(node.op, ops.Branch)
        frame = self.frames[region] = Frame(region, parent, is_arm)
        if node is not None and isinstance(node.op, ops.Checkpoint):
            frame.saves = node.op.saves
        self.frame_of.update(dict.fromkeys(region.defines, frame))
        if node is not None:
            self.free.update(dict.fromkeys(ops.boundary(node).indices, 0))
        for inner in region.nodes:
            if self.linear.isdisjoint(inner.results):
                self.definitions.update(dict.fromkeys(inner.results, inner))
                if frame.repeats:
                    self._classify(inner)
            elif not inner.regions:
                frame.needed |= inner.uses
        return frame

    def _classify(self, node: Node) -> None:
        """Note whether the node's results are free, and whether they are invariant."""
        changing = [use for use in node.uses if not self.is_outside_loops(use)]
        if not all(use in self.free for use in changing):
            return
        chain = 1 + max((self.free[use] for use in changing), default=0)
        invariant = self.invariant.issuperset(changing)
        pure = not node.effects and not _may_steer(node)
        if chain <= _MAX_FREE_CHAIN and (_is_cheap(node) or (invariant and pure)):
            self.free.update(dict.fromkeys(node.results, chain))
            self.invariant.update(node.results if invariant else ())

    def is_outside_loops(self, var: Var) -> bool:
        return var not in self.frame_of or not self.frame_of[var].repeats

    def made_in(self, frame: Frame, name: str) -> Var:
        """An integer that the known part will define in a frame."""
        var = Var(INDEX, name)
        self.frame_of[var] = frame
        return var

    def prelude(self, frame: Frame, needs: Iterable[Var]) -> list[Node]:
        """Nodes that define those of the needed values that no outer frame provides."""
        prelude = _Prelude(self, frame)
        prelude.provide_all(needs)
        # The tables are complete only after the outermost loop, so they belong to the root.
        for table in frame.tables:
            self.frame_of.update(dict.fromkeys(table.variables, frame.root))
        return prelude.builder.block.nodes


class _Prelude:
    """Builds the nodes at the start of a linear region, which load or recompute its residuals."""

    def __init__(self, residuals: Residuals, frame: Frame) -> None:
        self.residuals, self.frame = residuals, frame
        self.builder = Builder()
        self.have: set[Var] = set()
        self.repeated: set[Var] = set()
        """The values that a policy has had computed again."""

    def costs_no_memory(self, var: Var) -> bool:
        return self.residuals.is_outside_loops(var) or var in self.residuals.free

    def is_available(self, var: Var, depth: int) -> bool:
        """Whether the value can be had without saving one more array."""
        residuals = self.residuals
        if var in self.have or var in residuals.free:
            return True
        if residuals.frame_of.get(var) is not self.frame:
            return not var.shape or self.costs_no_memory(var)
        node = residuals.definitions.get(var)
        if node is None or not depth or not _is_cheap(node):
            return False
        # A broadcast is made again from its source, which is smaller.
        adds_axes = isinstance(node.op, ops.View) and len(var.shape) > len(node.operands[0].shape)
        if adds_axes and _keeps_most(node):
            return True
        return all(self.is_available(use, depth - 1) for use in node.uses)

    def is_worth_recomputing(self, node: Node, depth: int) -> bool:
        """Whether at most one operand must be saved instead, and that one is no larger.

        Other values may then be computed from the same operand.
        """
        if not depth or not _is_cheap(node):
            return False
        result = node.result
        missing = [use for use in node.uses if not self.is_available(use, depth - 1)]
        # Beside an array, saved scalars do not count.
        missing = [use for use in missing if use.shape or not result.shape]
        if len(missing) != 1:
            return not missing
        (source,) = missing
        smaller = source.dtype.itemsize <= result.dtype.itemsize
        return smaller and (not source.shape or (bool(result.shape) and _keeps_most(node)))

    def by_policy(self, node: Node) -> bool:
        """Whether a policy decides about the node. Only floats can safely be computed again."""
        if not self.frame.saves or node.regions or node.effects:
            return False
        is_small_part = self.frame.repeats and not _keeps_most(node)
        return all(map(ir.is_inexact, node.results)) and not is_small_part

    def repeat(self, node: Node) -> None:
        """Compute a node again. Barriers keep the passes from merging it with the first run."""
        self.provide_all(node.uses)
        self.builder.location, hidden = node.location, ir.Renaming()
        for use in by_age(node.uses - self.repeated):
            if use.shape and ir.is_inexact(use):
                index = ir.identity_index(len(use.shape))
                hidden.bind(use, self.builder.emit(ops.Barrier(), [use], use.type, index))
        self.builder.keep(hidden.node(node))
        self.have.update(node.results)
        self.repeated.update(node.results)

    def provide(self, var: Var, depth: int) -> None:
        """Define the value here, unless the prelude of an outer frame will."""
        residuals, frame = self.residuals, self.frame
        if var in self.have:
            return
        node = residuals.definitions.get(var)
        is_platform = node is not None and isinstance(node.op, ops.Platform)
        if residuals.frame_of.get(var) is not frame:
            # An arm that seldom runs must not make every iteration save its arrays.
            is_costly = frame.is_arm and var.shape and not self.costs_no_memory(var)
            if (
                is_costly
                and not (owner := residuals.frame_of[var]).saves
                and var not in owner.needed
            ):
                self.save(var)
        elif frame.parent is None and var.type == INDEX and not is_platform:
            self.save(var)  # The types of saved arrays may mention it.
        elif node and var not in residuals.free and self.by_policy(node):
            if kind_of(node) in frame.saves:
                self.save(var)
            else:
                self.repeat(node)
        elif node and (var in residuals.free or self.is_worth_recomputing(node, depth)):
            self.provide_all(node.uses, max(depth - 1, 0))
            self.builder.location = node.location
            if isinstance(node.op, ops.CheckIndex | ops.Checked):
                # The known part has already made this check.
                ops.define(self.builder, var, node.op.unchecked(self.builder, node))
            else:
                self.builder.keep(node)
            self.have.update(node.results)
        elif var not in residuals.free:
            self.save(var)

    def provide_all(self, variables: Iterable[Var], depth: int = _MAX_CHAIN) -> None:
        for var in by_age(variables):
            self.provide(var, depth)

    def save(self, var: Var) -> None:
        frame, sizes = self.frame, set(ir.variables_in(var.shape))
        self.provide_all(sizes)
        self.have.add(var)
        if frame.parent is None:
            return  # The linear part uses it as a free variable.
        if not frame.repeats:
            carries = ops.Carries([var], sizes)
            exported = carries.variables()
            frame.exports[var] = carries, exported
            self.residuals.frame_of.update(dict.fromkeys(exported, frame.parent))
            ops.define(self.builder, var, exported[-1])
        elif ir.is_object(var):
            node = self.residuals.definitions.get(var)
            raise CompileError(
                "a derivative rule uses a Python object that is made in a loop, and only numbers "
                "and arrays can be saved for each iteration. Make the object before the loop",
                node.location if node else None,
            )
        else:
            self.save_in_row(var)

    def save_in_row(self, var: Var) -> None:
        frame, node = self.frame, self.residuals.definitions.get(var)
        shape, position = list(var.shape), list(ir.identity_index(len(var.shape)))
        if node is not None and isinstance(node.op, ops.View):
            # Of a broadcast, one copy is enough. An empty one has none, and may lie anywhere.
            for k in (k for k in range(len(shape)) if ir.axis(k) not in leaves_of(node.sizes)):
                shape[k], position[k] = shape[k] - (shape[k] - 1).clamped(), ir.ZERO
        frame.shapes[var] = tuple(shape)
        if all(map(self.residuals.is_outside_loops, ir.variables_in(shape))):
            frame.columns[var] = len(frame.table.arrays)
            # Sizes are checked where they are used, which may be after the table is made.
            table = frame.table.add(var, tuple(size.clamped() for size in shape))
            self.load(var, table, (Size.of(frame.row), *position))
        else:
            heap, start = frame.heaps[var] = Table(), self.residuals.made_in(frame, "start")
            self.save(start)
            index = ir.compose(heap_index(Size.of(start), tuple(shape)), position)
            self.load(var, heap.add(var, ()), index)

    def load(self, var: Var, source: Var, index: Shape) -> None:
        self.builder.keep(Node(ops.View(), [source], [var], index, (), self.builder.here()))
