"""What is particular to single layers, and the nests that have no meaning."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    KEY,
    assert_close,
    assert_equal,
    assert_near,
    host_or_skip,
    kernel_calls,
    normal,
    random_batch,
    random_params,
)
from reference import CausalConv, Swish

import jax_bptt as jb
from jax_bptt import GRU, Bidirectional, Concat, Dense, Embed, Last, Network, Residual, Select


def test_lru_is_the_complex_recurrence_and_starts_in_its_ring(x64):
    model, inputs = Network(jb.LRU(50, radii=(0.8, 0.9))), normal(0, 1, 6, 3)
    (p,) = jax.device_get(model.init(KEY, 3))
    eigenvalues = np.exp(-np.exp(p["log_decay"]) + 1j * np.exp(p["log_phase"]))
    assert 0.8 < abs(eigenvalues).min() < 0.82 and 0.88 < abs(eigenvalues).max() < 0.9
    assert_close(np.exp(p["log_gain"]), np.sqrt(1 - abs(eigenvalues) ** 2))
    B, C, x = p["B"][:50] + 1j * p["B"][50:], p["C"][:, :50] - 1j * p["C"][:, 50:], 0
    for u, y in zip(inputs[0], model.apply((p,), inputs)[0][0]):
        x = eigenvalues * x + np.exp(p["log_gain"]) * (B @ u)
        assert_close(y, (C @ x).real + p["D"] @ u)


def test_attention_does_not_overflow():
    model, inputs = Network(jb.Attention()), np.array([[[-3e4], [-2e4]], [[5e4], [1.0]]])
    params = ({"query": jnp.ones(1)},)
    assert_equal(model.apply(params, inputs)[0], np.array([[-2e4], [5e4]]))
    assert np.isfinite(jax.grad(lambda p: model.apply(p, inputs)[0].sum())(params)[0]["query"])


def test_truncation_cuts_the_cells_and_not_the_mean(x64):
    model, method = Network(jb.Elman(2), jb.Mean()), jb.BPTT(truncate=2)
    params, inputs = random_params(model, 1), normal(0, 2, 6, 1)
    pooled = jax.grad(lambda p: model.apply(p, inputs, method=method)[0].sum())(params)
    cell = Network(jb.Elman(2))
    by_hand = jax.grad(lambda p: cell.apply(p, inputs, method=method)[0].mean(1).sum())(params[:1])
    assert_close(pooled[:1], by_hand)


def test_nesting_changes_nothing_even_between_bidirectional_and_last(x64):
    both, inputs = Bidirectional(GRU(2)), normal(0, 2, 5, 1)
    flat, nested = (
        Network(both, Last(), Dense(2)),
        Network(Network(both), Network(Last(), Dense(2))),
    )
    params = random_params(flat, 1)
    expected = flat.apply(params, inputs, lengths=[5, 3])[0]
    assert_close(nested.apply((params[:1], params[1:]), inputs, lengths=[5, 3])[0], expected)


def test_a_layer_that_is_used_twice_has_its_own_weights_and_draws():
    noisy = Network(Dense(40), jb.Dropout(0.5))
    model = Network(Concat(noisy, noisy))
    ((first, second),) = model.init(KEY, 1)
    assert (first[0]["W"] != second[0]["W"]).all()
    halves = np.split(model.apply(((first, first),), np.ones((1, 1, 1)), key=KEY)[0], 2, 2)
    assert (halves[0] != halves[1]).any()


def test_the_new_layers_run_in_the_kernel():
    host_or_skip()
    block = Residual(jb.LayerNorm(), jb.LRU(8), CausalConv(6, 2), jb.MinGRU(4))
    pools = Concat(jb.Mean(), jb.Attention())
    model = Network(jb.Feedback(Dense(4), block, Dense(1)), Dense(5), pools)
    params, batch = model.init(KEY, 2), random_batch(model, 3, 6, 2)

    def gradient(kernel):
        return lambda p: jb.value_and_grad(model, p, batch, method=jb.BPTT(kernel=kernel))

    assert len(kernel_calls(gradient(True), params)) == 2
    assert_near(gradient(True)(params), gradient(False)(params), 1e-4)


@pytest.mark.slow
def test_a_deep_stack_runs_in_the_kernel():
    host_or_skip()
    model = Network(*[Residual(jb.LayerNorm(), GRU(8), Dense(8, jax.nn.gelu))] * 7)
    params, batch = model.init(KEY, 8), random_batch(model, 3, 6, 8)
    both = (
        jb.value_and_grad(model, params, batch, method=jb.BPTT(kernel=k)) for k in (True, False)
    )
    assert_near(*both, 1e-3)


def test_fit_takes_nan_only_where_feedback_replaces_it():
    def fit(model, column):
        inputs = np.ones((2, 4, 2))
        inputs[1, 2, column] = np.nan
        return jb.fit(model, jb.Batch(inputs, np.ones((2, 4, 1))), optax.sgd(0.1), 0)

    closed = jb.Feedback(Dense(1))
    assert fit(Network(closed), 0).step == 0
    for model, column in [(Network(closed), 1), (Network(Dense(1), closed), 0)]:
        with pytest.raises(ValueError, match=rf"data.inputs\[1, 2, {column}\] is nan"):
            fit(model, column)


def test_a_changed_setting_inside_a_nest_is_seen():
    gain = [1.0]

    class Scale(jb.Stateless):
        def apply(self, params, inputs, key):
            return gain[0] * inputs

    model, ones = Network(Bidirectional(Residual(Scale()))), np.ones((1, 1, 1))
    params = model.init(KEY, 1)
    assert model.apply(params, ones)[0].sum() == 4
    gain[0] = 2.0
    assert model.apply(params, ones)[0].sum() == 6


def test_nests_of_own_layers_that_trace_alike_are_told_apart():
    inputs, params = normal(0, 1, 3, 1), (({"slope": np.ones(1)}, {}),)
    assert Network(Network(Swish(), jb.Dropout(0))).apply(params, inputs)[0].shape == (1, 3, 2)
    assert Network(Network(Swish(), Last())).apply(params, inputs)[0].shape == (1, 2)


def test_layers_that_differ_only_over_several_steps_are_told_apart():
    @dataclasses.dataclass(frozen=True)
    class Rolled(jb.Layer):
        shift: int
        is_causal = False

        def advance(self, params, state, inputs, context):
            return jnp.roll(inputs, self.shift, 1), None

    inputs = np.arange(100.0).reshape(1, 100, 1)
    for shift in (1, 2, 65):
        assert_equal(Network(Rolled(shift)).apply(({},), inputs)[0], np.roll(inputs, shift, 1))


def test_tokens_stay_tokens_on_their_way_into_a_bidirectional_embedding():
    both, tokens = Bidirectional(Network(Embed(5, 2), jb.Elman(2))), np.array([[4, 0, 2]])
    params = random_params(Network(both), 1)
    found = Network(Select("words"), both).apply(({}, *params), {"words": tokens})[0]
    assert_near(found, Network(both).apply(params, tokens)[0])


NAMED = Network(Concat(Network(Select("shop"), Embed(5, 2)), Select("price")), Dense(1))
SIZES = {"shop": 1, "price": 3}


def test_pad_and_windows_take_dicts():
    rows = [{"shop": np.arange(n), "price": np.ones((n, 3))} for n in (2, 4)]
    padded = jb.pad(rows, [np.ones((n, 1)) for n in (2, 4)])
    cut = jb.windows(rows[1], np.ones((4, 1)), length=3)
    assert (padded.inputs["shop"].shape, padded.lengths.tolist()) == ((2, 4), [2, 4])
    assert cut.inputs["shop"].tolist() == [[0, 1, 2], [3, 0, 0]]
    assert np.isfinite(jb.evaluate(NAMED, NAMED.init(KEY, SIZES), cut))
    with pytest.raises(ValueError, match="same sequences and lengths"):
        jb.pad([{"shop": np.arange(2), "price": np.ones((3, 3))}])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (np.ones((1, 2, 3)), r"dict with the entries \['shop', 'price'\], but is not"),
        ({"shop": [[0, 1]]}, r"has only \['shop'\]"),
        ({"shop": [[0, 5]], "price": np.ones((1, 2, 3))}, r"inputs\['shop'\]\[0, 1, 0\] is 5"),
        ({"shop": [[0, 1]], "price": np.ones((1, 3, 3))}, "same batch and time"),
        ({"shop": [[0, 1]], "price": np.ones((1, 2, 4))}, r"should be \(1, 6\), but is \(1, 5\)"),
    ],
)
def test_bad_dicts_of_inputs(inputs, message):
    with pytest.raises(ValueError, match=message):
        NAMED.apply(random_params(NAMED, SIZES), inputs)


@pytest.mark.parametrize("sizes", [{"a": 4, "b": 20, "c": 1}, {"a": 0, "b": 2, "c": 3}])
def test_weights_for_joined_inputs_are_saved_without_their_sizes(sizes, tmp_path):
    normed, embedded = Network(Select("b"), jb.LayerNorm()), Network(Select("c"), Embed(3, 7))
    model = Network(Concat(Select("a"), normed, embedded), Dense(2))
    params = random_params(model, sizes, dtype=np.float32)
    jb.save(tmp_path / "model.npz", model, params)
    assert_equal(jb.load(tmp_path / "model.npz")[1], params)


def test_a_state_whose_size_the_weights_do_not_tell():
    pooled = Network(Concat(*(Network(Select(name), jb.Mean()) for name in "ab")), Dense(1))
    params = random_params(pooled, {"a": 3, "b": 2})
    with pytest.raises(ValueError, match="Give input_size"):
        pooled.initial_state(params, 1)
    assert pooled.initial_state(params, 1, {"a": 3, "b": 2})[0][1][0][0].shape == (1, 2)
    assert "Outputs" not in pooled.summary(params)


def test_a_mean_goes_on_counting_with_16_bit_weights():
    model = Network(Dense(1, bias=False), jb.Mean())
    params, state = ({"W": jnp.ones((1, 1), "bfloat16")}, {}), None
    for k in range(400):
        mean, state = model.apply(params, np.full((1, 1, 1), k >= 300), state)
    assert mean.dtype == "bfloat16" and mean[0, 0] == 0.25


def test_last_does_not_change_what_a_layer_of_ones_own_is_given(x64):
    class Centred(jb.Layer):
        is_causal = False

        def init(self, key, input_size):
            return Bidirectional(jb.Elman(1)).init(key, input_size)

        def advance(self, params, state, inputs, context):
            outputs = context.call(Bidirectional(jb.Elman(1)), params, None, inputs)[0]
            return outputs - outputs.mean(1, keepdims=True), None

    (params,), inputs = random_params(Network(Centred()), 1), normal(0, 1, 4, 1)
    last = Network(Centred(), Last()).apply((params, {}), inputs)[0]
    assert_close(last, Network(Centred()).apply((params,), inputs)[0][:, -1])


def test_dropout_keeps_the_marks_for_feedback():
    model, inputs = Network(jb.Dropout(0.5), jb.Feedback(Dense(1))), np.full((1, 20, 1), np.nan)
    params = random_params(model, 1)
    assert_near(model.apply(params, inputs, key=KEY), model.apply(params, inputs))


def test_entries_that_nothing_selects_are_no_part_of_a_run(tmp_path):
    def fit(steps, note):
        inputs = {"shop": [[0, 1]], "price": np.ones((1, 2, 3)), "note": [note]}
        return jb.fit(
            NAMED, jb.Batch(inputs, np.ones((1, 2, 1))), optax.sgd(0.1), steps, directory=tmp_path
        )

    assert fit(2, "first").history.loss[1] == fit(4, "second").history.loss[1]


def test_the_summary_counts_every_weight_once():
    model = Network(jb.Tied(Embed(1000, 4), Bidirectional(GRU(2))))
    rows = [line.split()[:3] for line in model.summary(random_params(model, 1)).splitlines()]
    assert rows[1:4] == [
        ["Tied", "1000", "4,088"],
        ["Embed", "4", "4,000"],
        ["Bidirectional", "4", "88"],
    ]
    assert rows[-1] == ["Total", "4,088"]


@dataclasses.dataclass(frozen=True)
class Forgetful(jb.Layer):
    result: str

    def advance(self, params, state, inputs, context):
        return inputs if self.result == "outputs" else (inputs, inputs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Network(Residual(Dense(4))), r"takes 3 features.* End it with Dense\(3\)"),
        (lambda: Residual(GRU(3), Last()), "must keep the time axis"),
        (lambda: Residual(Embed(3, 1)), "Put Embed and Select before it"),
        (lambda: Residual(), "at least one layer"),
        (lambda: Concat(GRU(2), Last()), "all branches must end the time axis"),
        (lambda: Concat(Select("a"), Dense(1)), "all of them must"),
        (lambda: Network(Dense(1), Concat(Select("a"))), "Select takes a dict"),
        (lambda: Network(Select("a")), "must be a dict"),
        (lambda: Network(Network(jb.Mean()), jb.Attention()), "needs a time axis"),
        (lambda: jb.Tied(GRU(2)), "an Embed first"),
        (lambda: Network(jb.Tied(Embed(5, 2), GRU(3))), r"End it with Dense\(2\)"),
        (lambda: Network(jb.Feedback(Dense(4))), "feeds back 4 outputs, but has only 3"),
        (lambda: jb.Feedback(Bidirectional(GRU(1))), "cannot look at the future"),
        (lambda: jb.Feedback(Embed(3, 1)), "one array of features"),
        (lambda: Bidirectional(Network(GRU(1), jb.Mean())), "ends the time axis"),
        (lambda: jb.LRU(2, radii=(0.5, 1)), "R < 1"),
        (lambda: Network(Forgetful("outputs")), r"must return a pair \(outputs, state\)"),
        (lambda: Network(Forgetful("state")), "the state of init_state"),
    ],
)
def test_a_nest_that_has_no_meaning_says_why(make, message):
    with pytest.raises(ValueError, match=message):
        make().init(KEY, 3)
