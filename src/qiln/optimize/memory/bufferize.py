"""Decides who owns each array's memory, so that updates happen in place and nothing leaks.

An array is *counted* if it holds a reference to its buffer, and *borrowed* otherwise. An update, a
loop and a `yield` consume a counted array. At its last use an array is simply handed over, and
otherwise this pass first adds a `share` or a `clone`. A counted array that nothing consumes gets a
`release` after its last use, where a use of one of its views counts.

An update needs the only reference. Where that is not known statically, `own` tests the count at run
time. A loop takes ownership of the carries that it writes once, before it starts:

    %1: f64[%n] = clone %x
    %2: f64[%n] = for [%n] %1
      (%i: i64, %a: f64[%n]) {
        %3: f64[%n] = update %a[%i], f64(0.0)
        yield %3
      }

Python objects are counted like arrays. A loaded array is borrowed from Python's ndarray, as a
view is from its source. It is always cloned and never shared, since Python may write to it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from qiln import analysis, ops
from qiln.analysis import updates_in_place
from qiln.ir import NOWHERE, Location, Node, Op, Operand, Program, Region, Renaming, Var, is_object
from qiln.optimize.core import snapshot_loads


def bufferize(program: Program) -> Program:
    program = snapshot_loads(program, ops.Clone())
    body = program.body
    ownership = _Ownership(program)
    # The caller hands over the arguments that the program writes.
    donated = [body.params[k] for k in program.written if body.params[k].shape]
    ownership.exclusive.update(donated)
    return replace(program, body=ownership.region(body, donated, ()))


def _find_written(region: Region, written: set[Operand]) -> None:
    """Add the values whose memory some later update would like to reuse."""
    for node in reversed(region.nodes):
        written.update(target for target, _ in analysis.targets(node))
        if analysis.is_alias(node) and node.result in written:
            written.add(node.operands[0])
        elif isinstance(node.op, ops.Branch):
            edge = ops.boundary(node)
            written.update([value for value, result in edge.crossings() if result in written])
            for arm in node.regions:
                _find_written(arm, written)
        elif isinstance(node.op, ops.Loop | ops.Recursion):
            if isinstance(node.op, ops.Loop) and node.op.blocks:
                written.update(param for param in node.body.params if param.shape)
            _find_written(node.body, written)
            written.update(c.initial for c in ops.boundary(node).carries if c.param in written)


class _Ownership:
    """What is known about the arrays of the whole program."""

    def __init__(self, program: Program) -> None:
        self.owners: dict[Operand, Var] = {}
        """For each borrowed view or load, the array or object that holds its memory."""
        self.exclusive: set[Operand] = set()
        """The counted arrays that are known to hold the only reference."""
        self.strided: set[Operand] = set(analysis.strided_values(program))
        self.scattered: set[Operand] = {program.body.params[k] for k in program.strided}
        """Borrowed arrays that are not C-ordered. No other node may take over their layout."""
        self.scattered -= self.strided
        self.rows: set[Operand] = set()
        """Views of lower rank. Sharing one would make the next write copy all of its owner."""
        self.written: set[Operand] = set()
        _find_written(program.body, self.written)
        for node in program.body.walk():
            if analysis.is_alias(node):
                self.add_alias(node)
            elif isinstance(node.op, ops.Load) and node.result.shape:
                self.owners[node.result] = self.owner(node.operands[0])
                if node.op.strided:
                    self.scattered.add(node.result)
        loaded = {alias for alias, owner in self.owners.items() if is_object(owner)}
        self.always_cloned = self.scattered | self.rows | loaded
        """The borrowed arrays that are cloned where another would be shared."""

    def add_alias(self, node: Node) -> None:
        (source,), result = node.operands, node.result
        if isinstance(node.op, ops.Reshape) and not self.is_dense(source):
            return  # It will be a reshape of a clone.
        self.owners[result] = self.owner(source)
        drops_axes = isinstance(node.op, ops.View) and len(result.shape) < len(source.shape)
        if drops_axes or source in self.rows:
            self.rows.add(result)
        passes_on = result in self.strided
        if not passes_on and not (self.is_dense(source) and analysis.keeps_order(node)):
            self.scattered.add(result)

    def owner(self, array: Operand) -> Var:
        assert isinstance(array, Var)
        return self.owners.get(array, array)

    def is_dense(self, array: Operand) -> bool:
        return array not in self.scattered and array not in self.strided

    def arrays(self, operands: Iterable[Operand]) -> set[Var]:
        """The owners of the arrays and objects among `operands`."""
        return {self.owner(operand) for operand in operands if analysis.is_counted(operand)}

    def region(self, region: Region, held: Sequence[Var], exclusive: Collection[int]) -> Region:
        """Rewrite a region that starts with the counted arrays in `held`.

        What it yields at the `exclusive` positions must hold the only reference.
        """
        walk = _Walk(self, region, held)
        for number, node in enumerate(region.nodes):
            walk.visit(number, node)
        results = walk.hand_over(len(region.nodes), region.results, exclusive, frozenset())
        walk.release_dead(len(region.nodes))
        return Region(region.params, walk.nodes, results)


class _Walk:
    """The state of one region's rewriting: which counted arrays are still held."""

    def __init__(self, ownership: _Ownership, region: Region, held: Sequence[Var]) -> None:
        self.ownership = ownership
        self.nodes: list[Node] = []
        self.held = dict.fromkeys(held)
        self.location: Location = region.nodes[0].location if region.nodes else NOWHERE
        self.last_use: dict[Var, int] = {}
        uses = [*(node.uses for node in region.nodes), region.results]
        for number, used in enumerate(uses):
            self.last_use.update(dict.fromkeys(ownership.arrays(used), number))
        self.release_dead(-1)

    def emit(self, op: Op, operand: Operand) -> Var:
        result = Var(operand.type)
        self.nodes.append(Node(op, [operand], [result], location=self.location))
        if isinstance(op, ops.Share):
            self.ownership.exclusive.discard(self.ownership.owner(operand))
        else:
            self.ownership.exclusive.add(result)
        return result

    def dies(self, array: Var, number: int) -> bool:
        """Whether the array is held here, and has no use after the node with this number."""
        return array in self.held and self.last_use.get(array, -1) <= number

    def release(self, array: Var) -> None:
        del self.held[array]
        self.nodes.append(Node(ops.Release(), [array], (), location=self.location))

    def release_dead(self, number: int) -> None:
        for array in [array for array in self.held if self.dies(array, number)]:
            self.release(array)

    def hand_over(
        self,
        number: int,
        operands: Sequence[Operand],
        exclusive: Collection[int],
        still_read: Collection[Var],
    ) -> list[Operand]:
        """Counted arrays for a node to consume, with the only reference at `exclusive` positions.

        The node also reads the arrays in `still_read`, so those must outlive it.
        """
        ownership, results = self.ownership, list(operands)
        # Aliases go first, so that their owner can still be handed over itself.
        order = [k for k, operand in enumerate(operands) if analysis.is_counted(operand)]
        order.sort(key=lambda k: (operands[k] not in ownership.owners, k in exclusive))
        # An array that is written on keeps its memory, in which its caller may see the writes
        # after an error. Any other name for it takes the copy.
        kept = {operands[k] for k in order if k in exclusive} & ownership.exclusive
        for step, k in enumerate(order):
            operand, owner = operands[k], ownership.owner(operands[k])
            needed = ownership.arrays(operands[j] for j in order[step + 1 :])
            last = self.dies(owner, number) and owner not in still_read and owner not in needed
            if last and operand is owner:
                # At its last use, the array itself is handed over.
                del self.held[owner]
            elif (
                operand in ownership.always_cloned
                or (k in exclusive and not last)
                or (owner in kept and self.dies(owner, number) and owner not in still_read)
            ):
                # If the array lives on, sharing it would only make `own` copy it.
                results[k] = self.emit(ops.Clone(), operand)
            else:
                results[k] = self.emit(ops.Share(), operand)
                if last:
                    self.release(owner)
        for k in order:
            if k in exclusive and results[k] not in ownership.exclusive:
                results[k] = self.emit(ops.Own(), results[k])
        return results

    def visit(self, number: int, node: Node) -> None:
        ownership, op = self.ownership, node.op
        self.location = node.location
        borrows = analysis.is_alias(node) or isinstance(op, ops.Constant | ops.Load)
        if isinstance(op, ops.Loop):
            node = self.loop(number, node)
        elif isinstance(op, ops.Branch):
            node = self.branch(number, node)
        elif isinstance(op, ops.Call):
            node = self.call(number, node)
        elif isinstance(op, ops.Reshape) and node.result not in ownership.owners:
            self.reshape_clone(number, node)
            return
        elif isinstance(op, ops.Copy) and is_object(node.result):
            node = node.replace(op=ops.Share())
        elif not borrows:
            node = self.update(number, self.in_c_order(node))
            ownership.exclusive.update(node.results)
        self.nodes.append(node)
        if not borrows:
            self.held.update(dict.fromkeys(filter(analysis.is_counted, node.results)))
        self.release_dead(number)

    def in_c_order(self, node: Node) -> Node:
        """Clone the strided operands of a simulator's routine, which takes no strides."""
        if not isinstance(node.op, ops.Routine):
            return node
        strided = (o for o in node.operands if not self.ownership.is_dense(o))
        clones = {operand: self.emit(ops.Clone(), operand) for operand in strided}
        self.held.update(dict.fromkeys(clones.values()))
        return node.replace(operands=[clones.get(operand, operand) for operand in node.operands])

    def reshape_clone(self, number: int, node: Node) -> None:
        """Only a C-ordered array can be reshaped, so reshape a clone. The result is counted."""
        clone = self.emit(ops.Clone(), node.operands[0])
        alias = Var(node.result.type)
        self.nodes.append(node.replace(operands=[clone], results=[alias]))
        self.nodes.append(Node(ops.Share(), [alias], node.results, location=self.location))
        self.held.update({clone: None, node.result: None})
        self.release_dead(number)

    def update(self, number: int, node: Node) -> Node:
        """Give a node the only reference to each array that it overwrites."""
        count = len(analysis.targets(node))
        if not count:
            return node
        ownership, targets = self.ownership, node.operands[:count]
        reads = {*node.operands[count:], *(v for region in node.regions for v in region.uses)}
        # A target that the node reads through an alias, or at other positions, must stay intact.
        intact = set()
        for target in targets:
            others = ownership.arrays(v for v in reads if v.shape and v is not target)
            if not updates_in_place(node, target) or ownership.owner(target) in others:
                intact.add(ownership.owner(target))
        new = self.hand_over(number, targets, range(count), intact)
        renaming = Renaming()
        for old, now in zip(targets, new, strict=True):
            if isinstance(old, Var) and ownership.owner(old) not in intact:
                renaming.bind(old, now)  # The old name may have been consumed.
        regions = [renaming.region(region) for region in node.regions]
        return node.replace(operands=[*new, *node.operands[count:]], regions=regions)

    def loop(self, number: int, node: Node) -> Node:
        ownership, body, carries = self.ownership, node.body, ops.boundary(node).params
        written = analysis.positions_in(carries, ownership.written)
        initial = self.hand_over(number, node.operands, written, ownership.arrays(body.uses))
        # The written carries are exclusive on entry and at each yield, so the body needs no test.
        ownership.exclusive.update(carries[k] for k in written)
        body = ownership.region(body, list(filter(analysis.is_counted, carries)), written)
        ownership.exclusive.update(node.results[k] for k in written)
        return node.replace(operands=initial, regions=[body])

    def call(self, number: int, node: Node) -> Node:
        """The function owns its arguments, and its caller the results."""
        ownership = self.ownership
        captured = ownership.arrays(var for region in node.regions for var in region.uses)
        arguments = self.hand_over(number, node.operands, (), captured)
        counted = list(filter(analysis.is_counted, ops.boundary(node).params))
        bodies = [ownership.region(body, counted, ()) for body in node.regions]
        return node.replace(operands=arguments, regions=bodies)

    def branch(self, number: int, node: Node) -> Node:
        ownership = self.ownership
        # The arrays that die in the branch move into each arm, which consumes or releases them.
        moved = [array for array in self.held if self.dies(array, number)]
        for array in moved:
            del self.held[array]
        arms = [ownership.region(region, moved, ()) for region in node.regions]
        for k, result in enumerate(node.results):
            if all(arm.results[k] in ownership.exclusive for arm in arms):
                ownership.exclusive.add(result)
        return node.replace(regions=arms)
