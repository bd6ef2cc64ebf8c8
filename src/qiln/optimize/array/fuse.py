"""Turns array expressions into kernels, so that their temporaries never exist.

    %1: f64[%n] = sin %x
    %2: f64[%n] = multiply %1, %x
    %3: f64 = reduce<function='add', axes=(0,)> %2

becomes

    %3: f64 = kernel<outputs=('add',), axes=(0,)> [%n]
      (%i: i64) {
        %0: f64 = view %x[%i]
        %1: f64 = sin %0
        %2: f64 = multiply %1, %0
        yield %2
      }

Each reduction and array update starts a kernel, and pulls in the expression that feeds it. A value
gets a kernel of its own when something needs it in memory, when pulling it in would repeat costly
work, or when that would move a read past a write to its source.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Set
from dataclasses import replace

from qiln import analysis, ir, ops
from qiln.analysis import uncast
from qiln.ir import Builder, Node, Operand, Program, Region, Shape, Size, Var, identity_index
from qiln.optimize.array.merge_kernels import merge_kernels
from qiln.optimize.array.old_values import copy_old_values
from qiln.optimize.core import may_write_shared, snapshot_loads

_CHEAP = 3
"""Work per element, loads included, that is better repeated than stored and loaded again."""
_OVERLAPPED = 8
"""The work that a stencil may repeat for each element. It overlaps with the wait for memory."""
_MAX_REPEATS = 32
_MAX_DEPTH = 80
_MAX_READS = 2000
"""These three limit the size of a kernel, and the time that it takes to decide on one."""

_ROOTS = (ops.Reduce, ops.Position, ops.Update)

Demand = tuple[int, Shape | None]
"""The kernel that reads a value, by the number of its root node, and the index that it reads."""


def fuse(program: Program) -> Program:
    program = snapshot_loads(program, ops.Copy())
    exposed = analysis.exposed_arrays(program)
    program = copy_old_values(program, exposed)
    body = _fuse_region(program.body, analysis.loaded_arrays(program), exposed)
    return replace(program, body=body)


def _fuse_region(region: Region, loaded: Set[Operand], exposed: Set[Var]) -> Region:
    fusion = _Fusion(region, loaded, exposed)
    nodes = [new for k, node in enumerate(region.nodes) for new in fusion.replacement(k, node)]
    return Region(region.params, merge_kernels(nodes, loaded, exposed), region.results)


def _read(inner: Shape | None, index: Shape | None, domain: Shape) -> Shape | None:
    """Where a kernel reads an operand of the value that it reads at `index`."""
    if inner is None or index is None:
        return None
    return ir.within_domain(ir.compose(inner, index), identity_index(len(domain)), domain)


class _Fusion:
    """Decides, for one region, which array expressions are stored and which are inlined."""

    def __init__(self, region: Region, loaded: Set[Operand], exposed: Set[Var]) -> None:
        self.nodes, self.loaded, self.exposed = region.nodes, loaded, exposed
        self.expressions: dict[Operand, Node] = {}
        self.owners = analysis.alias_owners(self.nodes)
        self.weights: dict[Operand, int] = {}
        """The work per element of each expression, with all of its operands inlined."""
        self.views = Counter(n.operands[0] for n in self.nodes if isinstance(n.op, ops.View))
        self.sources: dict[Operand, frozenset[Operand]] = {}
        """The arrays that each expression reads, of those that some node writes."""
        self.writes: dict[Operand, list[int]] = defaultdict(list)
        """The numbers of the nodes that may write each array."""
        self.stored: set[Operand] = set(region.results)
        self.staged: set[int] = set()
        """The updates that must copy what they read before they write."""
        self.demands: dict[Operand, set[Demand]] = defaultdict(set)
        self.depths: dict[Operand, int] = defaultdict(int)
        self.domains: dict[int, Shape] = {}
        """The domain of each root, which is a node that becomes a kernel."""
        self.survey()
        # Backwards, so that all of a value's readers are known by the time that it is decided.
        for number in reversed(range(len(self.nodes))):
            self.decide(number, self.nodes[number])

    def owner(self, array: Operand) -> Operand:
        return self.owners.get(array, array)

    def survey(self) -> None:
        """Find the writes, and the weight and the sources of each expression."""
        for number, node in enumerate(self.nodes):
            for array in analysis.overwritten(node):
                self.writes[self.owner(array)].append(number)
        if self.loaded and (shared := [k for k, n in enumerate(self.nodes) if may_write_shared(n)]):
            # Any two shared arrays may overlap, so each such write is one to every loaded array.
            for array in self.loaded & {o for node in self.nodes for o in node.operands}:
                self.writes[array] += shared
        for node in self.nodes:
            if isinstance(node.op, ops.Fusible) and node.result.shape:
                arrays = {operand for operand in node.operands if operand.shape}
                self.expressions[node.result] = node
                weight = node.op.cost(node) + sum(self.weights.get(a, 1) for a in arrays)
                self.weights[node.result] = min(weight, _CHEAP + 1)
                written = frozenset(filter(self.writes.__contains__, map(self.owner, arrays)))
                sources = written.union(*(self.sources.get(a, ()) for a in arrays))
                if len(sources) > _MAX_DEPTH and not isinstance(node.op, ops.View):
                    self.stored.add(node.result)
                    sources = frozenset()
                self.sources[node.result] = sources

    def decide(self, number: int, node: Node) -> None:
        op = node.op
        is_streamed = isinstance(op, _ROOTS) and node.operands[-1].shape
        # A store's kernel comes just before it, so the back end can write to the shared array.
        if is_streamed or (isinstance(op, ops.Store) and self.is_computed(node.operands[-1])):
            # The node is a root, which takes its last operand one element at a time.
            value = node.operands[-1]
            self.domains[number] = value.shape
            self.demands[value].add((number, identity_index(len(value.shape))))
            if isinstance(op, ops.Update):
                self.stored.add(node.operands[0])
                if self.conflicts(node):
                    self.staged.add(number)
        elif isinstance(op, ops.Fusible) and node.result.shape:
            self.decide_expression(number, node, op)
        else:
            self.stored |= node.uses

    def is_computed(self, value: Operand) -> bool:
        """Whether it is an array expression, other than a view of what is in memory anyway."""
        while value in self.expressions and analysis.is_alias(self.expressions[value]):
            value = self.expressions[value].operands[0]
        return value in self.expressions

    def decide_expression(self, number: int, node: Node, op: ops.Fusible) -> None:
        result = node.result
        demands, depth = self.demands[result], self.depths[result] + 1
        if isinstance(op, ops.View):
            # A view never gets a kernel. If it is needed in memory, so is its source.
            if result in self.stored:
                self.stored.add(node.operands[0])
        elif result in self.stored or depth > _MAX_DEPTH or self.must_store(number, result):
            self.stored.add(result)
            self.domains[number] = result.shape
            demands, depth = {(number, identity_index(len(result.shape)))}, 0
        for k, operand in enumerate(node.operands):
            if operand in self.expressions:
                inner = op.reads(node, k)
                self.depths[operand] = max(self.depths[operand], depth)
                # Each kernel that reads this value also reads its operands.
                self.demands[operand].update(
                    (root, _read(inner, index, self.domains[root])) for root, index in demands
                )

    def must_store(self, number: int, value: Var) -> bool:
        demands = self.demands[value]
        # Inlining moves the reads down to the last kernel, which must not be past a write.
        last = max((root for root, _ in demands), default=number)
        if any(number < at < last for source in self.sources[value] for at in self.writes[source]):
            return True
        if self.weights[value] <= _CHEAP:
            return len(demands) > (2 * _CHEAP if self.weights[value] == _CHEAP else _MAX_REPEATS)
        if any(self.repeats(*demand) for demand in demands):
            return True
        if len(demands) < 2 or len({root for root, _ in demands}) > 1:
            return len(demands) > 1
        return not self.is_light(value, _OVERLAPPED // (len(demands) - 1))

    def is_light(self, value: Operand, budget: int) -> bool:
        """Whether an element costs no more than this, if the earlier stencil stages are stored."""
        todo, seen = [value], {value}
        while todo and budget >= 0:
            node = self.expressions.get(todo.pop())
            if node is None or (isinstance(node.op, ops.View) and self.is_stage(node.operands[0])):
                budget -= 1
                continue
            assert isinstance(node.op, ops.Fusible)
            budget -= node.op.cost(node)
            todo += (operand for operand in node.operands if operand.shape and operand not in seen)
            seen.update(node.operands)
        return budget >= 0

    def is_stage(self, array: Operand) -> bool:
        """Whether it is in memory, or is likely to be, since it is costly and has several views."""
        return array not in self.expressions or (
            self.views[array] > 1 and self.weights[array] > _CHEAP
        )

    def repeats(self, root: int, index: Shape | None) -> bool:
        """Whether a kernel reads the same element at several positions."""
        if index is None:
            return True
        used = analysis.leaves_of(index)
        return any(
            size != 1 and ir.axis(k) not in used for k, size in enumerate(self.domains[root])
        )

    def conflicts(self, update: Node) -> bool:
        """Whether the update's value reads elements that the update may already have replaced."""
        base, value = uncast(update.operands[0], self.expressions), update.operands[1]
        rank = len(value.shape)
        todo: list[tuple[Operand, Shape | None]] = [(value, identity_index(rank))]
        seen = set(todo)
        while todo and len(seen) < _MAX_READS:
            operand, index = todo.pop()
            if uncast(operand, self.expressions) is base:
                if index is None or analysis.may_conflict(index, update.sizes, rank):
                    return True
            elif base not in self.sources.get(operand, ()):
                continue
            elif operand not in self.stored:
                node = self.expressions[operand]
                assert isinstance(node.op, ops.Fusible)
                for k, source in enumerate(node.operands):
                    read = source, _read(node.op.reads(node, k), index, value.shape)
                    if read not in seen:
                        seen.add(read)
                        todo.append(read)
            elif analysis.is_alias(self.expressions[operand]):
                return True  # A stored view still shows the base's own memory.
        # If the search was cut short, assume the worst.
        return bool(todo)

    def replacement(self, number: int, node: Node) -> list[Node]:
        """The nodes that take the place of one. An inlined expression leaves none."""
        if isinstance(node.op, ops.Loop | ops.Branch | ops.Recursion):
            regions = [_fuse_region(r, self.loaded, self.exposed) for r in node.regions]
            return [node.replace(regions=regions)]
        if number not in self.domains:
            is_inlined = any(r in self.expressions and r not in self.stored for r in node.results)
            return [] if is_inlined else [node]
        if isinstance(node.op, ops.Reduce | ops.Position):
            return [self.kernel(node, node.operands[0], node.op.function, node.result)]
        if isinstance(node.op, ops.Store):
            (shared, value), computed = node.operands, Var(node.operands[1].type)
            kernel = self.kernel(node, value, ops.NEW, computed)
            return [kernel, node.replace(operands=[shared, computed])]
        if not isinstance(node.op, ops.Update):
            return [self.kernel(node, node.result, ops.NEW, node.result)]
        value = node.operands[1]
        in_place = self.kernel(node, value, ops.INTO, node.result)
        if number not in self.staged:
            return [in_place]
        # The update conflicts with its own reads. Try the cheapest way around that first.
        if parts := self.with_lines_copied(in_place):
            return parts
        may_move = node.result not in self.exposed
        if may_move and ops.is_whole(node.sizes, value.shape, node.result.shape):
            return [self.kernel(node, value, ops.NEW, node.result)]
        staging = Var(value.type)
        return [
            self.kernel(node, value, ops.NEW, staging),
            self.kernel(node, staging, ops.INTO, node.result),
        ]

    def with_lines_copied(self, kernel: Node) -> list[Node]:
        """The update in place, after copies of the rows, columns and elements that it overwrites.

        The result is empty if a conflicting read covers the whole domain.
        """
        (target,), body, before, nodes = kernel.operands, kernel.body, [], []
        edge, inside = ops.boundary(kernel), body.defines
        domain = dict(zip(edge.indices, edge.extents, strict=True))
        for load in body.nodes:
            source = load.operands[0] if isinstance(load.op, ops.View) else None
            if source and source is not target and self.owner(source) is self.owner(target):
                return []
            if source is target and analysis.load_conflicts(kernel, load):
                line = [index for index in domain if index in load.uses]
                if len(line) == len(domain) or load.uses & inside != {*line}:
                    return []
                if not line:
                    before.append(load)
                    continue
                copy = Var(ir.Type(target.dtype, tuple(domain[p] for p in line)))
                output = ops.Output(ops.NEW, load.result, copy)
                made = ops.kernel_node(copy.shape, line, [load], [output], (), kernel.location)
                before.append(made.replace(regions=[ir.Cloning().region(made.body)]))
                load = load.replace(operands=[copy], sizes=list(map(Size.of, line)))
            nodes.append(load)
        return [*before, kernel.replace(regions=[Region(body.params, nodes, body.results)])]

    def kernel(self, node: Node, value: Operand, kind: str, result: Var) -> Node:
        position = [Var(ir.INDEX, "i") for _ in value.shape]
        body = _Body(self, node, tuple(map(Size.of, position)), value.shape)
        element = body.at(value, body.position)
        output = ops.Output(kind, element, result)
        if kind == ops.INTO:
            output = replace(output, target=node.operands[0], index=node.sizes)
        axes = node.op.axes if isinstance(node.op, ops.Reduce | ops.Position) else ()
        nodes = body.builder.block.nodes
        return ops.kernel_node(value.shape, position, nodes, [output], axes, node.location)


