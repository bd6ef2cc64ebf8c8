"""No way to reach an outside object serves a value that has changed since."""

import collections
import dataclasses
import enum
import functools
import multiprocessing
import operator
import pathlib
import threading
import types
import warnings
import weakref

import numpy as np
from scenarios import Thing, X, around, imported, scenario

import qiln


@scenario
def test_an_object_as_a_key(jit):
    hydrogen, carbon = Thing("H"), Thing("C")
    mass = {hydrogen: 1.0, carbon: 12.0}
    f = jit(lambda atom, v: mass[atom] * v)
    return f(hydrogen, 1.0), f(carbon, 1.0)


@scenario
def test_an_attribute_of_a_member_of_a_set(jit):
    a = Thing(1.0)
    things = {a}
    return around(jit(lambda: sum(o.k for o in things)), lambda: setattr(a, "k", 3.0))


@scenario
def test_a_subclass_of_dict(jit):
    class Config(dict):
        pass

    f = jit(lambda config, x: x * config.get("k"))
    return f(Config(k=1.0), 1.0), f(Config(k=5.0), 1.0)


@scenario(compiles=2)
def test_a_subclass_of_list(jit):
    class L(list):
        def total(s):
            return sum(s)

    items = L([1, 2])

    @jit
    def f(items, v):
        items.append(v)
        return items.total(), items[0], len(items), [2 * a for a in items]

    return f(items, 3), f(items, 4.0)


@scenario(compiles=1)
def test_the_standard_containers(jit):
    d = collections.OrderedDict(a=1.0)
    dd = collections.defaultdict(float)
    dq = collections.deque([1.0], maxlen=2)

    @jit
    def f(x):
        dd["k"] += x
        dq.append(x)
        return sum(d.values()) * x + dd["z"] + np.mean(dq)

    a = f(1.0)
    d["b"] = 2.0
    return a, f(2.0), dict(dd), list(dq)


@scenario
def test_sorted_objects(jit):
    things = [Thing(1.0), Thing(2.0)]
    return around(jit(lambda: sorted(things)[0].k), lambda: setattr(things[1], "k", -3.0))


@scenario(compiles=2)
def test_keys_of_sorted_and_max(jit):
    class T:
        def __init__(s, k):
            s.k = k

    ts = [T(3.0), T(1.0)]
    f = jit(lambda: sorted(ts, key=lambda t: t.k)[0].k + max(ts, key=operator.attrgetter("k")).k)
    a = f()
    ts[0].k = -1.0
    return a, f()


@scenario
def test_a_property_of_an_enum(jit):
    units = {"scale": 1.0}

    class Kind(enum.Enum):
        A = 1

        @property
        def weight(self):
            return self.value * units["scale"]

    return around(jit(lambda: Kind.A.weight), lambda: units.update(scale=4.0))


@scenario
def test_tuples_of_objects_compared(jit):
    a, b = Thing(1), Thing(2)
    f = jit(lambda p, q: (p, 1) == (q, 1))
    return f(a, b), f(a, a)


@scenario(compiles=1)
def test_replace_and_attrgetter(jit):
    @dataclasses.dataclass(frozen=True)
    class P:
        a: float
        b: float

    f = jit(lambda p: operator.attrgetter("a", "b")(dataclasses.replace(p, a=p.b * 2)))
    return f(P(1.0, 2.0)), f(P(3.0, 4.0))


@scenario(compiles=1)
def test_weak_references(jit):
    class T:
        pass

    t = T()
    t.k = 1.0
    r = weakref.ref(t)
    p = weakref.proxy(t)
    f = jit(lambda: r().k + p.k)
    a = f()
    t.k = 5.0
    return a, f()


@scenario(compiles=1)
def test_a_buffer(jit):
    b = bytearray(b"ab")

    @jit
    def f(k):
        b[0] += k
        return b[0], np.frombuffer(b, "u1").sum(), np.array(b)

    return f(1), f(1)


@scenario
def test_a_write_to_a_shared_buffer(jit):
    shared = multiprocessing.RawArray("d", 2)

    def f(v):
        np.frombuffer(shared)[0] = v

    jit(f)(3.0)
    return shared[0]


@scenario
def test_a_mapping_proxy(jit):
    settings = {"k": 1.0}
    view = types.MappingProxyType(settings)
    return around(jit(lambda: view["k"]), lambda: settings.update(k=4.0))


@scenario
def test_a_cache_that_is_cleared(jit):
    settings = {"k": 1.0}
    get = functools.cache(lambda: settings["k"])
    return around(jit(lambda: get()), lambda: (settings.update(k=3.0), get.cache_clear()))


@scenario(compiles=1)
def test_a_cached_property(jit):
    class C:
        def __init__(s):
            s.a = 2.0

        @functools.cached_property
        def b(s):
            s.a += 1
            return s.a * 2

    c = C()
    f = jit(lambda c, x: x * c.b + c.a)
    return f(c, 1.0), f(c, 1.0), c.a


