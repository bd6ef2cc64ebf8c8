"""Turns an innermost loop with independent iterations into a kernel, which has no checks.

Tests before the kernel stand in for the checks that `hoist-checks` has left. Branches become
selects. The loop itself remains, for short runs and for those that fail: it alone raises the
errors.

    for i in range(n):              if 16 <= n < len(x) and n <= len(y):
        if x[i + 1] > 0:      ->        y[:n] = where(x[1 : n + 1] > 0, 1.0, y[:n])
            y[i] = 1.0              else: the loop
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from qiln import ir, ops
from qiln.analysis import FOLLOWER, LAST, Plan, affine_in, are_disjoint, as_window, leaves_of
from qiln.analysis.vectors.fitness import Unfit, require
from qiln.ir import BOOL, FALSE, TRUE, Atom, Const, Node, Operand, Shape, Size, Type, Var

MIN_COUNT, _MAX_COUNT = 16, 1 << 40
"""The numbers of iterations that the kernel takes."""
_SMALL = 1 << 22
"""`_MAX_COUNT` steps of this size cannot overflow."""
_MAX_NODES, _MAX_STORES = 200, 8

Stores = dict[tuple[Operand, Shape], Operand]
"""What the iteration has written so far, by array and index."""


class KernelLoop:
    """A loop's `kernel`. Making one raises `Unfit` if the loop cannot have any.

    The kernel may run once `prelude` has, if these tests pass.

    No size in `signs` is negative, the `conditions` are true, and no `arithmetic` overflows.
    `totals` are its results for the scalar carries. If `passed` is false, a check has failed. The
    loop must then run after all, and stores the same values again until it meets the failure.
    """

    def __init__(self, loop: Node, plan: Plan, may_rewrite: bool) -> None:
        self.prelude: list[Node] = []
        self.signs: set[Size] = set()
        self.conditions: list[Operand] = []
        self.arithmetic: dict[tuple[str, Size, Size], None] = {}
        self.totals: dict[int, Var] = {}
        self.passed: Operand = TRUE
        self.min_count = MIN_COUNT

        # The rest is needed only while the kernel is built.
        self.edge = ops.boundary(loop)
        self.counter, (self.count,) = self.edge.counter, self.edge.extents
        self.may_rewrite = may_rewrite
        self.builder, self.renaming = ir.Builder(loop.location), ir.Renaming()
        self.formulas: dict[Atom, Size] = {}
        """The size that each result of a `size` node stands for."""
        self.inside: set[Atom | Operand] = set()
        """The values of the kernel, apart from its position."""
        self.bounds: dict[Operand, int] = {}
        """An upper bound on the magnitude of some integers."""
        self.checks: list[Operand] = []
        self.read: set[Operand] = set()
        self.kernel = self.build(loop, plan)

    def ends(self, size: Size) -> tuple[Size, Size]:
        """The first and the last value of a size that moves in even steps."""
        line = affine_in(size, self.counter)
        if line is None or not self.inside.isdisjoint(size.leaves):
            raise Unfit
        self.signs.update([_SMALL - line.step, _SMALL + line.step])
        return line.ends(self.count)

    def within(self, index: Shape, shape: Shape) -> Shape:
        """Add tests that the index stays in the shape, and give it in terms of the counter."""
        index = tuple(size.substitute(self.formulas) for size in index)
        for size, length in zip(index, shape, strict=True):
            length = length.substitute(self.formulas)
            require(self.ends(length) == (length, length))
            self.signs.update(s for end in self.ends(size) for s in (end, length - 1 - end))
        return index

    def element(self, node: Node, taken: Operand) -> Shape:
        """The index of an access. It needs a test only if a branch or a check keeps it in range."""
        if taken != TRUE or self.checks:
            return self.within(node.sizes, node.operands[0].shape)
        index = tuple(size.substitute(self.formulas) for size in node.sizes)
        require(all(affine_in(size, self.counter) for size in index))
        require(self.inside.isdisjoint(leaves_of(index)))
        return index

    def emit(self, node: Node) -> Operand:
        """A node that is the same in all iterations goes in the prelude, unless it is a load."""
        if isinstance(node.op, ops.View) or not {self.counter, *self.inside}.isdisjoint(node.uses):
            (result,) = self.builder.add(node)
            self.inside.add(result)
            return result
        self.prelude.append(node)
        return node.result

    def op(self, op: ops.Fusible, type: Type, *operands: Operand, sizes: Shape = ()) -> Operand:
        return self.emit(Node(op, operands, [Var(type)], sizes, (), self.builder.location))

    def logic(self, function: str, *operands: Operand) -> Operand:
        return self.op(ops.Ufunc(function), Type(BOOL), *operands)

    def load(self, stores: Stores, array: Operand, index: Shape) -> Operand:
        if (array, index) in stores:
            return stores[array, index]
        self.keep_apart(stores, array, index)
        return self.op(ops.View(), Type(array.dtype), array, sizes=index)

    def keep_apart(self, stores: Stores, array: Operand, index: Shape) -> None:
        """Stores happen at the end of the iteration, so no other index may be the same element."""
        for target, other in stores:
            if target is array and other != index:
                require(are_disjoint(index, other))

    def bound(self, value: Operand) -> int:
        if isinstance(value, Const):
            return abs(int(value.value))
        return self.bounds.get(value, _MAX_COUNT)

    def checked(self, node: Node, function: str) -> Operand:
        """Drop an overflow check: the operands are small, or are affine and tested at both ends."""
        result = self.emit(node.replace(op=ops.Ufunc(function)))
        if function in ("add", "subtract") and sum(map(self.bound, node.operands)) < _SMALL:
            self.bounds[result] = sum(map(self.bound, node.operands))
            return result
        require(function in ("add", "subtract", "multiply"))
        a, b = (ir.size_of(operand).substitute(self.formulas) for operand in node.operands)
        if function == "multiply":
            self.ends(a * b)  # The product must be affine too.
        pairs = zip(self.ends(a), self.ends(b), strict=True)
        self.arithmetic.update(((function, *pair), None) for pair in pairs)
        return result

    def branch(self, node: Node, stores: Stores, taken: Operand) -> list[Operand]:
        """Run both arms, and select. `taken` is the condition under which this code is reached."""
        selector, arms = self.renaming.operand(node.operands[0]), [dict(stores), dict(stores)]
        require(selector.dtype == BOOL)
        paths = selector, self.logic("invert", selector)
        yields = [
            self.region(region, arm, self.logic("bitwise_and", taken, path))
            for region, arm, path in zip(node.regions, arms, paths, strict=True)
        ]

        def choose(a: Operand, b: Operand) -> Operand:
            chosen = a if a is b else self.op(ops.Select(), a.type, selector, a, b)
            if a.dtype.kind == "i" and not a.shape:
                self.bounds[chosen] = max(self.bound(a), self.bound(b))
            return chosen

        for key in arms[0] | arms[1]:
            require(self.may_rewrite or all(key in arm for arm in arms))
            stores[key] = choose(*(self.load(arm, *key) for arm in arms))
        return list(map(choose, *yields))

    def region(self, region: ir.Region, stores: Stores, taken: Operand) -> Sequence[Operand]:
        for old in region.nodes:
            self.builder.location = old.location
            if isinstance(old.op, ops.Branch):
                values = self.branch(old, stores, taken)
            else:
                values = self.node(self.renaming.node(old), stores, taken)
            self.renaming.bind_all(old.results, values)
        return self.renaming.operands(region.results)

    def node(self, node: Node, stores: Stores, taken: Operand) -> list[Operand]:
        op, operands = node.op, node.operands
        if isinstance(op, ops.Update):
            index = self.element(node, taken)
            self.keep_apart(stores, operands[0], index)
            stores[operands[0], index] = operands[1]
            return [operands[0]]
        require(not any(result.shape for result in node.results))
        if isinstance(op, ops.View):
            self.read.add(operands[0])
            return [self.load(stores, operands[0], self.element(node, taken))]
        if isinstance(op, ops.CheckIndex):
            self.within((ir.size_of(operands[0]),), node.sizes)
            return [operands[0]]
        if isinstance(op, ops.Check):
            holds = operands[0]
            if holds in self.inside or holds == FALSE:
                # A check that varies becomes a reduction, which tells if all iterations passed.
                self.checks.append(self.logic("bitwise_or", self.logic("invert", taken), holds))
            else:
                self.conditions.append(holds)
            return []
        if isinstance(op, ops.Checked):
            return [self.checked(node, op.function)]
        require(isinstance(op, ops.Elementwise | ops.SizeOf))
        if isinstance(op, ops.SizeOf):
            size = node.sizes[0].substitute(self.formulas)
            if size.constant is not None:
                return [Const(size.constant, node.result.dtype)]
            result = self.emit(node.replace(sizes=[size]))
            assert isinstance(result, Var)
            self.formulas[result] = size
            if len(size.terms) <= 2 and isinstance(rest := (size - size.offset).atom, Var):
                self.bounds[result] = self.bound(rest) + abs(size.offset)
            return [result]
        result = self.emit(node)
        if isinstance(op, ops.Convert) and operands[0].dtype.kind in "biu":
            self.bounds[result] = 1 << 8 * operands[0].dtype.itemsize
        return [result]

    def build(self, loop: Node, plan: Plan) -> Node:
        stores = Stores()
        kinds = {k: how.ufunc for k, how in plan.reductions.items()}
        require({LAST, FOLLOWER}.isdisjoint(kinds.values()))
        require(not any(self.edge.params[k].shape for k in kinds))
        # With the identity in place of a scalar carry, the body yields one iteration's own term.
        for k, (initial, param, _, _) in enumerate(self.edge.carries):
            start = initial if param.shape else ops.identity(kinds[k], param.dtype)
            if kinds.get(k) == "add" and ir.is_inexact(param):
                start = ops.negative_zero(param.dtype)  # Adding 0.0 would change a -0.0.
            self.renaming.bind(param, start)
        yields = self.region(loop.body, stores, TRUE)
        outputs = []
        for (array, index), value in stores.items():
            window = as_window(index, [self.counter])
            outputs.append(ops.Output(ops.INTO, value, Var(array.type), array, window))
        for k, kind in kinds.items():
            require(not plan.reductions[k].check or self.bound(yields[k]) < _SMALL)
            self.totals[k] = Var(yields[k].type)
            outputs.append(ops.Output(kind, yields[k], self.totals[k]))
        if self.checks:
            self.passed = passed = Var(Type(BOOL))
            every = reduce(partial(self.logic, "bitwise_and"), self.checks)
            outputs.append(ops.Output("bitwise_and", every, passed))

        needed, nodes = {output.value for output in outputs}, []
        for node in reversed(self.builder.block.nodes):
            if node.result in needed:
                needed |= node.uses
                nodes.append(node)
        require(outputs and len(nodes) <= _MAX_NODES and len(stores) <= _MAX_STORES)
        # After a failed check the loop runs again, and must find the inputs as they were.
        require(not self.checks or self.read.isdisjoint(array for array, _ in stores))
        self.signs |= {self.count - MIN_COUNT, _MAX_COUNT - self.count}
        require(all((size.constant or 0) >= 0 for size in self.signs))
        self.signs = {size for size in self.signs if size.constant is None}
        return ops.kernel_node(
            (self.count,), [self.counter], nodes[::-1], outputs, (0,), loop.location
        )


def as_kernel(loop: Node, plan: Plan, may_rewrite: bool) -> KernelLoop | None:
    """If it `may_rewrite`, an element that a branch leaves alone may get its own value again."""
    try:
        return KernelLoop(loop, plan, may_rewrite)
    except Unfit:
        return None
