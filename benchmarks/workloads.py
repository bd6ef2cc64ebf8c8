"""The programs of the race, in plain NumPy, and the arguments that each is timed with."""

import numpy as np


def rand(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape)


def small(x, y):
    for _ in range(8):
        y = np.abs(y - x) * 0.5
    return y.sum()


def map_reduce(x):
    return np.sum(np.sin(2 * x) * np.exp(-0.5 * x * x) + x)


def stencil(u, v, steps):
    for _ in range(steps):
        v[1:-1, 1:-1] = 0.6 * u[1:-1, 1:-1] + 0.1 * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        )
        u, v = v, u
    return u.sum()


def branchy(limit):
    """Binary greatest common divisors."""
    total = 0
    for start in range(1, limit):
        a, b = start, 1_000_003
        while a != 0:
            if a % 2 == 0:
                a //= 2
            elif a < b:
                a, b = b - a, a
            else:
                a -= b
        total += b
    return total


def recurrence(rate, steps):
    x = 0.1
    for _ in range(steps):
        x = x + 1e-4 * (np.cos(x) - rate * x)
    return x


def indexed_writes(a):
    for i in range(1, len(a)):
        a[i] = 0.5 * a[i - 1] + i
    return a[-1]


def running_mix(x):
    a = x.copy()
    for i in range(1, len(a)):
        a[i] = np.sin(a[i]) + 0.5 * a[i - 1] * a[i]
    return a.sum()


def perceptron(layers, x, y):
    for w, b in layers[:-1]:
        x = np.tanh(x @ w + b)
    w, b = layers[-1]
    return np.mean((x @ w + b - y) ** 2)


def deep_step(x):
    for k in range(2, 10):
        x = np.sin(x * k) * np.cos(x)
    return x


def deep_loop(x, steps, step):
    for _ in range(steps):
        x = step(x)
    return x.sum()


ARGUMENTS = {
    "small": lambda: (rand(4), rand(4)),
    "map_reduce": lambda: (rand(5_000_000),),
    "stencil": lambda: (rand(800, 800), rand(800, 800), 100),
    "branchy": lambda: (300_000,),
    "recurrence": lambda: (2.0, 100_000),
    "indexed_writes": lambda: (rand(1_000_000),),
}


GRADIENTS = {
    "recurrence": ARGUMENTS["recurrence"],
    "running_mix": lambda: (rand(1_000_000),),
    "stencil": ARGUMENTS["stencil"],
    "perceptron": lambda: (
        [(rand(m, n) / 8, rand(n)) for m, n in ((64, 128), (128, 128), (128, 10))],
        rand(256, 64),
        rand(256, 10),
    ),
}
"""Each is differentiated in its first argument."""


def long_function(lines):
    """The source of a function with so many lines, in blocks of ten that are all different."""
    block = """\
    y = np.abs(y - x) * 0.{k} + s
    if y[0] > {k}:
        s += y.sum() / {k}
    else:
        x[0] = s * 0.5
    for i in range(n):
        x[i] += np.sin(y[i] + {k})
    y[1:] = x[:-1] * 0.25
    v{k} = x.max() - {k}
    s = min(s + v{k}, 1.0)
"""
    blocks = "".join(block.format(k=k + 1) for k in range(lines // 10))
    return f"import numpy as np\ndef f(x, y, n):\n    s = 0\n{blocks}    return s\n"


def nested_loops(depth):
    """The source of a function whose loops, each with work of its own, nest so deep."""
    lines = ["import numpy as np", "def f(x, y, n):", "    s = 0"]
    for k in range(1, depth + 1):
        work = [f"y = y * 0.{k} + x", f"x[i{k}] += y.sum()", f"if s < {k}: s += x[0]"]
        lines += ["    " * k + f"for i{k} in range(n):", *("    " * (k + 1) + w for w in work)]
    return "\n".join([*lines, "    return s", ""])
