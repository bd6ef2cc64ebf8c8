"""Writes final measurements with the five that Catalyst runs: expval, var, probs, sample and state.

The results have qiln's distribution, correlations included. For one,

    %p: f64 = observe<kind='expval', source='projector'> %bits, %wires

becomes, after code that computes the `%number` of the basis state with those bits,

    %all: f64[2] = observe<kind='probs', source='wires'> %wires
    %p: f64 = view %all[%number]

With shots, Catalyst draws anew for each measurement, and samples only in the computational basis.
So those that qiln takes from the same shots are computed from one sample of all the wires.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from qiln import ir, ops
from qiln.exporters.mlir.legalize import bit_count
from qiln.exporters.mlir.lightning_gates import FoldingBuilder, Gates, number
from qiln.ir import FLOAT64, INT64, ONE, ZERO, Node, Operand, Shape, Size, Type, size_of
from qiln.ops import FinalKind, FinalMeasurement, Term, final_of, finals, pauli_sums

_MAX_WIRES = 10
_ROW, _COLUMN = ir.identity_index(2)

Word = tuple[Term, Term]
"""The flips and signs of a Pauli word."""


def mean(samples: Term) -> Term:
    return samples.astype(FLOAT64).sum(0) / samples.size(samples.shape[0])


def variance(samples: Term) -> Term:
    values = samples.astype(FLOAT64)
    return mean(values * values) - mean(values) * mean(values)


def _numbers(bits: Term) -> Term:
    """The basis state that has these bits, along the last axis."""
    *_, last = ir.identity_index(len(bits.shape))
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


class Readout(Gates):
    """Emits the final measurements of a circuit, and the gates that change its basis for them."""

    def __init__(self, builder: FoldingBuilder, count: Operand, shots: Size | None) -> None:
        """`shots` is None for the exact results."""
        super().__init__(builder, count)
        self.shots = shots

    def results(self, requests: Sequence[Node]) -> list[Operand]:
        shared = self.shared_samples(requests) if self.shots is not None else {}
        results = []
        for node in requests:
            self.builder.location, shape = node.location, node.result.shape
            final = final_of(node).mapped(lambda o: self.term(self.builder.folded(o)))
            if isinstance(final.subject, finals.OfValue):
                found = self.of_value(final.kind, final.subject.value, shape)
            elif self.shots is None or final.kind.reads_state:
                found = self.exact(final.kind, final.subject, shape)
            else:
                found = self.sampled(final.kind, final.subject, shape, shared.get(node))
            results.append(found.cast(shape).operand)
        return results

    def observe(self, kind: FinalKind, subject: finals.Subject, shape: Shape = ()) -> Term:
        """Emit a measurement that Catalyst has."""
        dtype = ir.COMPLEX128 if kind.reads_state else INT64 if kind.is_per_shot else FLOAT64
        op = ops.Observe(*FinalMeasurement(kind, subject).attributes)
        operands = [each.operand for each in subject]
        return self.term(self.builder.emit(op, operands, Type(dtype, shape)))

    def states_of(self, count: Term) -> Size:
        """The number of basis states of so many wires."""
        return size_of(self.builder.folded(count.like(1).left_shift(count).operand))

    def of_all(self, kind: FinalKind) -> Term:
        count = self.term(self.count)
        length = self.states_of(count)
        shape = (self.shots or ONE, size_of(self.count)) if kind.is_per_shot else (length,)
        return self.observe(kind, finals.OfRegister(count), shape)

    def of_value(self, kind: FinalKind, value: Term, shape: Shape) -> Term:
        """What the circuit has computed is the same for all the shots of one run."""
        if kind.is_per_shot:
            return value.repeated([0], shape)
        if kind.is_distribution:
            state = _numbers(value) if value.shape else value.astype(INT64)
            return value.size(_ROW, shape).equal(state).astype(FLOAT64)
        if kind is FinalKind.var:
            return value.of(ops.zeros(self.builder, FLOAT64, shape))
        return value.astype(FLOAT64)

    def exact(self, kind: FinalKind, subject: finals.Subject, shape: Shape) -> Term:
        match subject:
            case finals.OfWires(wires) if kind.is_distribution:
                return self.probabilities(wires, shape[0])
            case finals.OfWires(wires) if kind is FinalKind.density_matrix:
                return self.density_matrix(wires, shape[0])
            case finals.OfPaulis(weights, flips, signs):
                return self.of_sum(kind, weights, flips, signs)
            case finals.OfProjector(bits, wires):
                length = self.states_of(wires.size(wires.shape[0]))
                place = size_of(_numbers(bits).operand)
                # A projector is its own square.
                chance = self.probabilities(wires, length).view([place], ())
                return kind.moment(chance, lambda: chance)
            case finals.OfMatrix(matrix, wires) if count := wires.shape[0].constant:
                return self.observe(
                    kind, finals.OfMatrix(matrix.cast((Size.of(1 << count),) * 2), wires)
                )
            case finals.OfMatrix(matrix, wires):
                # Catalyst needs the number of wires, so this computes tr(rho A) and tr(rho A A).
                side = matrix.shape[0]
                square = matrix.cast((side, side))
                product = self.density_matrix(wires, side) @ square
                value: Term = product.view((_ROW, _ROW), (side,)).sum(0).real
                return kind.moment(value, lambda: (product.T * square).sum(0, 1).real)
        return self.of_all(FinalKind.state)

    def of_sum(self, kind: FinalKind, weights: Term, flips: Term, signs: Term) -> Term:
        """Catalyst's observables cannot pass through loops, so run-time words go one by one."""
        known = all(self.builder.known(mask.operand) is not None for mask in (flips, signs))
        if known and all(each.shape[0].constant for each in (weights, flips, signs)):
            return self.observe(kind, finals.OfPaulis(weights, flips, signs))

        def total(term: Callable[[Term, Term, Term], Term]) -> Term:
            def at(k: Term) -> Term:
                return term(*(a.view([size_of(k.operand)], ()) for a in (weights, flips, signs)))

            return weights.size(weights.shape[0]).total_of(at, Type(FLOAT64))

        def product(weight: Term, x: Term, z: Term, factor: Term, u: Term, v: Term) -> Term:
            # A product of two words is a power of i times a third. The odd powers cancel in pairs.
            word = x.bitwise_xor(u), z.bitwise_xor(v)
            ys = [bit_count(a.bitwise_and(b)) for a, b in ((x, z), (u, v), (z, u), word)]
            turns = (ys[0] + ys[1] + 2 * ys[2] + 3 * ys[3]).bitwise_and(3)
            scale = weight * factor * (1 - turns) * turns.bitwise_and(1).equal(0)
            return scale * self.of_word(*word)

        value = total(lambda weight, x, z: weight * self.of_word(x, z))
        return kind.moment(value, lambda: total(lambda *term: total(partial(product, *term))))

    def of_word(self, flips: Term, signs: Term) -> Term:
        """A word's expectation value, from the probabilities of its parity."""
        mask = flips.bitwise_or(signs)

        def measured() -> Term:
            with self.rotated(flips, signs), self.parity(mask) as target:
                chances = self.probabilities(mask.of(target).repeated([0], (ONE,)), Size.of(2))
            return chances.view([ZERO], ()) - chances.view([ONE], ())

        return mask.equal(0).choose(lambda: mask.like(1).astype(FLOAT64), measured)

    def probabilities(self, wires: Term, length: Size) -> Term:
        if wires.shape[0].constant:
            return self.observe(FinalKind.probs, finals.OfWires(wires), (length,))
        # For a run-time number of wires, the probabilities of all are added up by outcome.
        every = self.of_all(FinalKind.probs)
        shape = (*every.shape, *wires.shape)
        places = (wires.size(size_of(self.count) - 1) - wires).repeated([0], shape)
        bits = wires.size(_ROW, shape).right_shift(places).bitwise_and(1)
        return _totals(_numbers(bits), every, (length,))

    def density_matrix(self, wires: Term, length: Size) -> Term:
        state, table = self.of_all(FinalKind.state), (length, *wires.shape)
        places = wires.size(size_of(self.count) - 1) - wires
        bits = wires.size(_ROW, table).right_shift(wires.size(table[1] - 1 - _COLUMN, table))
        offsets = bits.bitwise_and(1).left_shift(places.repeated([0], table)).sum(1)
        # Row `a` has the amplitudes in which the wires hold `a`, each where they would hold 0.
        shape = (length, *state.shape)
        index = wires.size(_COLUMN, shape)
        moved = index.bitwise_or(offsets.repeated([1], shape)).operand
        amplitudes = ops.gather(self.builder, state.operand, ir.identity_index(3)[2:], [moved])
        is_clear = index.bitwise_and(wires.like(1).left_shift(places).sum(0)).equal(0)
        rows = is_clear.where(state.of(amplitudes), 0)
        return rows @ rows.H

    # With shots

    def word(self, final: FinalMeasurement) -> Word | None:
        """The basis that it is measured in, if that is X, Y or Z on each wire."""
        subject = final.mapped(self.term).subject
        if (wires := final.sampled_wires) is not None:
            return self.zero, self.mask([wires])
        if isinstance(subject, finals.OfPaulis) and subject.weights.shape == (ONE,):
            return subject.flips.view([ZERO], ()), subject.signs.view([ZERO], ())
        return None

    def draw(self, flips: Term, signs: Term) -> Term:
        """New shots in a word's basis: a row of bits for each."""
        with self.rotated(flips, signs):
            return self.of_all(FinalKind.sample)

    def draw_groups(self, flips: Any, signs: Any) -> tuple[Any, list[Term]]:
        """The group of each of these known words, and the bits of each group."""
        groups, *bases = pauli_sums.grouped(flips, signs)
        masks = ([self.term(number(mask)) for mask in each] for each in bases)
        return groups, list(map(self.draw, *masks))

    def mean_of_sum(self, weights: Term, flips: Term, signs: Term) -> Term:
        """Catalyst gives each word shots of its own, so known words that share some are sampled."""
        xs, zs = (self.builder.known(mask.operand) for mask in (flips, signs))
        if xs is None or zs is None or len(pauli_sums.grouped(xs, zs)[1]) == len(xs):
            return self.of_sum(FinalKind.expval, weights, flips, signs)
        groups, draws = self.draw_groups(xs, zs)
        means = (
            mean(_signs(draws[group], flips.of(number(mask)), weights.view([Size.of(k)], ())))
            for k, (group, mask) in enumerate(zip(groups, xs | zs, strict=True))
        )
        return reduce(Term.__add__, means)

    def shared_samples(self, requests: Sequence[Node]) -> dict[Node, Term]:
        """The bits of each request that has a word. Known words are grouped as qiln does.

        Run-time words are not sorted: each joins one shared basis if it fits, and else draws alone.
        """
        words = {node: word for node in requests if (word := self.word(final_of(node)))}
        if not words:
            return {}
        if len(words) == 1:
            # Alone, Catalyst can itself measure wires, or take the mean of a word.
            final = final_of(node := next(iter(words)))
            is_direct = isinstance(final.subject, finals.OfWires) or (
                isinstance(final.subject, finals.OfPaulis) and final.kind is FinalKind.expval
            )
            if is_direct and node.operands[-1].shape[0].constant:
                return {}
        # All the measurements of wires count as one word, with Z on each of their wires.
        plain = [node for node in words if final_of(node).sampled_wires is not None]
        if plain:
            used = reduce(lambda a, b: a.bitwise_or(b), (words[node][1] for node in plain))
            words = {node: word for node, word in words.items() if node not in plain}
            words |= dict.fromkeys(plain, (self.zero, used))
        masks = [[self.builder.known(mask.operand) for mask in word] for word in words.values()]
        if not any(mask is None for word in masks for mask in word):
            groups, draws = self.draw_groups(*np.array(masks).T)
            return {node: draws[group] for node, group in zip(words, groups, strict=True)}
        flips = signs = self.zero
        agreement = {}
        for node in dict.fromkeys([*plain, *words]):
            x, z = words[node]
            differs = x.bitwise_xor(flips).bitwise_or(z.bitwise_xor(signs))
            both = x.bitwise_or(z).bitwise_and(flips.bitwise_or(signs))
            agrees = agreement[node] = differs.bitwise_and(both).equal(0)
            flips = flips.bitwise_or(agrees.where(x, 0))
            signs = signs.bitwise_or(agrees.where(z, 0))
        shared = self.draw(flips, signs)

        def bits(node: Node) -> Term:
            agrees = agreement[node].of(self.builder.folded(agreement[node].operand))
            if agrees.constant is None:
                return agrees.choose(lambda: shared, lambda: self.draw(*words[node]))
            return shared if agrees.constant else self.draw(*words[node])

        return {node: bits(node) for node in words}

    def columns(self, bits: Term, wires: Term) -> Term:
        places = wires.repeated([0], (bits.shape[0], *wires.shape)).operand
        return bits.of(ops.gather(self.builder, bits.operand, ir.identity_index(3)[::2], [places]))

    def sampled(
        self, kind: FinalKind, subject: finals.Subject, shape: Shape, bits: Term | None
    ) -> Term:
        """`bits` are the shots that it shares with other measurements, if there are any."""
        match subject:
            case finals.OfWires(wires):
                if bits is None:
                    direct = FinalKind.sample if kind.is_per_shot else kind
                    return self.observe(direct, subject, shape)
                bits = self.columns(bits, wires)
                if kind.is_per_shot:
                    return bits
                return _totals(_numbers(bits), 1 / bits.size(bits.shape[0]).astype(FLOAT64), shape)
            case finals.OfProjector(wanted, wires) if bits:
                found = _numbers(self.columns(bits, wires))
                samples = found.equal(_numbers(wanted)).astype(FLOAT64)
            case finals.OfPaulis() if bits:
                weight, flips, signs = (each.view([ZERO], ()) for each in subject)
                samples = _signs(bits, flips.bitwise_or(signs), weight)
            case finals.OfPaulis(weights, flips, signs) if kind is FinalKind.expval:
                return self.mean_of_sum(weights, flips, signs)
            case _:
                samples = self.eigenvalues(kind, subject)
        if kind.is_per_shot:
            return samples
        return variance(samples) if kind is FinalKind.var else mean(samples)

    def eigenvalues(self, kind: FinalKind, subject: finals.Subject) -> Term:
        """Samples of an observable that must be diagonalised, which Catalyst cannot do."""
        builder, is_matrix = self.builder, isinstance(subject, finals.OfMatrix)
        known = [builder.known(each.operand) for each in (subject[:1] if is_matrix else subject)]
        if any(each is None for each in known):
            builder.refuse(
                f"with shots, the op observe ({kind}) needs the eigenvectors of its observable, "
                "which must then be a constant. Measure Pauli words one by one"
            )
        matrix, wires = (known[0], subject[-1]) if is_matrix else self.matrix_of(*known)
        values, vectors = np.linalg.eigh(matrix)
        change = ops.Parts([ops.constant(builder, vectors)], [wires.operand], (), ())
        # The state is rotated back afterwards, for the measurements that follow.
        self.gate(ops.Gate("QubitUnitary", 1, inverse=True), change)
        found = _numbers(self.columns(self.of_all(FinalKind.sample), wires))
        self.gate(ops.Gate("QubitUnitary", 1), change)
        table = ops.constant(builder, pauli_sums.as_outcomes(values))
        return found.of(ops.gather(builder, table, (_COLUMN,), [found.operand]))

    def matrix_of(self, weights: Any, flips: Any, signs: Any) -> tuple[Any, Term]:
        wires = pauli_sums.wires_of_sum(flips, signs, ops.MAX_QUBITS)
        if len(wires) > _MAX_WIRES:
            self.builder.refuse(
                f"with shots, the op observe needs the eigenvectors of a sum on {len(wires)} "
                f"wires, and takes at most {_MAX_WIRES}. Measure Pauli words one by one"
            )
        matrix = pauli_sums.matrix_of_sum(weights, flips, signs, wires)
        return matrix, self.term(ops.constant(self.builder, wires))
