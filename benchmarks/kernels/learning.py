"""Neural layers and clustering."""

import numpy as np

from kernels.registry import kernel, rand


def softmax(z):
    e = np.exp(z - z.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def network(n):
    parameters = {"w1": rand(32, 64) / 4, "b1": np.zeros(64), "w2": rand(64, 10) / 4}
    return parameters, rand(10 * n, 32), np.arange(10 * n) % 10, 20


@kernel(network, 400)
def train_perceptron(parameters, x, labels, epochs):
    losses, rows = [], np.arange(len(x))
    for _ in range(epochs):
        hidden = np.tanh(x @ parameters["w1"] + parameters["b1"])
        error = softmax(hidden @ parameters["w2"])
        losses.append(-np.log(error[rows, labels]).mean())
        error[rows, labels] -= 1
        back = (error @ parameters["w2"].T) * (1 - hidden**2)
        gradients = {"w1": x.T @ back, "b1": back.sum(axis=0), "w2": hidden.T @ error}
        for name, gradient in gradients.items():
            parameters[name] -= 0.1 * gradient / len(x)
    return losses


@kernel(lambda n: (rand(n, 64), rand(3, 64, 64, seed=1) / 8), 700)
def attention_block(x, weights):
    normal = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
    q, k, v = ((normal @ w).reshape(len(x), 4, -1).transpose(1, 0, 2) for w in tuple(weights))
    scores = q @ k.transpose(0, 2, 1) / np.sqrt(q.shape[-1])
    scores = np.where(np.tri(len(x), dtype=bool), scores, -np.inf)
    y = x + (softmax(scores) @ v).transpose(1, 0, 2).reshape(x.shape)
    return 0.5 * y * (1 + np.tanh(0.7978845608 * (y + 0.044715 * y**3)))


@kernel(lambda n: (rand(8, 2 * n + 2, 2 * n + 2, 8), rand(3, 3, 8, 16, seed=1)), 48)
def convolution_layer(images, filters):
    count, height, width, _ = images.shape
    size = len(filters)
    height, width = height - size + 1, width - size + 1
    out = np.zeros((count, height, width, filters.shape[-1]))
    for i in range(size):
        for j in range(size):
            out += np.tensordot(images[:, i : i + height, j : j + width], filters[i, j], axes=1)
    pooled = np.maximum(out, 0).reshape(count, height // 2, 2, width // 2, 2, -1)
    return pooled.max(axis=(2, 4))


@kernel(lambda n: (rand(50 * n, 8), 6), 400)
def k_means(points, k):
    centres = points[:k].copy()
    for _ in range(15):
        labels = ((points[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
        moved = np.array([points[labels == c].mean(axis=0) for c in range(k)])
        if np.allclose(moved, centres):
            break
        centres = moved
    return centres, np.bincount(labels, minlength=k)
