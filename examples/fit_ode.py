"""Fits the four rates of a predator-prey model to noisy counts, through an adaptive ODE solver.

The solver is plain Python, with a `while` loop whose steps depend on the rates.
"""

import numpy as np
from scipy.optimize import minimize

import qiln

TRUE_RATES = np.array([1.1, 0.4, 0.4, 0.1])
START = np.array([10.0, 5.0])
TIMES = np.linspace(0.5, 15, 30)


def slope(y, rates):
    prey, predators = y
    birth, eaten, death, fed = rates
    return np.array([prey * (birth - eaten * predators), predators * (fed * prey - death)])


def solve(rates, y, times, tolerance=1e-7):
    """Bogacki and Shampine's method of order 3, which estimates its error with one of order 2."""
    path, t, h = np.empty((len(times), len(y))), 0.0, 0.1
    for k, until in enumerate(times):
        while t < until:
            step = min(h, until - t)
            k1 = slope(y, rates)
            k2 = slope(y + step / 2 * k1, rates)
            k3 = slope(y + 3 * step / 4 * k2, rates)
            ahead = y + step * (2 * k1 + 3 * k2 + 4 * k3) / 9
            gap = step * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * slope(ahead, rates)) / 72
            # The choice of step is no part of the model, so it takes no part in the gradient.
            error = qiln.lax.stop_gradient(np.max(np.abs(gap) / (1 + np.abs(y))) / tolerance)
            if error <= 1:
                y, t = ahead, t + step
            h = step * min(5.0, 0.9 * (error + 1e-10) ** (-1 / 3))
        path[k] = y
    return path


def misfit(log_rates, counts):
    return np.mean(np.log(solve(np.exp(log_rates), START, TIMES) / counts) ** 2)


def main():
    noise = np.random.default_rng(0).normal(0, 0.02, (len(TIMES), 2))
    counts = qiln.jit(solve)(TRUE_RATES, START, TIMES) * np.exp(noise)
    guess = np.log([1.0, 0.5, 0.5, 0.12])
    fit = minimize(qiln.value_and_grad(misfit), guess, args=(counts,), jac=True, method="BFGS")
    print(f"true rates   {TRUE_RATES}")
    print(f"fitted rates {np.exp(fit.x).round(3)}, after {fit.nfev} gradients")
    assert np.allclose(np.exp(fit.x), TRUE_RATES, rtol=0.03)


if __name__ == "__main__":
    main()
