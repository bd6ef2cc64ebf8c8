"""Writes final measurements with the five that Catalyst runs: expval, var, probs, sample and state.

With shots, Catalyst draws anew for each measurement, and samples only in the computational basis.
So those that qiln takes from the same shots are computed from one sample of all the wires.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from qiln import ops
from qiln.exporters.mlir.legalize import bit_count
from qiln.exporters.mlir.lightning_gates import Gates, number
from qiln.exporters.mlir.quantum_dialect import EVERY_WIRE
from qiln.ir import (
    COMPLEX128,
    FLOAT64,
    INT64,
    ONE,
    ZERO,
    Node,
    Operand,
    Shape,
    Size,
    Type,
    identity_index,
    size_of,
)
from qiln.ops import Term, grouped

SAMPLED = ("sample", "counts")
_PAULIS = np.array([[[1, 0], [0, 1]], [[1, 0], [0, -1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]]])
"""By twice a wire's bit among the flips plus its bit among the signs."""
_DIGITS, _MAX_WIRES = 12, 10
_ROW, _COLUMN = identity_index(2)

Word = tuple[Term, Term]


def observed(node: Node) -> ops.Observe:
    assert isinstance(node.op, ops.Observe)
    return node.op


def mean(samples: Term) -> Term:
    return samples.astype(FLOAT64).sum(0) / samples.size(samples.shape[0])


def variance(samples: Term) -> Term:
    values = samples.astype(FLOAT64)
    return mean(values * values) - mean(values) * mean(values)


def _numbers(bits: Term) -> Term:
    """The basis state that has these bits, along the last axis."""
    *_, last = identity_index(len(bits.shape))
    places = bits.size(bits.shape[-1] - 1 - last, bits.shape)
    return bits.astype(INT64).left_shift(places).sum(len(bits.shape) - 1)


def _signs(bits: Term, mask: Term, weight: Term) -> Term:
    """For each shot, the weight, negated if an odd number of the mask's wires hold 1."""
    chosen = mask.right_shift(bits.size(_COLUMN, bits.shape))
    return bits.bitwise_and(chosen).sum(1).bitwise_and(1).equal(0).where(weight, -weight)


def _totals(places: Term, weights: Term, shape: Shape) -> Term:
    """For each place, the sum of the weights that have it."""
    builder = places.builder
    start, values = ops.zeros(builder, FLOAT64, shape), weights.operand
    values = values if values.shape else ops.full(builder, values, places.shape)
    return places.of(ops.scatter(builder, start, (_COLUMN,), values, [places.operand], "add"))


def _frequencies(bits: Term, shape: Shape) -> Term:
    return _totals(_numbers(bits), 1 / bits.size(bits.shape[0]).astype(FLOAT64), shape)


