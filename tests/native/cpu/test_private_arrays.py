"""Histograms, scratch arrays and the place of an extreme do not keep a loop on one thread."""

import numpy as np
import pytest
from oracle import agree, behaves_alike, define, rand, same

import qiln

COUNT = 30_000
KEYS = np.random.default_rng(0).integers(-20, 20, COUNT)


def explained(f, *args):
    compiled = qiln.jit(f)
    compiled.compile(*args)
    return compiled.explain()


@pytest.mark.parametrize(
    ("statement", "is_private"),
    [
        ("h[k[i]] += w[i]", True),
        ("h[k[i]] -= w[i]; counts[k[i], 1] += 1", True),
        ("if w[i] > 0: h[int(w[i] * 19)] += np.sin(w[i])", True),
        ("h[k[i]] = np.maximum(h[k[i]], w[i])", True),
        ("counts[k[i]] += k[i] * np.arange(2)", True),
        ("h[k[i]] += w[i]; h[k[i] // 2] -= 1", True),
        ("t = h[k[i]]; h[k[i] // 2] += 1; h[k[i]] = t + w[i] - 0.5", True),
        ("t = h[k[i]]; h[k[i]] += 1; h[k[i]] -= t", False),
        ("h[k[i]] = w[i] - h[k[i]]", False),
        ("h[k[i]] += w[i]; w[i] = h[k[i]]", False),
        ("h[k[i]] += 1e-6 * h[0]", False),
        ("h[k[i]] += w[i]; h[3] = 0", False),
        ("h[k[i]] = h[k[i] // 2] + w[i]", False),
    ],
)
def test_histograms(statement, is_private):
    f = define(f"def f(h, counts, k, w):\n    for i in range(len(k)):\n        {statement}\n")
    calls = [(rand(20), np.ones((20, 2), int), KEYS[:n], rand(n)) for n in (COUNT, 37, 0)]
    calls.append((rand(10**4), np.ones((10**4, 2), int), KEYS[:9000], rand(9000)))
    assert ("its own copy" in behaves_alike(f, *calls).explain()) == is_private


def test_forces_between_pairs():
    def f(x):
        forces = np.zeros(len(x))
        for i in range(len(x)):
            for j in range(i + 1, len(x)):
                forces[i] += (x[i] - x[j]) / 3
                forces[j] -= (x[i] - x[j]) / 3
        return forces

    agree(f, (rand(300),), (rand(2),))
    assert "its own copy" in explained(f, rand(9))


def test_an_error_leaves_a_histogram_with_the_earlier_counts():
    @qiln.jit
    def f(h, k):
        for i in range(len(k)):
            h[k[i]] += 1

    for place in (0, 1, 55_555, 149_999):
        k, h = np.tile(KEYS % 20, 5), np.ones(20, int)
        k[place:][::9000] = 20
        with pytest.raises(IndexError, match="index 20"):
            f(h, k)
        same(h, 1 + np.bincount(k[:place], minlength=20))


def test_a_strided_histogram():
    def f(h, k):
        for i in range(len(k)):
            h[k[i]] += 1

    h = np.zeros(40)
    qiln.jit(f)(h[::2], KEYS)
    same(h[::2], np.bincount(KEYS % 20) * 1.0)
    assert not h[1::2].any()


def test_the_histograms_of_numpy():
    def f(x, k):
        np.add.at(h := np.full(20, -0.0), k // 2, x)
        return np.histogram(x, 30, weights=x), np.bincount(k + 20), h, np.signbit(h)

    agree(f, (rand(COUNT), KEYS % 20))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_values_at_the_edges_of_bins(dtype):
    compiled = qiln.jit(lambda x: np.histogram(x, 97)[0])
    for low, high in [(0, 1), (-0.3, 0.7), (1000.1, 1000.9), (-1e-36, 3e-36), (1e30, 7e30)]:
        edges = np.histogram_bin_edges(np.array([low, high], dtype), 97)
        x = np.concatenate([edges, np.nextafter(edges, edges[0]), np.nextafter(edges, edges[-1])])
        same(compiled(x), np.histogram(x, 97)[0])


def test_a_histogram_does_not_depend_on_the_number_of_threads(script, monkeypatch):
    text = """
        import numpy as np, qiln
        x = np.random.default_rng(0).random(200_000)
        print(qiln.jit(lambda x: np.bincount((x * 9).astype(int), x))(x).tobytes())
    """
    printed = set()
    for count in "13":
        monkeypatch.setenv("QILN_NUM_THREADS", count)
        printed.add(script(text))
    assert len(printed) == 1


@pytest.mark.parametrize(
    ("filling", "is_private"),
    [
        ("t[:] = a[i] * 2", True),
        ("for j in range(m): t[j] = a[i, j]", True),
        ("for j in range(m - 1): t[j] = a[i, j] + i", True),
        ("t[0] = a[i, 0]\n        for j in range(1, m): t[j] = t[j - 1] + a[i, j]", True),
        (
            "for j in range(m):\n            t[j] = 0\n            for _ in range(3): t[j] += i",
            True,
        ),
        ("for j in range(m): t[j] = 0.5 * t[j] + a[i, j]", False),
        ("for j in range(m): t[j] = 0.5 * t[j - 1] + a[i, j]", False),
        ("for j in range(m):\n            if a[i, j] > 0: t[j] = a[i, j]", False),
        ("t[1:] = a[i, 1:]; t[0] += 1", False),
    ],
)
def test_scratch_arrays(filling, is_private):
    f = define(
        "def f(a):\n    n, m = a.shape\n    t, out = np.ones(m), np.zeros(n)\n"
        f"    for i in range(n):\n        {filling}\n"
        "        for j in range(m): out[i] = 0.5 * out[i] + t[j] * t[m - 1 - j]\n"
        "        t[m - 1] *= 0.5\n    return out, t\n"
    )
    compiled = behaves_alike(f, (rand(2001, 5),), (rand(300, 40),), (rand(37, 3),), (rand(0, 3),))
    if "m - 1)" not in filling:
        assert ("own copy of the scratch" in compiled.explain()) == is_private


def test_a_scratch_array_of_the_caller_is_shared():
    def f(a, t, out):
        for i in range(len(a)):
            t[:] = a[i]
            out[i] = t[int(a[i, 0] * 3)]

    assert "own copy" not in explained(f, rand(9, 9), rand(9), rand(9))


@pytest.mark.parametrize(
    ("statement", "is_threaded"),
    [
        ("if v < best: best, at = v, i", True),
        ("if v > best: best, at, other = v, i, v * 2", True),
        ("best, at = (v, i) if v > best else (best, at)", True),
        (
            "for j in range(3):\n            if v * j > best: best, at, other = v * j, i, j * 1.0",
            True,
        ),
        ("if v <= best: best, at = v, i", False),
        ("if v < best: best, at = v, at + 1", False),
        ("if v < best: best, at, other = v, i, at * 1.0", False),
        ("if v < best: at = i\n        if i % 2 and v < best: best = v", False),
        ("if v < best: best, at = v, i\n        other += at", False),
    ],
)
def test_an_extreme_with_its_place(statement, is_threaded):
    f = define(
        "def f(x):\n    best, at, other = 0.0, -1, 0.0\n    for i in range(len(x)):\n"
        f"        v = float(np.rint(np.sin(x[i]) * 50))\n        {statement}\n"
        "    return best, at, other\n"
    )
    x = np.where(rand(COUNT, seed=1) > 0.9, np.nan, rand(COUNT))
    compiled = behaves_alike(f, (x,), (x[:37],), (np.zeros(50),))
    assert ("threaded if it is long" in compiled.explain()) == is_threaded
