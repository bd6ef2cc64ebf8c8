"""The derivatives of LAPACK's routines. Every operand and result is a stack along its first axis.

A routine that reads one triangle of its matrix has no derivative in the other. The phases of
complex Hermitian eigenvectors and singular vectors are arbitrary, and derivatives hold them fixed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from qiln import ir
from qiln.ir import INT64, ONE, Builder, Evaluator, Node, Operand, Shape, identity_index, require
from qiln.ops.array.derivative_control import PassThrough
from qiln.ops.array.numpy_calls import LAPACK, LOOP_DERIVATIVES
from qiln.ops.array.terms import Term
from qiln.ops.core import Composite, Cotangents, Differentiable, Linear, Tangent, Tangents

Results = Sequence[Term | None]

_ILL_CONDITIONED = 1e6
_RESOLUTION = 1e-13
"""Eigenvalues that are closer than this fraction of the largest differ only by rounding."""
_NOT_SQUARE = ir.Failure(
    ir.CompileError,
    "the full singular vectors of a matrix that is not square have no derivative. "
    "Pass full_matrices=False",
)


class _Call:
    """The parts of one node as terms. `a` is its first operand, and `da` that operand's tangent."""

    def __init__(self, cx: Tangents, node: Node, tangents: Sequence[Tangent]) -> None:
        term = partial(Term, cx.builder)
        self.operands = [term(operand) for operand in node.operands]
        self.results = [term(result) for result in node.results[:-1]]
        self.wanted = [cx.wants(result) for result in node.results[:-1]]
        self.varies = [tangent is not None for tangent in tangents]
        pairs = zip(tangents, node.operands, strict=True)
        self.tangents = [term(cx.dense(t, o)) for t, o in pairs if ir.is_inexact(o)]
        self.a, self.da, self.sizes = self.operands[0], self.tangents[0], node.sizes[1:]


def _solve(a: Term, b: Term) -> Term:
    return a.lapack("solve", b.shape[1:], [b.shape[1:]], b)[0]


def _inverse(a: Term) -> Term:
    return a.lapack("inv", a.shape[2:], [a.shape[1:]])[0]


def _thin_svd(a: Term, sizes: Shape) -> list[Term]:
    m, n, p = sizes
    return a.lapack("svd_s", sizes, [(m, p), (p,), (p, n)])


def _mirrored(da: Term, upper: bool) -> Term:
    """The Hermitian matrix that one triangle stands for."""
    side = -da.offsets() if upper else da.offsets()
    return side.greater(0).where(da, side.less(0).where(da.H, da.real))


def _linear_system(call: _Call) -> Results:
    (x,), db = call.results, call.tangents[1]
    # `a @ x = b` gives `a @ dx = db - da @ x`. A vector is treated as a matrix of one column.
    if len(x.shape) == 2:
        x, db = (v.view(identity_index(2), (*v.shape, ONE)) for v in (x, db))
    dx = _solve(call.a, db - call.da @ x if call.varies[0] else db)
    return [dx if len(call.results[0].shape) == 3 else dx.sum(2)]


def _inv(call: _Call) -> Results:
    (y,) = call.results
    return [-(y @ call.da @ y)]


def _det(call: _Call) -> Results:
    """The derivative is the sum of the cofactors times `da`."""
    a, (det,), fixed = call.a, call.results, call.a.fixed()

    def by_inverse(matrix: Term, det: Term) -> Term:
        return _inverse(matrix).T * det.repeated([1, 2], a.shape)

    def when_singular() -> Term:
        """The cofactors of a matrix that has no usable inverse.

        Along a line through `a` they are a polynomial, whose value at `a` is its mean over a
        circle. The line lifts the small singular values, so every matrix on that circle has an
        inverse.
        """
        u, s, vh = _thin_svd(fixed, a.shape[2:] * 3)
        radius = s.reduce("maximum", 1).nonzero().repeated([1], s.shape)
        small = s.less(radius / _ILL_CONDITIONED)
        lift = (u * small.where(radius, 0).by_column(u)) @ vh
        count = small.astype(INT64).sum(1).reduce("maximum", 0) + 1

        def at(k: Term) -> Term:
            turns = k.astype(ir.COMPLEX128) / count
            matrix = a + lift * (turns * (2j * math.pi)).exp()
            return by_inverse(matrix, matrix.lapack("det", a.shape[2:], [()])[0])

        return (count.total_of(at, ir.Type(ir.COMPLEX128, a.shape)) / count).astype(a.dtype)

    # The largest entries of the matrix and of its inverse give an estimate of the condition number.
    sizes = [each.absolute().reduce("maximum", 1, 2) for each in (fixed, _inverse(fixed))]
    is_singular = (sizes[0] * sizes[1]).less(_ILL_CONDITIONED).invert()
    is_finite = sizes[0].less(math.inf)
    cofactors = is_singular.bitwise_and(is_finite).choose(when_singular, lambda: by_inverse(a, det))
    return [(cofactors * call.da).sum(1, 2)]