@scenario
def test_an_installed_package_of_the_users(jit, tmp_path, monkeypatch):
    source = "GAIN = 2.0\ndef amplify(x):\n    return x * GAIN"
    lab = imported(tmp_path / "site-packages", monkeypatch, "mylab", source)
    f = jit(lambda x: lab.amplify(x))
    return around(lambda: f(1.0), lambda: setattr(lab, "GAIN", 5.0))


@scenario
def test_a_module_with_a_standard_name(jit, tmp_path, monkeypatch):
    source = """
        class Wave:
            def __init__(self):
                self.a = 2.0
            @property
            def power(self):
                return self.a ** 2
    """

    def f(w, a):
        w.a = a
        return w.power

    return jit(f)(imported(tmp_path / "project", monkeypatch, "wave", source).Wave(), 5.0)


@scenario(compiles=1)
def test_a_mutable_default(jit):
    def acc(v, store=[]):  # noqa: B006
        store.append(v)
        return len(store)

    f = jit(lambda v: acc(v))
    return f(1), f(2)


@scenario(compiles=2)
def test_an_attribute_of_a_function(jit):
    def g(x):
        g.calls += 1
        return x

    g.calls = 0
    f = jit(lambda x: g(x) + g(x))
    return f(1), f(2), g.calls


@scenario
def test_a_copy_of_an_outside_deque(jit):
    recent = collections.deque([1])
    return around(jit(lambda: list(recent)), lambda: recent.append(2))


def test_an_installed_package_is_native_and_differentiable(tmp_path, monkeypatch):
    source = "def clip(x):\n    return x * x if x > 0 else 0.0"
    lab = imported(tmp_path / "site-packages", monkeypatch, "mylab", source)
    with warnings.catch_warnings(action="error"):
        assert qiln.grad(lambda x: lab.clip(x))(3.0) == 6


def test_numpy_in_a_folder_of_any_name(script, tmp_path):
    (target := tmp_path / "target").mkdir()
    for folder in pathlib.Path(np.__file__).parent.parent.glob("numpy*"):
        (target / folder.name).symlink_to(folder)
    text = """
        import sys, warnings
        sys.path.insert(0, sys.argv[1])
        import numpy as np, qiln
        warnings.simplefilter("error")
        f = qiln.jit(lambda x: np.sum(np.ones(len(x)) + x) + np.linalg.norm(x))
        print(np.__file__.startswith(sys.argv[1]), f(np.zeros(3)))
    """
    assert script(text, str(target)) == "True 3.0\n"


@scenario
def test_a_later_registration_with_singledispatch(jit):
    kind = functools.singledispatch(lambda v: 0)
    f = jit(lambda n: kind(n))
    return around(functools.partial(f, 1), lambda: kind.register(int, lambda v: 3))


@scenario
def test_a_subclass_of_list_that_calls_its_base(jit):
    class Doubling(list):
        def append(self, value):
            super().append(value * 2)

    return list(jit(lambda items, v: items.append(v) or items)(Doubling([1.0]), 4.0))


@scenario
def test_attributes_that_a_base_class_keeps(jit):
    class Bunch(dict):
        __getattr__, __setattr__ = dict.get, dict.__setitem__

    class Local(threading.local):
        t = 0.0

    @jit
    def f(state, n):
        for _ in range(n):
            state.t += 0.5
        return state.t

    bunch, local = Bunch(t=0.0), Local()
    return f(bunch, 2), f(bunch, 3), dict(bunch), vars(bunch), f(local, 2), f(local, 3), local.t


@scenario
def test_a_class_that_counts_its_instances(jit):
    class Particle:
        count, known = 0, weakref.WeakSet()

        def __init__(self):
            Particle.count += 1
            Particle.known.add(self)

    kept = []

    @jit
    def f(x):
        for v in x:
            if v > 1:
                kept.append(Particle())
        return Particle.count, len(Particle.known)

    return f(X), f(X)


@scenario(compiles=4)
def test_objects_sorted_by_a_float_that_changes(jit):
    things = [Thing(3.0), Thing(1.0), Thing(2.0)]

    @jit
    def f(step):
        least = sorted(things, key=operator.attrgetter("k"))[0]
        least.k += step
        return least.k

    return [f(0.7) for _ in range(8)]


@scenario
def test_the_attributes_of_an_enums_members(jit):
    class Element(enum.Enum):
        H, C = 1, 12

        def __init__(self, mass):
            self.mass = mass

    f = jit(lambda names: sum(Element[name].mass for name in names))
    return around(functools.partial(f, "HC"), lambda: setattr(Element.H, "mass", 2))


@scenario
def test_a_default_for_absent_attributes_runs_only_when_asked(jit):
    asked = []

    class Defaults:
        def __getattr__(self, name):
            asked.append(name)
            return 1.0

    given = Defaults()

    @jit
    def f(n):
        for i in range(n):
            given.a = given.missing + i
        return given.a

    return f(1), f(3), asked


@scenario
def test_an_outside_list_that_a_branch_has_chosen(jit):
    numbers = [1, 2.5]

    @jit
    def f(n):
        chosen = [0, 0.5]
        if n > 0:
            chosen = numbers
        return chosen

    return f(1) is numbers, f(0)
