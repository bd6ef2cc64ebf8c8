"""Heat spreading through a plate: the same function in NumPy and compiled by qiln."""

from time import perf_counter

import numpy as np

import qiln


def diffuse(u, steps):
    v = u.copy()
    for _ in range(steps):
        v[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        u, v = v, u
    return u.mean()


def timed(function, size, steps):
    plate = np.zeros((size, size))
    plate[0] = 100.0
    start = perf_counter()
    return function(plate, steps), perf_counter() - start


def main():
    compiled = qiln.jit(diffuse)
    _, seconds = timed(compiled, 8, 1)
    loading = compiled.stats.times["load"]
    print(f"compile time: {(seconds - loading) * 1e3:.0f} ms")
    print(f"loading LLVM and qiln's runtime library, which the first run builds: {loading:.2f} s")
    for size in (200, 500, 800):
        expected, plain = timed(diffuse, size, 200)
        result, fast = timed(compiled, size, 200)
        np.testing.assert_allclose(result, expected)
        print(
            f"{size} x {size}: mean temperature {result:.6f}, NumPy {plain * 1e3:.0f} ms, "
            f"qiln {fast * 1e3:.1f} ms, speed-up {plain / fast:.1f}x"
        )
    print(f"compiled {compiled.stats.compiles} time for all sizes")


if __name__ == "__main__":
    main()
