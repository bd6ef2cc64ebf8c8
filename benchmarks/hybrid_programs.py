"""Programs in Catalyst's usual style, for the race and for the tests.

Each takes the `compiler`, which is the module `catalyst` or `qiln`, and gives a compiled function
and its arguments. They expect JAX to compute in 64 bits, as it does once Catalyst is imported.
"""

import jax
import jax.numpy as jnp
import optax
import pennylane as qml

PROGRAMS = {}


def program(build):
    PROGRAMS[build.__name__] = build
    return build


def on(wires, **options):
    return qml.qnode(qml.device("lightning.qubit", wires=wires), **options)


@program
def eigensolver(compiler, qubits=3, layers=1, steps=3):
    """Adam looks for the ground state of an Ising chain. This is the training loop of the race."""
    couplings = [qml.Z(i) @ qml.Z(i + 1) for i in range(qubits - 1)]
    fields = [qml.X(i) for i in range(qubits)]
    hamiltonian = qml.Hamiltonian([-1.0] * len(couplings) + [-0.7] * qubits, couplings + fields)
    optimizer = optax.adam(0.05)

    @on(qubits, diff_method="adjoint")
    def energy(weights):
        @compiler.for_loop(0, layers, 1)
        def layer(k):
            @compiler.for_loop(0, qubits, 1)
            def rotate(i):
                qml.RY(weights[k, i, 0], wires=i)
                qml.RZ(weights[k, i, 1], wires=i)

            @compiler.for_loop(0, qubits - 1, 1)
            def entangle(i):
                qml.CNOT(wires=[i, i + 1])

            rotate()
            entangle()

        layer()
        return qml.expval(hamiltonian)

    @compiler.qjit
    def train(weights):
        @compiler.for_loop(0, steps, 1)
        def descend(_, weights, state):
            updates, state = optimizer.update(compiler.grad(energy)(weights), state)
            return optax.apply_updates(weights, updates), state

        weights, _ = descend(weights, optimizer.init(weights))
        return weights, energy(weights)

    return train, (jax.random.normal(jax.random.key(0), (layers, qubits, 2)),)


@program
def max_cut(compiler):
    """QAOA on a weighted graph, with momentum, in `fori_loop`."""
    edges = {(0, 1): 1.0, (1, 2): 0.5, (2, 3): 1.5, (0, 2): 0.8}
    cost = qml.Hamiltonian(list(edges.values()), [qml.Z(a) @ qml.Z(b) for a, b in edges])
    optimizer = optax.sgd(0.02, momentum=0.9)

    @on(4)
    def circuit(angles):
        for wire in range(4):
            qml.Hadamard(wire)
        for gamma, beta in zip(angles["gamma"], angles["beta"], strict=True):
            for pair, weight in edges.items():
                qml.IsingZZ(2 * weight * gamma, wires=pair)
            for wire in range(4):
                qml.RX(2 * beta, wires=wire)
        return qml.expval(cost)

    def step(_, carry):
        angles, state = carry
        updates, state = optimizer.update(compiler.grad(circuit)(angles), state)
        return optax.apply_updates(angles, updates), state

    @compiler.qjit
    def solve(angles):
        return jax.lax.fori_loop(0, 3, step, (angles, optimizer.init(angles)))[0]

    return solve, ({"gamma": jnp.array([0.2, 0.4]), "beta": jnp.array([-0.5, -0.3])},)


