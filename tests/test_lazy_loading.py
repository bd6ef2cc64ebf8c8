"""`import qiln` loads only what `jit` needs, and the rest comes when it is first used."""

import ast
import importlib
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
from oracle import expression

import qiln
from qiln import ir

HERE = Path(__file__).parent


def test_a_first_call_loads_only_what_it_needs(script):
    loaded = script("""
        import gc, sys, numpy as np, qiln
        assert qiln.jit(lambda x: np.abs(x).sum())(np.ones(3)) == 3 and gc.isenabled()
        assert not hasattr(qiln, "absent") and not hasattr(qiln, "__wrapped__")
        print(*sys.modules)
    """).split()
    assert not {*ir.LAZY_PACKAGES, "qiln.transforms", "qiln.simulators", "numpy.random"} & {*loaded}


def test_a_collector_that_is_off_stays_off(script):
    assert (
        script("import gc; gc.disable(); import qiln; qiln.grad; print(gc.isenabled())")
        == "False\n"
    )


def test_type_checkers_see_the_objects_that_programs_get():
    tree = ast.parse(Path(qiln.__file__).read_text("utf-8"))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    for node in (node for node in imports if node.module.startswith("qiln.")):
        for alias in node.names:
            declared = getattr(importlib.import_module(node.module), alias.name)
            assert getattr(qiln, alias.asname or alias.name) is declared
    assert (qiln.jacobian, qiln.remat) == (qiln.jacrev, qiln.checkpoint)


def test_every_public_name_can_be_listed_and_imported(script):
    text = script("""
        import qiln
        listed = dir(qiln)
        from qiln import *
        assert {*qiln.__all__} <= {*listed} & {*globals()}
        print(Hadamard is qiln.Hadamard, hasattr(qiln, "Absent"))
    """)
    assert text == "True False\n"


def test_the_printer_knows_the_names_that_are_not_loaded(script):
    early = script("import qiln; print(*qiln.ir.FIXED)").split()
    late = script("import qiln; qiln.ir.load_everything(); print(*qiln.ir.FIXED)").split()
    assert {*late} - {*early} == {*ir.symbols.LAZY_FIXED}


def test_a_trace_may_be_the_first_to_use_a_part(script):
    text = script("""
        import warnings, numpy as np, qiln
        warnings.simplefilter("error")

        @qiln.jit
        def f(x):
            if x > 0:
                from qiln.lax import fori_loop
                x = fori_loop(0, 2, lambda _, y: y + qiln.grad(np.sin)(0.0), x)

            @qiln.qnode(qiln.device("default.qubit", wires=1))
            def circuit():
                qiln.RX(0 * x, 0)
                return qiln.expval(qiln.Z(0))

            return x + circuit()

        print(f(1.0), f(-1.0), f.stats.compiles)
    """)
    assert text == "4.0 0.0 1\n"


@pytest.mark.parametrize(
    "draw",
    [
        "np.random.default_rng(3).random()",
        "np.random.RandomState(3).rand()",
        "np.random.rand() * 0",
    ],
)
def test_a_trace_may_be_the_first_to_use_random_numbers(script, draw):
    text = script(f"""
        import numpy as np, qiln

        def f(x):
            return x + {draw}

        compiled = qiln.jit(f)
        print(compiled(1.0) == f(1.0))
        print(compiled.explain().count("Python"))
    """)
    compiled = qiln.jit(expression("x", f"x + {draw}"))
    with warnings.catch_warnings(action="ignore"):
        compiled(1.0)
    assert text == f"True\n{compiled.explain().count('Python')}\n"


def test_text_with_a_circuit_opens_first_thing(script):
    path = HERE / "text" / "format_1" / "circuit.qiln"
    text = script("import sys, qiln; print(qiln.parse(open(sys.argv[1]).read()).name)", path)
    assert text == qiln.parse(path.read_text("utf-8")).name + "\n"


@pytest.mark.parametrize("wrap", [qiln.grad, qiln.checkpoint, qiln.vmap])
def test_a_pickle_opens_first_thing(script, wrap):
    function, x = wrap(np.sum), np.ones(2)
    code = "import pickle, sys; f, x = pickle.loads(bytes.fromhex(sys.argv[1])); print(f(x))"
    assert script(code, pickle.dumps((function, x)).hex()) == f"{function(x)}\n"