def _slogdet(call: _Call) -> Results:
    sign, trace = call.results[0], (_inverse(call.a).T * call.da).sum(1, 2)
    return [sign * 1j * trace.imag if sign.dtype.kind == "c" else None, trace.real]


def _cholesky(upper: bool, call: _Call) -> Results:
    lower = call.results[0].H if upper else call.results[0]
    # `dL = L @ f(inv(L) @ da @ inv(L).H)`, where `f` keeps the lower triangle and half the
    # diagonal.
    middle = _solve(lower, _solve(lower, _mirrored(call.da, upper)).H)
    side = middle.offsets()
    change = lower @ side.greater(0).where(middle, side.equal(0).where(middle * 0.5, 0))
    return [change.H if upper else change]


def _noise(values: Term) -> Term:
    """For each eigenvalue or singular value, the size of LAPACK's error in it."""
    return (values.absolute().reduce("maximum", 1) * _RESOLUTION).repeated([1], values.shape)


def _inverse_gaps(values: Term, like: Term) -> Term:
    """`1 / (values[j] - values[i])` at `[i, j]`, zeros on the diagonal, and NaN where they repeat.

    The quotient of two rounding errors would be finite and wrong.
    """
    gaps = values.by_column(like) - values.by_row(like)
    repeats = gaps.absolute().less_equal(_noise(values).by_row(like))
    return like.offsets().equal(0).where(0, 1 / repeats.where(math.nan, gaps))


def _eigh(suffix: str, call: _Call) -> Results:
    a, upper = call.a, suffix == "up"
    w, v = a.lapack(f"eigh_{suffix}", call.sizes, [a.shape[2:], a.shape[1:]])
    turned = _mirrored(call.da, upper) @ v
    values = (v.conjugate() * turned).sum(1).real
    # The vectors' derivative is NaN at repeated eigenvalues, so it is emitted only if needed.
    if not any(call.wanted[1:]):
        return [values]
    return [values, _resolved(turned, _mirrored(a, upper), w, v)]


def _eig(call: _Call) -> Results:
    w, v = call.a.lapack("eig", call.sizes, [call.a.shape[2:], call.a.shape[1:]])
    # Eigenvalues that rounding cannot tell apart, and whose vectors are nearly parallel, come from
    # a Jordan block. The vectors are then no basis, and no eigenvalue's derivative can be trusted.
    condition = _inverse(v).absolute().reduce("maximum", 2)
    gaps = (w.by_column(v) - w.by_row(v)).absolute()
    nearest = v.offsets().equal(0).where(math.inf, gaps).reduce("minimum", 2)
    is_blurred = nearest.less_equal(condition * _noise(w))
    defective = is_blurred.bitwise_and(condition.greater(_ILL_CONDITIONED)).reduce("bitwise_or", 1)
    inner = _solve(v, call.da @ v)
    inner = inner * defective.where(gaps.like(math.nan), 1).repeated([1, 2], v.shape)
    if not any(call.wanted[1:]):
        return [inner.diagonal()]
    # LAPACK gives each vector length 1, and makes its largest element real.
    dv, sizes = v @ (_inverse_gaps(w, v) * inner), v.absolute()
    largest = sizes.equal(sizes.reduce("maximum", 1).by_column(v))
    turn = largest.where(dv.imag, 0).sum(1) / largest.where(v.real, 0).sum(1).nonzero()
    return [inner.diagonal(), dv - v * (v.conjugate() * dv).sum(1).real.complex(turn).by_column(v)]


