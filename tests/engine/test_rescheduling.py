"""What the engine reschedules and what it leaves alone, on random steps against `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_close, assert_near, equations, normal, temporary_bytes
from jax import lax

import jax_bptt as jb


def with_rule(backward, function=lambda x: x, forward=None):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda x: ((forward or function)(x), x), lambda x, g: (backward(x, g),))
    return wrapped


surrogate = with_rule(lambda x, g: jnp.where(abs(x) < 1, g / (1 + x**2), 0), jnp.sign)
halved = with_rule(lambda x, g: g / 2)
clipped = with_rule(lambda x, g: g.clip(-0.05, 0.05))
pushed = with_rule(lambda x, g: g + x / 10)
two_faced = with_rule(lambda x, g: g, jnp.tanh, jnp.sin)
straight = jax.custom_jvp(jnp.tanh)
straight.defjvps(lambda dx, y, x: dx)
clipped_slope = jax.custom_jvp(jnp.sin)
clipped_slope.defjvps(lambda dx, y, x: dx * jnp.cos(clipped(x)))
rounding = jax.custom_jvp(lambda x: x)
rounding.defjvp(lambda x, dx: (x[0] * 0.9, dx[0]))


class Step:
    """It draws the same pieces whenever it is traced. Every value is a vector of three."""

    def __init__(self, seed, pieces, closure):
        self.seed, self.pieces, self.closure = seed, pieces, closure

    def __call__(self, carry, now):
        self.random, self.carry, self.now = np.random.default_rng(self.seed), carry, now
        self.key, draw = jax.random.split(carry["key"])
        self.values = [self.closure["v"], carry["kept"][0], now["u"], *carry["x"]]
        for _ in range(self.random.integers(3, 9)):
            self.values.append(getattr(self, self.pick(self.pieces))(self.value()))
        x = [jnp.tanh(self.values[-1] + self.matrix() @ carry["x"][1]), jnp.sin(self.value())]
        counters = {"n": carry["n"] + 1, "clock": carry["clock"] + 0.7, "key": draw}
        return {**carry, "x": x, **counters}, (self.value(), self.value()[0], carry["n"])

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def value(self):
        return self.pick(self.values[-2:] if self.random.random() < 0.5 else self.values)

    def matrix(self):
        return self.pick([self.closure["W"], self.carry["kept"], self.closure["W"].T])

    def product(self, x):
        return self.pick([lambda W: W @ x, lambda W: x @ W])(self.matrix())

    def activation(self, x):
        return self.pick([jnp.tanh, jax.nn.relu, jax.nn.softplus, jnp.cumsum, straight])(x)

    def mix(self, x):
        return x * jnp.cos(self.value()) + lax.stop_gradient(self.value()) / 4

    def call(self, x):
        wrap = self.pick([jax.jit, jax.checkpoint])
        W, y = wrap(lambda W, x: (1.5 * W, jnp.sin(x)))(self.matrix(), x)
        return self.pick(self.rules)(W) @ y

    def integers(self, x):
        return self.matrix()[(self.carry["n"] + self.now["k"]) % 3] * x.at[self.now["k"]].add(1)

    def noise(self, x):
        return x * jax.random.bernoulli(self.key, 0.7, (3,)) + jax.random.normal(
            self.key, (3,), x.dtype
        )

    def rule(self, x):
        return self.pick(self.rules)(x)

    def branch(self, x):
        W = self.matrix()
        return lax.cond(self.now["u"][0] > 0, lambda: jnp.tanh(W @ x), lambda: x / 2)

    def loops(self, x):
        W = self.matrix()
        both = x, self.carry["clock"]
        x, clock = lax.fori_loop(0, 2, lambda _, c: (jnp.tanh(W @ c[0]), c[1] + 0.5), both)
        return x * lax.while_loop(lambda t: t > 2, lambda t: t - 2, clock)

    def sort(self, x):
        return lax.sort_key_val(self.now["u"], x)[1]

    @property
    def rules(self):
        safe = [halved, surrogate, straight, jax.nn.relu]
        return safe if self.pieces is SAFE else [*safe, clipped, pushed, two_faced, rounding]


SAFE = ["product", "activation", "mix", "call", "integers", "noise", "rule"]
ANY = [*SAFE, "call", "rule", "rule", "branch", "loops", "sort"]


def compare(seed):
    random, dtype = np.random.default_rng(seed), np.float32 if seed % 4 < 2 else np.float64
    steps, pieces = random.choice([1, 2, 9, 41]), ANY if seed % 2 else SAFE
    shapes = (3, 3), (3, 3), (3,), (2, 3), (steps, 3)
    point = [jnp.asarray(random.normal(size=shape) / 2, dtype) for shape in shapes]
    options = {"reverse": bool(random.integers(2))}
    by = tuple(map(int, np.flatnonzero(random.random(5) < 0.7))) or (0,)

    def loss(scan, W, kept, v, x0, u):
        start = {"x": [*x0], "kept": kept, "n": 0, "clock": dtype(0), "key": KEY}
        inputs = {"u": u, "k": np.arange(steps) % 3}
        end, ys = scan(Step(seed, pieces, {"W": W, "v": v}), start, inputs, **options)
        results = [*end["x"], end["kept"], *ys]
        return sum(jnp.sin(y + i).sum() for i, y in enumerate(results[seed % 3 : -1])), results

    def everything(scan):
        function = functools.partial(loss, scan)
        names = {e.primitive.name for e, _ in equations(jax.make_jaxpr(function)(*point).jaxpr)}
        found = function(*point), jax.value_and_grad(function, by, has_aux=True)(*point)
        if "custom_vjp_call" in reverse_only or "custom_vjp_call" in names:
            reverse_only.add("custom_vjp_call")
            return found
        return found, jax.jvp(lambda *x: function(*x)[0], point, point)

    reverse_only = set()
    expected = jax.jit(lambda: everything(lax.scan))()
    scan = functools.partial(jb.scan, checkpoint=bool(random.integers(2)))
    found = jax.jit(lambda: everything(scan))()
    assert_near(found, expected, 2e-4 if dtype is np.float32 else 1e-10)
    assert pieces is ANY or is_rescheduled(functools.partial(loss, jb.scan), *point)


def is_rescheduled(function, *arguments):
    return "scan" not in {e.primitive.name for e in jax.make_jaxpr(function)(*arguments).eqns}


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 8)) for n in range(48)]
)
def test_random_steps(seed):
    with jax.enable_x64(seed % 4 >= 2):
        compare(seed)


def total(scan, activation, w, **options):
    def step(x, u):
        return jnp.tanh(activation(w * x + u)), None

    return scan(step, jnp.ones(8), jnp.float32(normal(0, 30, 8)), **options)[0].sum()


@pytest.mark.parametrize("activation", [halved, surrogate, straight, jax.checkpoint(jnp.sin)])
def test_linear_rules_and_remat_are_rescheduled(activation):
    assert is_rescheduled(functools.partial(total, jb.scan, activation), 0.5)


@pytest.mark.parametrize(
    "activation", [clipped, pushed, two_faced, rounding, clipped_slope, jnp.sort]
)
def test_what_is_not_known_to_be_safe_is_left_alone(activation):
    assert not is_rescheduled(functools.partial(total, jb.scan, activation), 0.5)


@pytest.mark.parametrize("way", ["in the carry", "behind jit"])
def test_a_clipped_weight_is_clipped_at_every_step(way):
    helper = jax.jit(lambda w, u: (w + 0, u))

    def step(w, carry, u):
        weight = carry[1] if way == "in the carry" else helper(w, u)[0]
        return (carry[0] + clipped(weight) * u, carry[1]), None

    gradient = jax.grad(lambda w: jb.scan(functools.partial(step, w), (0.0, w), np.ones(100))[0][0])
    assert_close(gradient(1.0), np.float32(100 * 0.05), 1e-5)


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("where", ["step", "result", "forward rule", "backward rule"])
def test_callbacks_fire_once_for_each_step(where, checkpoint):
    seen = []

    def noted(x):
        jax.debug.callback(seen.append, x)
        return x

    def through_host(x):
        return x + jax.pure_callback(lambda x: seen.append(x) or x, x, lax.stop_gradient(x))

    activation = {
        "step": noted,
        "result": through_host,
        "forward rule": with_rule(lambda x, g: g, forward=noted),
        "backward rule": with_rule(lambda x, g: noted(g)),
    }[where]
    found = jax.value_and_grad(lambda w: total(jb.scan, activation, w, checkpoint=checkpoint))(0.5)
    jax.effects_barrier()
    assert len(seen) == 30
    assert_near(found, jax.value_and_grad(functools.partial(total, lax.scan, activation))(0.5))


def test_a_ref_as_the_inputs_in_reverse():
    ref = jax.new_ref(jnp.zeros(3))
    jb.scan(lambda k, place: (k + 1, place.set(k)), 0.0, ref, reverse=True)
    assert ref[...].tolist() == [2, 1, 0]


def test_refs_work_with_checkpointing():
    def result(scan, w):
        count = jax.new_ref(jnp.zeros(()))

        def counting(x):
            count[...] += 1
            return x / count[...]

        return total(scan, counting, w), count[...]

    gradient = jax.value_and_grad(result, 1, has_aux=True)
    found = gradient(functools.partial(jb.scan, checkpoint=True), 0.5)
    assert found[0][1] == 30
    assert_near(found, gradient(lax.scan, 0.5))


@pytest.mark.parametrize(
    ("activation", "checkpoint"),
    [(clipped, "auto"), (lambda x: jax.debug.callback(print, x[0]) or x, True)],
    ids=["auto", "callback"],
)
def test_a_step_that_is_left_alone_is_still_checkpointed(activation, checkpoint):
    def loss(w):
        def step(x, _):
            return jnp.tanh(activation(w * x)), None

        return jb.scan(step, jnp.ones(1000), length=10**5, checkpoint=checkpoint)[0].sum()

    assert temporary_bytes(jax.grad(loss), 0.5) < 10 * 2**20
