"""Dense linear algebra in loops."""

import numpy as np

from kernels.registry import kernel, positive_definite, rand


@kernel(lambda n: (rand(n, n), rand(n, seed=1)), 500)
def gaussian_elimination(a, b):
    n = len(b)
    for k in range(n):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        if pivot != k:
            a[[k, pivot]] = a[[pivot, k]]
            b[k], b[pivot] = b[pivot], b[k]
        factors = a[k + 1 :, k] / a[k, k]
        a[k + 1 :, k:] -= factors[:, None] * a[k, k:]
        b[k + 1 :] -= factors * b[k]
    x = np.zeros(n)
    for i in reversed(range(n)):
        x[i] = (b[i] - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]
    return x


@kernel(lambda n: (positive_definite(n),), 400)
def cholesky(a):
    lower = np.zeros_like(a)
    for i in range(len(a)):
        for j in range(i + 1):
            rest = a[i, j] - np.dot(lower[i, :j], lower[j, :j])
            lower[i, j] = np.sqrt(rest) if i == j else rest / lower[j, j]
    return lower


@kernel(lambda n: (rand(2 * n, n),), 200)
def gram_schmidt(a):
    rows, columns = a.shape
    q, r = np.zeros((rows, columns)), np.zeros((columns, columns))
    for k in range(columns):
        r[k, k] = np.linalg.norm(a[:, k])
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, columns):
            r[k, j] = np.sum(q[:, k] * a[:, j])
            a[:, j] -= r[k, j] * q[:, k]
    return q, r


@kernel(lambda n: (rand(n * n),), 500)
def sparse_conjugate_gradient(b):
    def apply(v):
        result = 2.05 * v
        result[1:] -= v[:-1]
        result[:-1] -= v[1:]
        return result

    x, r = np.zeros_like(b), b.copy()
    p, rho, history = r.copy(), r @ r, []
    for _ in range(60):
        ap = apply(p)
        alpha = rho / (p @ ap)
        x += alpha * p
        r -= alpha * ap
        rho, previous = r @ r, rho
        history.append(np.sqrt(rho))
        if history[-1] < 1e-5:
            break
        p = r + rho / previous * p
    return x, np.array(history)


@kernel(lambda n: (rand(20 * n, 2),), 150)
def kalman_filter(observations):
    move = np.eye(4) + 0.1 * np.eye(4, k=2)
    observe, noise = np.eye(2, 4), 0.5 * np.eye(2)
    state, covariance = np.zeros(4), np.eye(4)
    track = np.empty((len(observations), 4))
    for t, z in enumerate(observations):
        state = move @ state
        covariance = move @ covariance @ move.T + 0.01 * np.eye(4)
        gain = covariance @ observe.T @ np.linalg.inv(observe @ covariance @ observe.T + noise)
        state = state + gain @ (z - observe @ state)
        covariance = (np.eye(4) - gain @ observe) @ covariance
        track[t] = state
    return track