class _Body:
    """Builds one kernel's scalar region, with the interface `ops.Elements` that rules use."""

    def __init__(self, fusion: _Fusion, root: Node, position: Shape, domain: Shape) -> None:
        self.fusion = fusion
        self.root, self.position, self.domain = root, position, domain
        self.builder = Builder(root.location)
        self.elements: dict[tuple[Operand, Shape], Operand] = {}

    def at(self, operand: Operand, position: Shape) -> Operand:
        if not operand.shape:
            return operand
        position = ir.within_domain(position, self.position, self.domain)
        if (operand, position) not in self.elements:
            self.elements[operand, position] = self.compute(operand, position)
        return self.elements[operand, position]

    def compute(self, operand: Operand, position: Shape) -> Operand:
        fusion = self.fusion
        if isinstance(self.root.op, ops.Update):
            # Read the base itself. A use of one of its casts would keep it from being overwritten.
            base = self.root.operands[0]
            if uncast(operand, fusion.expressions) is uncast(base, fusion.expressions):
                return ops.view(self.builder, base, position)
        node = fusion.expressions.get(operand)
        stored = operand in fusion.stored and node is not self.root
        if node is None or (stored and not analysis.is_alias(node)):
            return ops.view(self.builder, operand, position)
        assert isinstance(node.op, ops.Fusible)
        outer, self.builder.location = self.builder.location, node.location
        element = node.op.element(self, node, position)
        self.builder.location = outer
        return element
