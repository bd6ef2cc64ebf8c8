"""A loop that only appends to its lists has their room made ahead of it, and gives the same."""

import pytest
from oracle import behaves_alike, define, rand

import qiln
from qiln.optimize.loops import appends


@pytest.mark.parametrize(
    ("statement", "is_reserved"),
    [
        ("out.append(np.sin(v)); total += v", True),
        ("out.append(np.sin(v) + i); pairs.append((i, v))", True),
        ("while v < 1: v = v * v + 0.4\n        out.append(v + len(out))", True),
        ("out.append(np.sin(v) + out[-1])", False),
        ("if v > 0: out.append(np.sin(v))", False),
        ("out.append(v)", False),
    ],
)
def test_appends(statement, is_reserved, monkeypatch):
    monkeypatch.setattr(appends, "STRIP", 50)
    f = define(
        "def f(x):\n    out, pairs, total = [x[0]], [(0, x[0])], x[0]\n"
        f"    for i, v in enumerate(x[1:]):\n        {statement}\n    return out, pairs, total\n"
    )
    compiled = behaves_alike(f, *((rand(n),) for n in (2, 51, 52, 700)))
    assert ("room for the appends" in compiled.explain()) == is_reserved


def test_an_endless_comprehension_still_meets_its_error():
    @qiln.jit
    def f(n):
        return [i % 7 // (5 - i) for i in range(n)]

    with pytest.raises(ZeroDivisionError):
        f(2**63 - 1)
    assert "room for the appends" in f.explain()