class Readout:
    """Emits the final measurements of a circuit. `shots` is None for the exact results."""

    def __init__(self, gates: Gates, shots: Size | None) -> None:
        self.gates, self.builder, self.shots = gates, gates.builder, shots
        self.count = size_of(gates.count)

    def results(self, requests: Sequence[Node]) -> list[Operand]:
        shared = self.shared_samples(requests) if self.shots is not None else {}
        results = []
        for node in requests:
            self.builder.location, op = node.location, observed(node)
            data = [self.gates.term(self.builder.folded(operand)) for operand in node.operands]
            if op.source == "value":
                found = self.of_value(op.kind, data[0], node.result.shape)
            elif self.shots is None or op.kind in ("state", "density_matrix"):
                found = self.exact(op, data, node.result.shape)
            else:
                found = self.sampled(op, data, node.result.shape, shared.get(node))
            results.append(found.cast(node.result.shape).operand)
        return results

    def observe(self, kind: str, source: str, data: Sequence[Term], shape: Shape = ()) -> Term:
        dtype = {"state": COMPLEX128, "sample": INT64}.get(kind, FLOAT64)
        operands = [each.operand for each in data]
        op = ops.Observe(kind, source)
        return self.gates.term(self.builder.emit(op, operands, Type(dtype, shape)))

    def of_all(self, kind: str) -> Term:
        count = self.gates.term(self.gates.count)
        length = size_of(self.builder.folded(count.like(1).left_shift(count).operand))
        shape = (self.shots or ONE, self.count) if kind == "sample" else (length,)
        return self.observe(kind, EVERY_WIRE, [count], shape)

    def of_value(self, kind: str, value: Term, shape: Shape) -> Term:
        """What the circuit has computed is the same for all the shots of one run."""
        if kind in SAMPLED:
            return value.repeated([0], shape)
        if kind == "probs":
            state = _numbers(value) if value.shape else value.astype(INT64)
            return value.size(_ROW, shape).equal(state).astype(FLOAT64)
        if kind == "var":
            return value.of(ops.zeros(self.builder, FLOAT64, shape))
        return value.astype(FLOAT64)

    def exact(self, op: ops.Observe, data: Sequence[Term], shape: Shape) -> Term:
        if op.kind == "state":
            return self.of_all("state")
        if op.kind == "density_matrix":
            return self.density_matrix(data[0], shape[0])
        if op.kind == "probs":
            return self.probabilities(data[0], shape[0])
        if op.source == "paulis":
            return self.of_sum(op.kind, *data)
        first, wires = data
        if op.source == "projector":
            length = self.builder.folded(
                wires.like(1).left_shift(wires.size(wires.shape[0])).operand
            )
            place = size_of(_numbers(first).operand)
            chance = self.probabilities(wires, size_of(length)).view([place], ())
            return chance if op.kind == "expval" else chance - chance * chance
        if count := wires.shape[0].constant:
            return self.observe(op.kind, op.source, [first.cast((Size.of(1 << count),) * 2), wires])
        matrix = first.cast(first.shape[:1] * 2)
        product = self.density_matrix(wires, first.shape[0]) @ matrix
        value = product.view((_ROW, _ROW), first.shape[:1]).sum(0).real
        return value if op.kind == "expval" else (product.T * matrix).sum(0, 1).real - value * value

    def of_sum(self, kind: str, weights: Term, flips: Term, signs: Term) -> Term:
        """Catalyst's observables cannot pass through loops, so run-time words go one by one."""
        known = all(self.builder.known(mask.operand) is not None for mask in (flips, signs))
        if known and all(each.shape[0].constant for each in (weights, flips, signs)):
            return self.observe(kind, "paulis", [weights, flips, signs])

        def total(term: Callable[[Term, Term, Term], Term]) -> Term:
            return weights.size(weights.shape[0]).total_of(
                lambda k: term(
                    *(a.view([size_of(k.operand)], ()) for a in (weights, flips, signs))
                ),
                Type(FLOAT64),
            )

        def product(weight: Term, x: Term, z: Term, factor: Term, u: Term, v: Term) -> Term:
            # A product of two words is a power of i times a third. The odd powers cancel in pairs.
            word = x.bitwise_xor(u), z.bitwise_xor(v)
            ys = [bit_count(a.bitwise_and(b)) for a, b in ((x, z), (u, v), (z, u), word)]
            turns = (ys[0] + ys[1] + 2 * ys[2] + 3 * ys[3]).bitwise_and(3)
            return (
                weight * factor * (1 - turns) * turns.bitwise_and(1).equal(0) * self.of_word(*word)
            )

        value = total(lambda weight, x, z: weight * self.of_word(x, z))
        if kind == "expval":
            return value
        return total(lambda *term: total(partial(product, *term))) - value * value

    def of_word(self, flips: Term, signs: Term) -> Term:
        mask = flips.bitwise_or(signs)

        def measured() -> Term:
            self.gates.rotate(flips, signs)
            with self.gates.parity(mask) as target:
                chances = self.probabilities(mask.of(target).repeated([0], (ONE,)), Size.of(2))
            self.gates.rotate(flips, signs, back=True)
            return chances.view([ZERO], ()) - chances.view([ONE], ())

        return mask.equal(0).choose(lambda: mask.like(1).astype(FLOAT64), measured)

    def probabilities(self, wires: Term, length: Size) -> Term:
        if wires.shape[0].constant:
            return self.observe("probs", "wires", [wires], (length,))
        every = self.of_all("probs")
        shape = (*every.shape, *wires.shape)
        places = (wires.size(self.count - 1) - wires).repeated([0], shape)
        bits = wires.size(_ROW, shape).right_shift(places).bitwise_and(1)
        return _totals(_numbers(bits), every, (length,))

    def density_matrix(self, wires: Term, length: Size) -> Term:
        state, table = self.of_all("state"), (length, *wires.shape)
        places = wires.size(self.count - 1) - wires
        bits = wires.size(_ROW, table).right_shift(wires.size(table[1] - 1 - _COLUMN, table))
        offsets = bits.bitwise_and(1).left_shift(places.repeated([0], table)).sum(1)
        # Row `a` has the amplitudes in which the wires hold `a`, each where they would hold 0.
        shape = (length, *state.shape)
        index = wires.size(_COLUMN, shape)
        moved = index.bitwise_or(offsets.repeated([1], shape)).operand
        amplitudes = ops.gather(self.builder, state.operand, identity_index(3)[2:], [moved])
        is_clear = index.bitwise_and(wires.like(1).left_shift(places).sum(0)).equal(0)
        rows = is_clear.where(state.of(amplitudes), 0)
        return rows @ rows.H

    # With shots

    def word(self, node: Node) -> Word | None:
        """The masks of the basis that it is measured in, if that is X, Y or Z on each wire."""
        op, term = observed(node), self.gates.term
        if op.source in ("wires", "projector") and op.kind not in ("state", "density_matrix"):
            return term(number(0)), self.gates.mask(node.operands[-1:])
        if op.source == "paulis" and node.operands[0].shape == (ONE,):
            flips, signs = (term(mask).view([ZERO], ()) for mask in node.operands[1:])
            return flips, signs
        return None

    def draw(self, flips: Term, signs: Term) -> Term:
        self.gates.rotate(flips, signs)
        bits = self.of_all("sample")
        self.gates.rotate(flips, signs, back=True)
        return bits

    def draw_groups(self, flips: Any, signs: Any) -> tuple[Any, list[Term]]:
        """The group of each of these known words, and the bits of each group."""
        groups, *bases = grouped(flips, signs)
        term = self.gates.term
        return groups, [
            self.draw(term(number(x)), term(number(z))) for x, z in zip(*bases, strict=True)
        ]

    def mean_of_sum(self, weights: Term, flips: Term, signs: Term) -> Term:
        """Catalyst would give each word shots of its own, which only run-time words get here."""
        xs, zs = (self.builder.known(mask.operand) for mask in (flips, signs))
        if xs is None or zs is None or len(grouped(xs, zs)[1]) == len(xs):
            return self.of_sum("expval", weights, flips, signs)
        groups, draws = self.draw_groups(xs, zs)
        means = (
            mean(_signs(draws[group], flips.of(number(mask)), weights.view([Size.of(k)], ())))
            for k, (group, mask) in enumerate(zip(groups, xs | zs, strict=True))
        )
        return reduce(Term.__add__, means)

    def shared_samples(self, requests: Sequence[Node]) -> dict[Node, Term]:
        """Bits for each that has a word, grouped as qiln does if the words are known now.

        Otherwise only the first that agree on every wire's basis share them.
        """
        words = {node: word for node in requests if (word := self.word(node))}
        if len(words) == 1:
            op, wires = observed(node := next(iter(words))), node.operands[-1]
            is_direct = op.kind == "expval" if op.source == "paulis" else op.source == "wires"
            if is_direct and wires.shape[0].constant:
                return {}
        plain = [node for node in words if observed(node).source != "paulis"]
        if plain:
            used = reduce(lambda a, b: a.bitwise_or(b), (words[node][1] for node in plain))
            words = {node: word for node, word in words.items() if node not in plain}
            words |= dict.fromkeys(plain, (self.gates.term(number(0)), used))
        masks = [[self.builder.known(mask.operand) for mask in word] for word in words.values()]
        if words and not any(mask is None for word in masks for mask in word):
            groups, draws = self.draw_groups(*np.array(masks).T)
            return {node: draws[group] for node, group in zip(words, groups, strict=True)}
        flips = signs = self.gates.term(number(0))
        agreement = {}
        for node in dict.fromkeys([*plain, *words]):
            x, z = words[node]
            differs = x.bitwise_xor(flips).bitwise_or(z.bitwise_xor(signs))
            both = x.bitwise_or(z).bitwise_and(flips.bitwise_or(signs))
            agrees = agreement[node] = differs.bitwise_and(both).equal(0)
            flips, signs = (
                flips.bitwise_or(agrees.where(x, 0)),
                signs.bitwise_or(agrees.where(z, 0)),
            )
        shared = self.draw(flips, signs) if words else flips

        def bits(node: Node) -> Term:
            agrees = agreement[node].of(self.builder.folded(agreement[node].operand))
            if agrees.constant is None:
                return agrees.choose(lambda: shared, lambda: self.draw(*words[node]))
            return shared if agrees.constant else self.draw(*words[node])

        return {node: bits(node) for node in words}

    def columns(self, bits: Term, wires: Term) -> Term:
        places = wires.repeated([0], (bits.shape[0], *wires.shape)).operand
        return bits.of(ops.gather(self.builder, bits.operand, identity_index(3)[::2], [places]))

    def sampled(
        self, op: ops.Observe, data: Sequence[Term], shape: Shape, bits: Term | None
    ) -> Term:
        if op.source == "wires":
            if bits is None:
                return self.observe(
                    "probs" if op.kind == "probs" else "sample", "wires", data, shape
                )
            bits = self.columns(bits, data[0])
            return _frequencies(bits, shape) if op.kind == "probs" else bits
        if bits is None and op.kind == "expval" and op.source == "paulis":
            return self.mean_of_sum(*data)
        if bits is None:
            samples = self.eigenvalues(op, data)
        elif op.source == "projector":
            found = _numbers(self.columns(bits, data[1]))
            samples = found.equal(_numbers(data[0])).astype(FLOAT64)
        else:
            weight, flips, signs = (each.view([ZERO], ()) for each in data)
            samples = _signs(bits, flips.bitwise_or(signs), weight)
        return (
            samples if op.kind in SAMPLED else (mean if op.kind == "expval" else variance)(samples)
        )

    def eigenvalues(self, op: ops.Observe, data: Sequence[Term]) -> Term:
        """Samples of an observable that must be diagonalised, which Catalyst cannot do."""
        builder = self.builder
        known = [builder.known(each.operand) for each in data[: 3 if op.source == "paulis" else 1]]
        if any(each is None for each in known):
            builder.refuse(
                f"with shots, the op observe ({op.kind}) needs the eigenvectors of its observable, "
                "which must then be a constant. Measure Pauli words one by one"
            )
        matrix, wires = (known[0], data[1]) if op.source == "matrix" else self.matrix_of(*known)
        values, vectors = np.linalg.eigh(matrix)
        change = ops.Parts([ops.constant(builder, vectors)], [wires.operand], (), ())
        self.gates.gate(ops.Gate("QubitUnitary", 1, inverse=True), change)
        found = _numbers(self.columns(self.of_all("sample"), wires))
        self.gates.gate(ops.Gate("QubitUnitary", 1), change)
        table = ops.constant(builder, np.round(values, _DIGITS) + 0.0)
        return found.of(ops.gather(builder, table, (_COLUMN,), [found.operand]))

    def matrix_of(self, weights: Any, flips: Any, signs: Any) -> tuple[Any, Term]:
        used = int(np.bitwise_or.reduce(flips | signs)) or 1
        wires = [k for k in range(used.bit_length()) if used >> k & 1]
        if len(wires) > _MAX_WIRES:
            self.builder.refuse(
                f"with shots, the op observe needs the eigenvectors of a sum on {len(wires)} "
                f"wires, and takes at most {_MAX_WIRES}. Measure Pauli words one by one"
            )
        matrix = np.zeros((1 << len(wires),) * 2, COMPLEX128)
        for weight, x, z in zip(weights, flips, signs, strict=True):
            matrix += weight * reduce(
                np.kron, [_PAULIS[2 * (x >> k & 1) + (z >> k & 1)] for k in wires]
            )
        return matrix, self.gates.term(ops.constant(self.builder, np.array(wires, INT64)))
