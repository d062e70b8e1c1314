"""Seeded random steps of the kind that the kernel must take, at random sizes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

WIDTHS = [1, 2, 3, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 64, 65, 100, 129]
ROWS = [1, 1, 2, 3, 4, 5, 7, 8, 13, 16, 33, 70, 141]
STEPS = [1, 2, 3, 7, 20, 37, 130]
UNARY = [
    jnp.tanh,
    jnp.sin,
    jax.nn.sigmoid,
    jax.nn.relu,
    jax.nn.gelu,
    jax.nn.silu,
    jax.nn.elu,
    jax.nn.softplus,
    jax.nn.leaky_relu,
    jax.nn.hard_tanh,
    jax.nn.softmax,
    jax.nn.log_softmax,
    lambda x: 1 - x / 2,
    lambda x: jnp.exp(-(x**2)),
    lambda x: x * jax.lax.rsqrt(1 + jnp.mean(x**2, -1, keepdims=True)),
    lambda x: x - x.max(-1, keepdims=True),
    lambda x: x.mean(-1, keepdims=True),
    lambda x: x + jax.lax.stop_gradient(jnp.tanh(x)),
]
BINARY = [jnp.add, jnp.subtract, jnp.maximum, lambda a, b: a * jnp.tanh(b)]


class Problem(NamedTuple):
    """`step(weights, state, inputs)`, with its arguments and the cotangents of a scan of it."""

    step: object
    weights: list
    start: list
    inputs: dict
    seed: int

    def results_and_gradients(self, scan, **options):
        """The gradient is by the weights, the first state and the inputs."""

        def loss(weights, start, series):
            inputs = self.inputs | {"series": series}
            results = scan(lambda x, u: self.step(weights, x, u), start, inputs, **options)
            random, leaves = np.random.default_rng(self.seed), jax.tree.leaves(results)
            used = [y for y in leaves if random.random() < 0.7] or leaves
            return sum(jnp.sum(y * random.normal(size=y.shape)) for y in used), results

        gradient = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))
        return gradient(self.weights, self.start, self.inputs["series"])[::-1]


def random_problem(seed):
    random = np.random.default_rng(seed)
    rows, steps, batched = random.choice(ROWS), random.choice(STEPS), random.random() < 0.85
    batch = (rows,) if batched else ()

    def normal(*shape):
        return random.normal(size=shape).astype(np.float32)

    start = [normal(*batch, width) for width in random.choice(WIDTHS, random.integers(1, 4))]
    inputs = {
        "series": [normal(steps, *batch, n) for n in random.choice(WIDTHS, random.integers(1, 3))],
        "flag": random.random((steps, *batch, 1)) < 0.8,
        "time": np.arange(steps, dtype=np.int32),
    }
    weights = []

    def weight(*shape):
        weights.append(normal(*shape) / np.float32(np.sqrt(np.prod(shape[:-1]))))
        return weights[-1]

    jax.eval_shape(_Step(seed, weight), start, jax.tree.map(lambda u: u[0], inputs))

    def step(weights, state, inputs):
        each = iter(weights)
        return _Step(seed, lambda *shape: next(each))(state, inputs)

    return Problem(step, weights, start, inputs, seed)


class _Step:
    """It makes the same choices whenever it is built, and asks `weight` for each weight."""

    def __init__(self, seed, weight):
        self.random, self.weight, self.matrices = np.random.default_rng(seed), weight, []

    def __call__(self, state, inputs):
        self.inputs, self.values = inputs, [*inputs["series"], *state]
        makers = [self.product, self.unary, self.binary, self.join, self.cut, self.scale]
        makers += [self.product, self.unary, self.select, self.noise]
        for _ in range(self.random.integers(2, 12)):
            self.values.append(self.pick(makers)(self.recent()))
        bounded = self.pick([jnp.tanh, jnp.tanh, lambda x: jnp.minimum(jnp.maximum(x / 2, -1), 1)])
        following = [bounded(self.of_width(x.shape[-1], self.recent())) for x in state]
        if self.random.random() < 0.3:
            following = [jnp.where(inputs["flag"], a, b) for a, b in zip(following, state)]
        if len(state) > 1 and self.random.random() < 0.3:
            following[0] = self.of_width(state[0].shape[-1], state[1])
        self.values += following
        return following, [self.pick(makers)(self.recent()), self.pick(self.values)]

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def recent(self):
        return self.pick(self.values[-3:] if self.random.random() < 0.6 else self.values)

    def of_width(self, width, x):
        return x if x.shape[-1] == width else self.product(x, width)

    def product(self, x, width=None):
        fitting = [W for W in self.matrices if len(W) == x.shape[-1] and width in (None, len(W.T))]
        if fitting and self.random.random() < 0.5:
            return x @ self.pick(fitting)
        W = self.weight(x.shape[-1], width or self.pick(WIDTHS))
        self.matrices += [W, W.T]
        return x @ W

    def unary(self, x):
        return self.pick(UNARY)(x)

    def binary(self, x):
        other = self.pick(self.values)
        return self.pick(BINARY)(x, self.of_width(x.shape[-1], jnp.tanh(other)))

    def join(self, x):
        return jnp.concatenate([x, self.pick(self.values)], -1)

    def cut(self, x):
        first, last = np.sort(self.random.integers(x.shape[-1], size=2))
        if last > first and self.random.random() < 0.5:
            self.values += jnp.split(x, [last], -1)
        return x[..., first : last + 1]

    def scale(self, x):
        return x * self.weight() + self.weight(x.shape[-1])

    def select(self, x):
        condition = self.inputs["flag"] & (self.inputs["time"] % 3 != 1)
        return jnp.where(condition, x, self.of_width(x.shape[-1], self.recent()))

    def noise(self, x):
        key = jax.random.fold_in(jax.random.key(0), self.inputs["time"])
        if self.random.random() < 0.5:
            return x + jax.random.normal(key, x.shape) / 4
        return jnp.where(jax.random.bernoulli(key, 0.7, x.shape), x, 0)