@program
def classifier(compiler):
    """One step of training on a batch, with templates and a loss of optax's."""
    optimizer = optax.adamw(0.1, eps=1e-4)

    @on(2, diff_method="adjoint")
    def circuit(x, weights):
        qml.AngleEmbedding(x, wires=range(2))
        qml.BasicEntanglerLayers(weights, wires=range(2), rotation=qml.RY)
        return qml.expval(qml.Z(0))

    def loss(params, x, label):
        return optax.l2_loss(circuit(x, params["weights"]) + params["bias"], label)

    @compiler.qjit
    def update(params, state, data, labels):
        each = compiler.vmap(lambda x, label: compiler.grad(loss)(params, x, label))(data, labels)
        slopes = jax.tree.map(lambda rows: rows.mean(axis=0), each)
        updates, state = optimizer.update(slopes, state, params)
        return optax.apply_updates(params, updates), state, slopes

    params = {"weights": jnp.array([[0.1, 0.7], [0.9, -0.6]]), "bias": jnp.array(0.1)}
    data, labels = jnp.array([[0.3, 1.2], [2.1, -0.4], [-1.0, 0.8]]), jnp.array([1.0, -1.0, 1.0])
    return update, (params, optimizer.init(params), data, labels)


@program
def teleportation(compiler):
    """Whatever the measurements give, the corrections leave the state on the last wire."""

    @compiler.qjit
    @on(3)
    def teleport(direction):
        x, y, z = direction / jnp.linalg.norm(direction)
        qml.RY(jnp.arccos(z), wires=0)
        qml.RZ(jnp.arctan2(y, x), wires=0)
        qml.Hadamard(1)
        qml.CNOT([1, 2])
        qml.CNOT([0, 1])
        qml.Hadamard(0)
        phase, flip = compiler.measure(0), compiler.measure(1)
        qml.cond(flip, qml.PauliX)(wires=2)
        qml.cond(phase, qml.PauliZ)(wires=2)
        return qml.expval(qml.X(2)), qml.expval(qml.Y(2)), qml.expval(qml.Z(2))

    return teleport, (jnp.array([1.0, -2.0, 2.0]),)


@program
def until_converged(compiler):
    """Clipped descent in a `while_loop`, with `value_and_grad` and the parameter-shift rule."""
    optimizer = optax.chain(optax.clip_by_global_norm(0.8), optax.sgd(0.9))

    @on(2, diff_method="parameter-shift")
    def energy(angles):
        qml.RX(angles[0], wires=0)
        qml.RY(angles[1], wires=1)
        qml.CNOT([0, 1])
        return qml.expval(qml.Z(1))

    @compiler.qjit
    def minimize(angles, tolerance):
        @compiler.while_loop(lambda angles, state, value, count: value + 1 > tolerance)
        def descend(angles, state, _, count):
            value, slopes = compiler.value_and_grad(energy)(angles)
            updates, state = optimizer.update(slopes, state)
            return optax.apply_updates(angles, updates), state, value, count + 1

        angles, _, value, count = descend(angles, optimizer.init(angles), 1.0, 0)
        return angles, value, count

    return minimize, (jnp.array([0.4, 1.5]), 1e-3)


@program
def random_search(compiler):
    """SPSA from a random start, with keys split in the loop and a history filled by `.at[]`."""

    @on(2)
    def energy(angles):
        qml.Rot(*angles, wires=0)
        qml.CRY(angles[0] * angles[2], wires=[0, 1])
        return qml.expval(qml.X(0) + 0.5 * qml.Z(1))

    @compiler.qjit
    def search(key):
        key, first = jax.random.split(key)

        @qml.for_loop(0, 4, 1)
        def step(i, key, angles, history):
            key, draw = jax.random.split(key)
            shift = 0.1 * jnp.sign(jax.random.normal(draw, (3,)))
            above, below = energy(angles + shift), energy(angles - shift)
            angles = angles - 0.2 / jnp.sqrt(i + 1) * (above - below) / (2 * shift)
            return key, angles, history.at[i].set((above + below) / 2)

        _, angles, history = step(key, jax.random.normal(first, (3,)), jnp.zeros(4))
        return angles, history

    return search, (jax.random.PRNGKey(7),)


