"""Writes a sample pickle of each kind: `python pickle_samples.py FOLDER`.

Each file holds a function, arguments for it, and its result. A released format's samples are never
written again. A new format gets a new folder.
"""

import linecache
import pickle
import sys
from pathlib import Path

CELL = '''
import numpy as np
import qiln
from qiln import RY, grad

GAIN, TABLE, x = 3, np.array([1.0, 2.0, 4.0]), np.array([0.5, -1.0, 2.0])

def helper(v, floor=0.0):
    return v if v > floor else floor

@qiln.jit(static_argnames="power", abstracted_axes={0: "n"}, limits={"depth": 300}, checks=False)
def function(x, power=2):
    """Sums."""
    total = 0.0
    for k in range(len(x)):
        total += helper(x[k]) ** power * TABLE[k]
    return GAIN * total

def counter(step):
    count = 0
    def closure(v):
        nonlocal count
        count += step
        return v + count
    return closure

class Model:
    def __init__(self):
        self.__weights, self.step = TABLE.copy(), qiln.jit(self.predict)

    def predict(self, x):
        return (self.__weights * x).sum() if x[0] > 0 else 0.0

@qiln.custom_jvp
def forward(v):
    return np.sin(v)

forward.defjvps(lambda t, result, v: 10 * t)

@qiln.custom_vjp
def backward(v):
    return np.sin(v)

backward.defvjp(lambda v: (np.sin(v), v), lambda v, g: (g * v,))

class Cosines(qiln.Interpreter):
    pass

Cosines.register("sin")(lambda self, v: np.cos(v))

H = 0.5 * qiln.Z("a") @ qiln.X(1) + qiln.Y(1)
A = qiln.Hermitian(np.diag([1.0, 3.0]), "a")
undo, ref = qiln.adjoint(lambda a: RY(a / 2, "a")), qiln.new_ref(np.ones(2))

@qiln.passes.cancel_inverses
@qiln.qnode(qiln.device("default.qubit", wires=["a", 1]), diff_method="parameter-shift")
def circuit(a):
    RY(a, "a")
    undo(a)
    qiln.RX(a, 1)
    return qiln.expval(H), qiln.expval(A)

@qiln.qnode(qiln.device("default.qubit", wires=1, shots=10, seed=1))
def sampled():
    qiln.X(0)
    return qiln.sample(wires=0)

program = qiln.capture(lambda v: np.cumsum(v) * TABLE[1])(x)
SAMPLES = {
    "function": (function, (x, 3)),
    "closure": (qiln.jit(counter(2)), (1,)),
    "method": (Model().step, (x,)),
    "seeded": (qiln.jit(lambda: np.random.default_rng().random(), seed=5), ()),
    "pipelines": (qiln.jit(lambda v: v + 1, pipelines=[("own", ["simplify", lambda p: p])]), (x,)),
    "grad": (qiln.value_and_grad(qiln.checkpoint(lambda u, v: (u * v).sum()), argnums=1), (x, x)),
    "hessian": (qiln.hessian(lambda v: (v**3).sum()), (x,)),
    "vmap": (qiln.vmap(lambda u, v: grad(helper)(u) * v, in_axes=(0, None), out_axes=1), (x, x)),
    "custom": (grad(lambda v: forward(v) + backward(v) + ref[0]), (0.5,)),
    "interpreter": (Cosines()(lambda v: np.sin(v)), (x,)),
    "program": (qiln.jit(program), (x,)),
    "qnode": (circuit, (0.3,)),
    "shots": (sampled, ()),
}
'''

if __name__ == "__main__":
    # Run as a notebook's cell, the samples name no file of this machine.
    folder, names = Path(sys.argv[1]), vars(sys.modules["__main__"])
    del names["__file__"]
    linecache.cache["<cell>"] = len(CELL), None, CELL.splitlines(keepends=True), "<cell>"
    exec(compile(CELL, "<cell>", "exec"), names)
    for name, (function, args) in names["SAMPLES"].items():
        data = pickle.dumps((function, args), 4)
        (folder / f"{name}.pickle").write_bytes(data + pickle.dumps(function(*args), 4))
