"""Programs in Catalyst's usual style run with only the decorator changed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pennylane as qml

import qiln


def close(got, want):
    for pair in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-9)


@qml.qnode(qml.device("default.qubit", wires=2))
def energy(params):
    qml.RX(params[0], 0)
    qml.RY(jnp.sin(params[1]) / 2, 1)
    qml.CNOT([0, 1])
    return qml.expval(0.5 * qml.Z(1) + 0.3 * qml.X(1))


def test_a_qnode_gives_jaxs_arrays_for_jaxs(agree):
    agree(energy, (jnp.array([0.4, 0.9]),), oracle=jax.jit(energy))


def test_an_eigensolver_with_a_loop_of_catalysts():
    optimizer = optax.sgd(0.4)

    def minimize(params, gradient, loop):
        def step(_, carry):
            params, state = carry
            updates, state = optimizer.update(gradient(energy)(params), state)
            return optax.apply_updates(params, updates), state

        return loop(step, (params, optimizer.init(params)))[0]

    start = jnp.array([0.4, 0.9])
    got = qiln.qjit(lambda p: minimize(p, qml.grad, lambda f, c: qml.for_loop(0, 3, 1)(f)(c)))(
        start
    )
    close(
        got,
        jax.jit(lambda p: minimize(p, jax.grad, lambda f, c: jax.lax.fori_loop(0, 3, f, c)))(start),
    )


def test_a_classifier_with_a_batch_and_a_compiled_step(agree):
    @qml.qnode(qml.device("default.qubit", wires=2))
    def circuit(x, weights):
        qml.AngleEmbedding(x, wires=range(2))
        qml.BasicEntanglerLayers(weights, wires=range(2))
        return qml.expval(qml.Z(0))

    optimizer = optax.adam(0.3)

    def loss(params, data, targets):
        predictions = jax.vmap(circuit, in_axes=(0, None))(data, params["weights"]) + params["bias"]
        return jnp.mean((targets - predictions) ** 2)

    def step(params, state, data, targets):
        value, slopes = jax.value_and_grad(loss)(params, data, targets)
        updates, state = optimizer.update(slopes, state)
        return optax.apply_updates(params, updates), state, value

    params = {"weights": jnp.ones((1, 2)), "bias": jnp.array(0.0)}
    data, targets = jnp.sin(jnp.arange(6.0)).reshape(3, 2), jnp.array([-0.2, 0.4, 0.35])
    agree(step, (params, optimizer.init(params), data, targets), oracle=jax.jit(step))


def test_a_circuit_that_fills_an_array_in_a_loop():
    @qiln.qjit
    @qml.qnode(qml.device("lightning.qubit", wires=3))
    def circuit(angle, n):
        angles = jnp.zeros(n)
        for i in range(n):
            angles = angles.at[i].set(angle * (i + 1))

        @qml.for_loop(0, n, 1)
        def rotate(i):
            qml.RX(angles[i], wires=jnp.array([2, 1, 0])[i])

        rotate()
        return [qml.expval(qml.Z(k)) for k in range(3)]

    close(circuit(0.3, 3), list(np.cos([0.9, 0.6, 0.3])))
    close(circuit(0.3, 2), list(np.cos([0.0, 0.6, 0.3])))
    assert circuit.stats.compiles == 1