def _singular_values(call: _Call) -> Results:
    u, _, vh = _thin_svd(call.a, call.sizes)
    return [(u.conjugate() * (call.da @ vh.H)).sum(1).real]


def _svd(call: _Call) -> Results:
    u, s, vh = call.results
    v, da = vh.H, call.da
    inner = u.H @ da @ v
    if not (call.wanted[0] or call.wanted[2]):
        return [None, inner.diagonal().real, None]
    # `left` and `right` rotate the bases within their spans. `gaps` is `1 / (s[j]**2 - s[i]**2)`.
    rows, columns = s.by_row(inner), s.by_column(inner)
    gaps = _inverse_gaps(s, inner) / (rows + columns).nonzero()
    inverse = 1 / s.less_equal(_noise(s)).where(math.nan, s)
    left = gaps * (inner * columns + (inner * columns).H)
    right = gaps * (rows * inner + (rows * inner).H)
    if inner.dtype.kind == "c":
        # A change of phase cannot go into the real singular values, so `u` takes it.
        turn = (inner - inner.H) * (0.5 * inverse).by_row(inner)
        left = left + inner.offsets().equal(0).where(turn, 0)

    def beyond(basis: Term, moved: Term, within: Term) -> Term:
        """The change out of the basis's span. A square basis has none, even at a value of zero."""
        is_square = basis.size(basis.shape[1]).equal(basis.size(basis.shape[2]))
        return is_square.where(0, (moved - basis @ within) * inverse.by_column(basis))

    du = u @ left + beyond(u, da @ v, inner)
    dv = v @ right + beyond(v, da.H @ u, inner.H)
    return [du, inner.diagonal().real, dv.H]


def _full_svd(call: _Call) -> Results:
    if not (call.wanted[0] or call.wanted[2]):
        return [None, *_singular_values(call), None]
    (m, n), (u, _, vh) = call.a.shape[1:], call.results
    u.size(m).equal(u.size(n)).require(_NOT_SQUARE)
    # The matrix is square, so the thin factors are the full ones under other sizes.
    call.results = _thin_svd(call.a, (m, n, call.results[1].shape[1]))
    du, ds, dvh = _svd(call)
    return [du and du.cast(u.shape), ds, dvh and dvh.cast(vh.shape)]


def _lstsq(call: _Call) -> Results:
    a, b, da, db = call.a, call.operands[1], call.da, call.tangents[1]
    x, _, rank, values = call.results
    u, s, vh = _thin_svd(a, (*a.shape[1:], values.shape[1]))
    # The solution is `pinv(a) @ b`, where only the first `rank` singular values count.
    kept = s.size(identity_index(2)[1], s.shape).less(rank.repeated([1], s.shape))
    pseudo = as_pseudoinverse((vh * kept.where(1 / s, 0).by_row(vh)).H @ u.H, a)
    rest, moved, turned = b - a @ x, db - da @ x, da.H @ (pseudo.H @ x)
    dx = pseudo @ (moved + pseudo.H @ (da.H @ rest) - a @ turned) + turned
    squares = 2 * (rest.conjugate() * moved).sum(1).real
    return [dx, squares, None, (u.conjugate() * (da @ vh.H)).sum(1).real]


_RULES: dict[str, Callable[[_Call], Results]] = {
    "solve": _linear_system,
    "solve1": _linear_system,
    "inv": _inv,
    "det": _det,
    "slogdet": _slogdet,
    "cholesky_lo": partial(_cholesky, False),
    "cholesky_up": partial(_cholesky, True),
    **{f"{n}_{end}": partial(_eigh, end) for n in ("eigh", "eigvalsh") for end in ("lo", "up")},
    "eig": _eig,
    "eigvals": _eig,
    "svd": _singular_values,
    "svd_s": _svd,
    "svd_f": _full_svd,
    "lstsq": _lstsq,
}


def _jvp(
    rule: Callable[[_Call], Results], cx: Tangents, node: Node, tangents: Sequence[Tangent]
) -> list[Tangent]:
    return [None if term is None else term.operand for term in rule(_Call(cx, node, tangents))]


LOOP_DERIVATIVES.update({f"{LAPACK}.{name}": partial(_jvp, rule) for name, rule in _RULES.items()})


