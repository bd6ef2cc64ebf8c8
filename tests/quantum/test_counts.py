"""Compiled code reads counts as it would read the dict that the same samples give."""

import contextlib
import warnings
from collections import Counter

import pytest
from quantum_oracle import node

import qiln


def bell(qp, all_outcomes, midway):
    qp.H(0)
    if midway:
        qp.measure(0)
    qp.CNOT([0, 1])
    return qp.counts(all_outcomes=all_outcomes), qp.sample()


def expected(samples, all_outcomes):
    found = Counter("".join(map(str, row)) for row in samples)
    return {key: found[key] for key in ("00", "01", "10", "11") if all_outcomes or found[key]}


def reads(counts):
    parts = counts["00"] / 40, counts.get("01"), counts.get("10", 0), counts.get("111", -1)
    return parts, "11" in counts, "01" not in counts, len(counts), max(counts.values())


def loops(counts):
    return sum(key.count("1") * n for key, n in counts.items()), max(counts, key=counts.get)


def writes(counts):
    counts["sum"] = counts.pop("00") + counts["11"]
    return counts


def writes_in_python(counts):
    with contextlib.suppress(KeyError):
        del counts["00"]
    return counts


def compares(counts):
    return counts == {"00": counts["00"], "11": counts["11"]}


def check(use, all_outcomes, midway=False):
    circuit = node(qiln, lambda qp: bell(qp, all_outcomes, midway), 2, shots=40)

    @qiln.jit(seed=0)
    def f():
        counts, samples = circuit()
        return use(counts), samples

    got, samples = f()
    assert got == use(expected(samples, all_outcomes))


@pytest.mark.parametrize(
    ("use", "all_outcomes", "midway"),
    [(reads, False, False), (reads, True, True), (loops, True, False)],
)
def test_reading_is_native(use, all_outcomes, midway):
    with warnings.catch_warnings(action="error", category=qiln.PerformanceWarning):
        check(use, all_outcomes, midway)


@pytest.mark.parametrize("use", [loops, writes, writes_in_python])
def test_anything_else_gets_a_real_dict(use):
    with pytest.warns(qiln.PerformanceWarning):
        check(use, False)


@pytest.mark.filterwarnings("ignore::qiln.PerformanceWarning")
def test_counts_compare_by_their_contents():
    check(compares, False)


def test_eigenvalues_as_keys_and_a_missing_key():
    circuit = node(qiln, lambda qp: (qp.counts(qp.Z(0)), qp.counts()), 1, shots=5)

    @qiln.jit
    def f(key, wants_one):
        values, bits = circuit()
        return values[key] + (bits["1"] if wants_one else 0)

    assert f(1, False) == 5
    with pytest.raises(KeyError, match="-1"):
        f(-1, False)
    with pytest.raises(KeyError, match="1"):
        f(1, True)