@program
def born_machine(compiler):
    """Fits probabilities by finite differences, at a rate that follows a schedule."""
    optimizer = optax.sgd(optax.exponential_decay(0.5, transition_steps=1, decay_rate=0.8))

    @on(2)
    def model(angles):
        qml.RY(angles[0], wires=0)
        qml.RY(angles[1], wires=1)
        qml.CRY(angles[2], wires=[0, 1])
        return qml.probs()

    def divergence(angles, target):
        return jnp.sum(target * jnp.log(target / model(angles)))

    @compiler.qjit
    def fit(angles, logits):
        target, state = jax.nn.softmax(logits), optimizer.init(angles)
        for _ in range(2):
            slopes = compiler.grad(divergence, method="fd", h=1e-4)(angles, target)
            updates, state = optimizer.update(slopes, state)
            angles = optax.apply_updates(angles, updates)
        return angles, model(angles)

    return fit, (jnp.array([1.0, 1.3, 0.5]), jnp.array([0.2, -0.4, 1.0, 0.0]))


@program
def kernel_regression(compiler):
    """A matrix of overlaps, from nested loops and `adjoint`, and its ridge regression."""

    def embed(x):
        qml.RY(x[0], wires=0)
        qml.RX(x[1], wires=1)
        qml.IsingXX(jnp.prod(x), wires=[0, 1])

    @on(2)
    def overlap(a, b):
        embed(a)
        qml.adjoint(embed)(b)
        return qml.probs(wires=[0, 1])

    @compiler.qjit
    def regress(points, values):
        n = len(points)

        @compiler.for_loop(0, n, 1)
        def rows(i, gram):
            @compiler.for_loop(0, i, 1)
            def columns(j, gram):
                entry = overlap(points[i], points[j])[0]
                return gram.at[i, j].set(entry).at[j, i].set(entry)

            return columns(gram)

        gram = rows(jnp.eye(n))
        return gram, jnp.linalg.solve(gram + 0.1 * jnp.eye(n), values)

    return regress, (jnp.array([[0.1, 0.9], [1.4, -0.3], [-0.8, 0.5]]), jnp.array([1.0, -1.0, 0.5]))


@program
def grover(compiler):
    """Python's own loops and branches under `autograph`, for a computed number of rounds."""

    def reflect(bits):
        for i in range(3):
            if bits[i] == 0:
                qml.PauliX(i)
        qml.ctrl(qml.PauliZ, control=[0, 1])(2)
        for i in range(3):
            if bits[i] == 0:
                qml.PauliX(i)

    def mix():
        for i in range(3):
            qml.Hadamard(i)

    @on(3)
    def amplify(bits, rounds):
        mix()
        for _ in range(rounds):
            reflect(bits)
            mix()
            reflect(jnp.zeros(3, dtype=int))
            mix()
        return qml.probs()

    @compiler.qjit(autograph=True)
    def find(bits):
        probabilities = amplify(bits, jnp.floor(jnp.pi / 4 * jnp.sqrt(8)).astype(int))
        return jnp.argmax(probabilities), probabilities

    return find, (jnp.array([1, 1, 0]),)


@program
def least_squares(compiler):
    """A Gauss-Newton step from a circuit's `jacobian`, which `cond` shortens if it is too long."""

    @on(2, diff_method="parameter-shift")
    def model(angles):
        qml.RY(jnp.pi * jnp.tanh(angles[0]), wires=0)
        qml.RX(angles[1] ** 2, wires=1)
        qml.CNOT([0, 1])
        return qml.probs(wires=[0, 1])

    @compiler.qjit
    def improve(angles, target, radius):
        slopes = compiler.jacobian(model)(angles)
        step = jnp.linalg.inv(slopes.T @ slopes) @ slopes.T @ (target - model(angles))
        length = jnp.linalg.norm(step)

        @compiler.cond(length > radius)
        def limited():
            return step * radius / length

        @limited.otherwise
        def limited_else():
            return step

        return angles + limited(), slopes

    return improve, (jnp.array([0.3, 0.9]), jnp.array([0.4, 0.1, 0.1, 0.4]), 0.1)
