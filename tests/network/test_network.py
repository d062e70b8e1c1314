"""Networks against references that do not use the engine, in the cases that trouble users."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, Odd, assert_close, assert_equal, normal, random_batch, random_params
from jax.test_util import check_grads
from reference import reference_value_and_grad, run_episode, scan_cell

import jax_bptt as jb

pytestmark = pytest.mark.usefixtures("x64")

MODEL = jb.Network(jb.LSTM(3), jb.GRU(2), jb.Dense(2))
SMALL = jb.Network(jb.GRU(2))


@pytest.fixture
def params():
    return random_params(MODEL, 2)


def test_elman_is_the_classic_network():
    W, x0, targets = 0.7 * normal(0, 3, 3), normal(1, 3), normal(2, 6, 2)
    model, params = jb.Network(jb.Elman(3, bias=False)), ({"W": W, "U": np.zeros((3, 0))},)
    all_nodes = np.full((1, 6, 3), np.nan)
    all_nodes[0][:, [2, 0]] = targets
    batch, state = jb.Batch(np.zeros((1, 6, 0)), all_nodes), (x0[None],)
    value, grads = jb.value_and_grad(model, params, batch, state=state)
    (delta,) = jb.adjoint(model, params, batch, state=state)
    states = jb.classic.forward(W, x0, 6)
    assert_close(6 * value, jb.classic.loss(states, targets, [2, 0]))
    assert_close(6 * grads[0]["W"], jb.classic.gradient(W, x0, targets, [2, 0]))
    assert_close(6 * delta[0], jb.classic.adjoint(W, x0, states, targets, [2, 0]))


@pytest.mark.parametrize("seed", range(12))
def test_random_networks_shapes_lengths_and_resets(seed):
    random = np.random.default_rng(seed)
    kinds = [jb.Elman, jb.GRU, jb.LSTM, jb.Leaky, Odd, lambda n: jb.LearnedState(jb.GRU(n))]
    cells = [kinds[i](random.integers(1, 5)) for i in (seed % 6, random.integers(6))]
    first = jb.Bidirectional(cells[0]) if seed % 4 == 1 else cells[0]
    rest = [[], [cells[1]], [jb.Dense(3, jnp.tanh), cells[1]], [jb.Last()]][random.integers(4)]
    model = jb.Network(first, *rest, jb.Dense(2))
    rows, steps, features = random.integers(1, 4), random.integers(2, 14), random.integers(4)
    batch = random_batch(model, rows, steps, features, seed)
    lengths = np.append(random.integers(steps + 1, size=rows - 1), steps - 1)
    batch.inputs[np.arange(steps) >= lengths[:, None]] = np.nan
    batch.targets[random.random(batch.targets.shape) < 0.2] = np.nan
    weights = random.integers(3, size=batch.targets.shape[: None if seed % 2 else -1]) / 2 + 0.0
    resets = random.random((rows, steps)) < 0.12
    batch = batch._replace(lengths=lengths, resets=resets, weights=weights)
    params, method = random_params(model, features, seed), jb.BPTT(checkpoint=seed % 3 == 0)
    assert_close(
        jb.value_and_grad(model, params, batch, method=method),
        reference_value_and_grad(model, params, batch),
    )


@pytest.mark.parametrize("junk", [np.nan, np.inf, 1e300])
def test_padding_may_hold_anything(params, junk):
    inputs, weights = np.ones((1, 3, 2)), np.ones((1, 3))
    inputs[0, 2] = weights[0, 2] = junk
    padded = jb.Batch(inputs, inputs, [2], weights=weights)
    short = jb.Batch(inputs[:, :2], inputs[:, :2])
    assert_close(jb.value_and_grad(MODEL, params, padded), jb.value_and_grad(MODEL, params, short))


def test_an_unstable_cell_does_not_overflow_in_long_padding():
    model = jb.Network(jb.Elman(1, lambda z: z, bias=False))
    params = ({"W": np.full((1, 1), 100.0), "U": np.ones((1, 1))},)
    batch = jb.Batch(np.ones((1, 400, 1)), np.zeros((1, 400, 1)), [1])
    assert_close(
        jb.value_and_grad(model, params, batch),
        (0.5, ({"W": [[0.0]] * np.ones(1), "U": np.ones((1, 1))},)),
    )


def test_an_empty_row_does_not_feed_a_cell_zeros():
    class Normalising(jb.Elman):
        def step(self, params, state, inputs):
            return super().step(params, state, inputs / jnp.linalg.norm(inputs))

    model = jb.Network(Normalising(2))
    params, batch = random_params(model, 2), random_batch(model, 2, 3, 2, lengths=[2, 0])
    assert_close(
        jb.value_and_grad(model, params, batch), reference_value_and_grad(model, params, batch)
    )


def test_missing_target(params):
    inputs, targets = normal(0, 1, 2, 2), np.array([[[0.0, 0], [np.nan, np.nan]]])
    first = jb.value_and_grad(MODEL, params, jb.Batch(inputs[:, :1], targets[:, :1]))
    assert_close(jb.value_and_grad(MODEL, params, jb.Batch(inputs, targets)), first)


def test_each_ragged_row_is_as_if_alone(params):
    inputs, lengths = normal(0, 4, 5, 2), [4, 5, 4, 1]
    outputs, state = MODEL.apply(params, inputs, lengths=lengths)
    for row, n in enumerate(lengths):
        alone = inputs[row, :n]
        assert_close(outputs[row, :n], run_episode(MODEL, params, alone))
        assert not outputs[row, n:].any()
        expected = scan_cell(MODEL.layers[0], params[0], None, alone)[0]
        assert_close((state[0][0][row], state[0][1][row]), expected)


@pytest.mark.parametrize(("steps", "lengths"), [(3, [0, 0]), (0, None), (0, [0, 0])])
def test_empty_sequences(params, steps, lengths):
    batch = random_batch(MODEL, 2, steps, 2, lengths=lengths)
    start = jax.tree.map(lambda x: x + 0.5, MODEL.initial_state(params, 2))
    outputs, state = MODEL.apply(params, batch.inputs, start, lengths)
    assert_equal((outputs, state), (np.zeros((2, steps, 2)), start))
    assert_equal(
        jb.value_and_grad(MODEL, params, batch), (0.0, jax.tree.map(np.zeros_like, params))
    )


def test_streaming_in_chunks_with_resets(params):
    inputs, resets = normal(0, 2, 8, 2), np.arange(16).reshape(2, 8) % 7 == 5
    first, state = MODEL.apply(params, inputs[:, :4], resets=resets[:, :4])
    second, state = MODEL.apply(params, inputs[:, 4:], state, resets=resets[:, 4:])
    whole = MODEL.apply(params, inputs, resets=resets)
    assert_close((jnp.concatenate([first, second], 1), state), whole)


def test_no_gradient_crosses_a_reset(params):
    def last_output(inputs):
        return MODEL.apply(params, inputs, resets=[[0, 0, 1, 0]])[0][0, -1].sum()

    gradient = jax.grad(last_output)(normal(0, 1, 4, 2))
    assert gradient[0].any(-1).tolist() == [False, False, True, True]


@pytest.mark.parametrize("checkpoint", [False, True])
def test_truncation_is_stop_gradient_on_the_state(checkpoint):
    params, batch, cell = random_params(SMALL, 2), random_batch(SMALL, 1, 6, 2), SMALL.layers[0]

    def loss(params):
        state, total = None, 0
        for k in (0, 2, 4):
            state, y = scan_cell(cell, params[0], state, batch.inputs[0, k : k + 2])
            state, total = (
                jax.lax.stop_gradient(state),
                total + (y - batch.targets[0, k : k + 2]) ** 2,
            )
        return total.sum() / 12

    found = jb.value_and_grad(SMALL, params, batch, method=jb.BPTT(checkpoint, truncate=2))
    assert_close(found, jax.jit(jax.value_and_grad(loss))(params))


def test_lengths_do_not_recompile():
    chex.clear_trace_counter()
    sgd = optax.sgd(0.1)
    once = optax.GradientTransformation(sgd.init, chex.assert_max_traces(sgd.update, 1))
    trainer = jb.trainer(SMALL, once)
    state = trainer.init(SMALL.init(KEY, 2), KEY)
    for length in (5, 6, 7):
        state, _ = trainer.step(state, random_batch(SMALL, 1, 8, 2, lengths=[length]))
    assert state.step == 3


@pytest.mark.parametrize("given", [np.float64, np.int64, bool])
def test_runs_in_the_dtype_of_the_params(given):
    params, ones = random_params(SMALL, 2, dtype=np.float32), np.ones((1, 3, 2), given)
    state = (np.zeros((1, 2), given),)
    batch = jb.Batch(ones, ones, weights=ones)
    results = SMALL.apply(params, ones, state), jb.value_and_grad(SMALL, params, batch)
    assert {x.dtype for x in jax.tree.leaves(results)} == {np.dtype(np.float32)}
    assert_close(results[0][0][0], run_episode(SMALL, random_params(SMALL, 2), ones[0] * 1.0), 1e-6)


def test_second_derivatives_in_both_modes():
    params = random_params(SMALL, 1)

    def run(params, inputs, state):
        return SMALL.apply(params, inputs, state, lengths=[3, 2])

    check_grads(jax.jit(run), (params, normal(0, 2, 3, 1), (normal(1, 2, 2),)), order=2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "transform",
    [
        jax.grad,
        jax.jacfwd,
        jax.hessian,
        lambda f: lambda x: jax.vmap(jax.grad(f))(jax.tree.map(lambda a: jnp.stack([a, -a]), x)),
        lambda f: jax.grad(lambda x: jax.vmap(lambda s: f((x[0], s * x[1], x[2])))(x[1][0]).sum()),
    ],
    ids=["grad", "jacfwd", "hessian", "vmap of grad", "grad of vmap"],
)
def test_transforms_by_params_inputs_and_state(transform, dtype):
    model = jb.Network(jb.Elman(2))
    at = (
        random_params(model, 1, dtype=dtype),
        *(normal(1, *s).astype(dtype) for s in [(4, 1), (2,)]),
    )

    def engine(x):
        return (model.apply(x[0], x[1][None], (x[2][None],))[0] ** 2).sum()

    def plain(x):
        return (scan_cell(model.layers[0], x[0][0], x[2], x[1])[1] ** 2).sum()

    found, expected = (jax.jit(transform(f))(at) for f in (engine, plain))
    assert_close(found, expected, 1e-4 if dtype is np.float32 else 1e-10)


def test_delta_halves_with_each_step_back():
    model = jb.Network(jb.Elman(1, lambda z: z, bias=False))
    params, weights = ({"W": np.full((1, 1), 0.5), "U": np.zeros((1, 0))},), np.eye(5)[-1:]
    batch = jb.Batch(np.zeros((1, 5, 0)), np.zeros((1, 5, 1)), weights=weights)
    (delta,) = jb.adjoint(model, params, batch, lambda output, _: output)
    assert_equal(delta.ravel(), -(2.0 ** np.arange(-4, 1)))


def test_delta_of_each_layer_is_minus_the_gradient_by_its_state(params):
    batch = random_batch(MODEL, 1, 5, 2, lengths=[4])
    deltas, states = jb.adjoint(MODEL, params, batch), MODEL.states(params, batch.inputs)

    def loss_from(state):
        """The top layer's state after step 1 gives that step's output and all later ones."""
        now = MODEL.layers[2].apply(params[2], state[1][0], None)
        later = MODEL.apply(params, batch.inputs[:, 2:4], state)[0][0]
        return ((jnp.vstack([now, later]) - batch.targets[0, 1:4]) ** 2).sum() / 8

    gradient = jax.grad(loss_from)(jax.tree.map(lambda x: x[:, 1], states))
    assert_close((deltas[0][1][:, 1], deltas[1][:, 1]), (-gradient[0][1], -gradient[1]))
    assert not any(x[:, 4].any() for x in jax.tree.leaves(deltas))


def test_checkpoint_with_17_steps_in_blocks_of_4_sees_the_same_draws():
    model = jb.Network(jb.Dropout(0.3), jb.Leaky(3, noise=0.5), jb.Dropout(0.3), jb.Dense(1))
    params, batch = random_params(model, 2), random_batch(model, 2, 17, 2)
    blocked, whole = (
        jb.value_and_grad(model, params, batch, method=jb.BPTT(on), key=KEY) for on in (True, False)
    )
    assert_close(blocked, whole)
    direction = random_params(model, 2, seed=1)
    moved = (optax.tree.add_scale(params, h, direction) for h in (1e-6, -1e-6))
    ahead, behind = (jb.evaluate(model, p, batch, key=KEY) for p in moved)
    assert_close(optax.tree.vdot(whole[1], direction), (ahead - behind) / 2e-6, 1e-7)


def test_dropout_needs_a_key_and_draws_afresh_for_each_row_step_and_layer():
    model, ones = jb.Network(jb.Dropout(0.5), jb.Dropout(0.5)), np.ones((4, 50, 50))
    assert_equal(model.apply(({}, {}), ones)[0], ones)
    outputs = np.array(model.apply(({}, {}), ones, key=KEY)[0])
    assert set(np.unique(outputs)) == {0, 4}
    assert outputs.mean() == pytest.approx(1, abs=0.06)
    assert len(np.unique(outputs.reshape(200, 50), axis=0)) == 200


@pytest.mark.parametrize("tail", [[], [jb.Dropout(0.5), jb.Last()], [jb.Dense(2), jb.Last()]])
def test_bidirectional_reverses_only_what_is_not_padding(tail):
    model = jb.Network(jb.Bidirectional(jb.GRU(2)), *tail)
    params, inputs = random_params(model, 1), np.array([[[1.0], [2.0], [np.nan]]])
    outputs, ((_, backward),) = model.apply(params, inputs, lengths=[2])
    assert_close(outputs if tail else outputs[0, :2], run_episode(model, params, inputs[0, :2]))
    assert_close(backward[0], scan_cell(jb.GRU(2), params[0][1], None, inputs[0, 1::-1])[0])


def test_embed():
    model = jb.Network(jb.Embed(5, 3), jb.GRU(2))
    tokens = np.array([[4, 1, 4, -1], [0, 99, 99, 99]])
    params, batch = random_params(model, 1), jb.Batch(tokens, normal(0, 2, 4, 2), [3, 1])
    found = jb.value_and_grad(model, params, batch)
    assert_close(
        found, reference_value_and_grad(model, params, batch._replace(inputs=tokens[..., None]))
    )
    assert found[1][0]["table"].any(1).tolist() == [True, True, False, False, True]
    with pytest.raises(ValueError, match=r"tokens in 0\.\.4, but inputs\[0, 3, 0\] is -1"):
        model.apply(params, tokens)
    assert np.isnan(jax.jit(model.apply)(params, tokens)[0][:, -1]).all()


def test_penalty_on_activity_and_weights():
    model = jb.Network(jb.Bidirectional(jb.Elman(2)), jb.Elman(2), jb.Last())
    params, batch = random_params(model, 2), random_batch(model, 2, 4, 2, lengths=[4, 1])

    def penalty(params, states):
        return jnp.sum(states[0][1] ** 2) + jnp.sum(states[1] ** 2) + jnp.sum(params[1]["W"] ** 2)

    def by_hand(params):
        (_, back), top = model.states(params, batch.inputs, lengths=batch.lengths)
        squares = (back**2 + top**2).sum(-1)
        activity = (squares[0].sum() + squares[1, 0]) / 5
        return jb.evaluate(model, params, batch) + activity + jnp.sum(params[1]["W"] ** 2)

    found = jb.value_and_grad(model, params, batch, penalty=penalty)
    assert_close(found, jax.jit(jax.value_and_grad(by_hand))(params))