def _resolved(b: Term, a: Term, values: Term, vectors: Term) -> Term:
    """Column `j` of `b` times the pseudoinverse of `values[j] - a`, where `a` is Hermitian."""
    operands = [term.operand for term in (a, values, vectors, b)]
    return b.of(b.builder.emit(Resolvent(), operands, b.operand.type))


class Resolvent(Composite, Linear):
    """Of the operands `a, w, v, b`, it gives `pinv(w[j] - a) @ b[:, j]` in each column `j`.

    `w, v` is the eigendecomposition of the Hermitian `a`. The derivative of a column needs only its
    own eigenvector, so a simple one is smooth to every order beside eigenvalues that repeat.
    """

    name = "resolvent"

    def verify(self, node: Node) -> None:
        a, w, v, b = node.operands
        require(a.type == v.type == b.type == node.result.type, "the matrices have one type")
        require(len(a.shape) == 3 and w.shape == a.shape[:2], "it takes stacks with their values")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        _, w, v, b = values
        gaps, noise = w[:, None] - w[..., None], np.abs(w).max(1, initial=0) * _RESOLUTION
        inverse = 1 / np.where(np.abs(gaps) <= noise[:, None, None], np.nan, gaps)
        return [v @ (np.where(np.eye(w.shape[1]), 0, inverse) * (v.conj().mT @ b))]

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        _, w, v, b = (Term(builder, operand) for operand in node.operands)
        return [(v @ (_inverse_gaps(w, v) * (v.H @ b))).operand]

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        call, x = _Call(cx, node, tangents), Term(cx.builder, node.result)
        (a, w, v, b), (da, dw, dv, db) = call.operands, call.tangents
        if not any(tangents[:3]):
            return [_resolved(db, a, w, v).operand]

        def dots(first: Term, second: Term) -> Term:
            return (first.conjugate() * second).sum(1).by_column(v)

        moved = db + da @ x - x * dw.by_column(x) - dv * dots(v, b)
        return [(_resolved(moved, a, w, v) - v * dots(dv, x)).operand]

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        return not any(linear[:3])

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        cotangent, *known = (Term(cx.builder, o) for o in (*cotangents, *node.operands[:3]))
        cx.add(node.operands[3], _resolved(cotangent.conjugate(), *known).conjugate().operand)


class WithDerivative(PassThrough, Differentiable):
    """Passes on its operands after the first, but differentiates them as functions of that one."""

    passed = slice(1, None)


class Pseudoinverse(WithDerivative):
    """`p` of the operands `a, p`. It is smooth where singular values repeat."""

    name = "pseudoinverse"

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        tangent = cx.dense(tangents[0], node.operands[0])
        a, da, p = (Term(cx.builder, value) for value in (node.operands[0], tangent, node.result))
        # Golub and Pereyra's formula, which holds while the rank of `a` stays the same.
        left, right = p @ p.H @ da.H, da.H @ p.H @ p
        return [(left + right - (left @ a + p @ da) @ p - p @ (a @ right)).operand]


def as_pseudoinverse(p: Term, a: Term) -> Term:
    """`p`, with the derivatives that it has as the pseudoinverse of `a`."""
    return p.of(p.builder.emit(Pseudoinverse(), [a.operand, p.fixed().operand], p.operand.type))


class Factors(WithDerivative):
    """`q, r` of the operands `a, q, r`, which are the reduced QR factors of `a`.

    LAPACK computes them from Householder reflectors, for which there is no derivative rule.
    """

    name = "factors"

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        tangent = cx.dense(tangents[0], node.operands[0])
        da, q, r = (Term(cx.builder, value) for value in (tangent, *node.results))
        index, square = identity_index(3), (*r.shape[:2], r.shape[1])
        scaled = _solve(r.view(index, square).T, da.view(index, q.shape).T).T
        inner = q.H @ scaled
        # `q.H @ dq` is skew-Hermitian and `dr` is upper triangular, which together fix `turn`.
        side = inner.offsets()
        diagonal = side.equal(0).where(inner - inner.real, -inner.H)
        turn = side.greater(0).where(inner, diagonal)
        dr = q.H @ da - turn @ r
        return [(q @ (turn - inner) + scaled).operand, dr.offsets().greater(0).where(0, dr).operand]
