"""The runtime's language: what small routines compute, and which ones it refuses."""

import ctypes
import importlib.util
import sys
import textwrap

import numpy as np
import pytest

from qiln.native.abi import Record, Word, c_int, inline, offset_of, words
from qiln.native.language import Dialect, LanguageError, translate
from qiln.native.llvm import Effort, Source, engine

COMPLEX64 = np.dtype(np.complex64)
PRELUDE = """\
from __future__ import annotations
from qiln.native.abi import Complexes, Floats, Pointer, Record, Word, c_int, inline
from qiln.native.language import *

class Link(Record):
    value: Word
    next: Link

class Tagged(Link):
    small: Word = c_int()
    tag: Word = c_int()
    items: Pointer[Link] = inline(16)

class Other(Record):
    padding: Word
    value: Word
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    def load(text):
        (path := tmp_path / "routines.py").write_text(PRELUDE + textwrap.dedent(text))
        spec = importlib.util.spec_from_file_location("routines", path)
        monkeypatch.setitem(sys.modules, "routines", made := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(made)
        return made

    return load


def compiled(text):
    """Its routine `f`, which takes ints and the addresses of arrays."""
    library = engine().link(engine().compile(Source(text, Effort.QUICK)), {}, ["qiln.f"])

    def call(*args):
        function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (len(args) + 1))(library["qiln.f"])
        return function(*(a.ctypes.data if isinstance(a, np.ndarray) else a for a in args))

    return call


def test_fields_are_laid_out_as_in_c():
    class Base(Record):
        first: Word = c_int()
        second: Word

    class Derived(Base):
        a: Word = c_int()
        b: Word = c_int()
        c: Word = c_int()
        rest: Word = inline(0)

    fields = Base.first, Base.second, Derived.a, Derived.b, Derived.c, Derived.rest
    assert list(map(offset_of, fields)) == [0, 8, 16, 20, 24, 32]
    assert (Base.SIZE, Derived.SIZE) == (16, 32)

    memory = words(Derived.pack(second=7) + Derived.pack(second=8))
    record = Derived(ctypes.addressof(memory))
    record.b = -1
    assert (record.second, record[1].second, record.a, record.b) == (7, 8, 0, -1)
    assert record.rest == record[1]


@pytest.mark.parametrize(
    ("expression", "want"),
    [
        ("a * b - 1", -15),
        ("a // b * 10 + a % b", -31),  # As in C, division truncates.
        ("a >> 1 ^ ~b", 1),
        ("(a < b) + (not a)", 1),
        ("(a and b) * 10 + (a or b)", 21),
        ("a if b == 3 else min(a, b) * max(a, b)", -14),
        ("popcount(a) + lowest_bit(8 * b)", 66),
        ("int32(0x1FFFFFFFF)", -1),
        ("saturating_mul(1 << 63, b)", -1),
        ("Tagged.SIZE", 40),
    ],
)
def test_arithmetic_on_words(module, expression, want):
    source = module(f"def f(a: Word, b: Word) -> Word:\n    return {expression}")
    assert compiled(translate([source]))(-7, 2) == want


def test_loops(module):
    source = module("""
        def f(out: Word, mask: Word) -> Word:
            count = 0
            for i in subsets(mask):
                out[count], count = i, count + 1
            for k in range(100):
                if k == count:
                    break
                if k == 1:
                    continue
                out[k] += 100
            return count
    """)
    f, out = compiled(translate([source])), np.zeros(4, np.int64)
    assert f(out, 0b1010) == 4 and out.tolist() == [100, 2, 108, 110]
    assert f(out, 0) == 1 and out.tolist() == [100, 2, 108, 110]


def test_a_field_is_found_in_the_record_type_of_its_value(module):
    source = module("""
        def f(link: Link) -> Word:
            return 100 * link.value + 10 * Other(link).value + link[1].value
    """)
    assert compiled(translate([source]))(np.array([1, 2, 3, 4])) == 123


def test_types_follow_fields_elements_variables_and_results(module):
    source = module("""
        def last(link: Link) -> Link:
            place = address(link.next)
            while place[0]:
                link, place = place[0], address(place[0].next)
            return link

        def f(value: Word) -> Word:
            head, tail = new(Tagged), new(Link)
            head.next, tail.next, tail.value = tail, NULL, value
            head.small, head.tag, head.items[1] = -2, 5, head
            found = head.items[1] if value else NULL
            return last(found).value * head.small + head.tag
    """)
    assert compiled(translate([source]))(10) == -15


@pytest.mark.parametrize("is_wide", [False, True])
def test_complex_numbers_and_vectors(module, is_wide):
    source = module("""
        def scale(data: Word, factor: Complexes, total: Floats) -> None:
            store(data, splat(factor[1]) * load(data).conj())
            total[0] += load(data).sum().imag()

        def f(data: Word, factor: Word, total: Word, is_wide: Word) -> None:
            vector_if(is_wide, scale)(data, factor, total)
    """)
    data, total = np.array([1 + 2j, 3 - 1j, 5], COMPLEX64), np.ones(2)
    want, count = data.copy(), 2 if is_wide else 1
    want[:count] = (2 + 1j) * want[:count].conj()
    f = compiled(translate([source], Dialect(dtype=COMPLEX64, lanes=2, vectorized=[source])))
    f(data, np.array([0, 2 + 1j]), total, is_wide)
    assert data.tolist() == want.tolist()
    assert total.tolist() == [1 + want[:count].imag.sum(), 1]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("return link.tag", "`link` is a `Link`, so it has no field `tag`"),
        ("link.next.padding = 0", "`link.next` is a `Link`, so it has no field `padding`"),
        ("return link.value.next", "`link.value` is not a record"),
        ("return (link + 16).value", "`link + 16` is not a record"),
        ("link.next = other", "expected `Link`, not `Other`"),
        ("link = other", "expected `Link`, not `Other`"),
        ("tagged: Tagged = link", "expected `Tagged`, not `Link`"),
        ("return other", "expected `Link`, not `Other`"),
        ("f(link, link)", "expected `Other`, not `Link`"),
        ("f(link)", "`f` takes 2 arguments"),
        ("Tagged(link).items = 0", "is inline, and cannot be assigned"),
        ("link.value = 1j", "cannot hold a complex number"),
        ("x: float = 0", "unknown type `float`"),
        ("return missing", "unknown name `missing`"),
        ("return [link]", "not in the runtime's language"),
    ],
)
def test_a_mistake_is_an_error_that_names_its_line(module, statement, message):
    source = module(f"def f(link: Link, other: Other) -> Link:\n    {statement}")
    with pytest.raises(LanguageError) as caught:
        translate([source])
    place = f"routines.py:{len(PRELUDE.splitlines()) + 2}: "
    assert place in str(caught.value) and message in str(caught.value)


def test_every_parameter_needs_a_type(module):
    with pytest.raises(LanguageError, match="`x` of `f` has no type"):
        translate([module("def f(x) -> None:\n    return")])


def test_two_routines_cannot_share_a_name(module):
    source = module("def f(x: Word) -> None:\n    return")
    with pytest.raises(LanguageError, match="`f` is defined twice"):
        translate([source, source])
