"""Metrics, `score`, `predict`, the monitor, the callback and the plot."""

import functools

import jax
import numpy as np
import optax
import pytest
from helpers import assert_close, assert_equal, normal, random_batch, random_params

import jax_bptt as jb
from jax_bptt.metrics import absolute_error, accuracy
from jax_bptt.training.data import parts

MODEL = jb.Network(jb.GRU(3), jb.Dense(4))
PARAMS = random_params(MODEL, 2, dtype=np.float32)
LENGTHS = np.array([6, 1, 0, 9, 4, 9, 2])
DATA = random_batch(MODEL, 7, 9, 2, lengths=LENGTHS)
LIVE = np.arange(9) < LENGTHS[:, None]
LINE, ONES = jb.Network(jb.Dense(1, bias=False)), np.ones((1, 1, 1), np.float32)
SAME = ({"W": ONES[0]},)
fit_line = functools.partial(
    jb.fit, LINE, (ONES, ONES), optax.sgd(0.1), params=({"W": 0 * ONES[0]},)
)


@functools.cache
def outputs():
    return np.asarray(MODEL.apply(PARAMS, DATA.inputs, lengths=LENGTHS)[0])


def unequal_batches(batch):
    """Each is only as long as its longest row."""
    parts = [jax.tree.map(lambda x, rows=rows: x[rows], batch) for rows in np.s_[:3, 3:4, 4:]]
    return [
        jax.tree.map(lambda x, b=b: x[:, : b.lengths.max()] if x.ndim > 1 else x, b) for b in parts
    ]


def test_accuracy_is_exact_for_ragged_rows_missing_labels_and_any_division():
    labels = np.random.default_rng(0).integers(0, 4, (7, 9)).astype(float)
    labels[0, 2], weights = np.nan, np.abs(normal(0, 7, 9)).round()
    data = DATA._replace(targets=np.where(LIVE, labels, -100), weights=weights)
    expected = (outputs().argmax(2) == labels)[LIVE & (labels == labels) & (weights > 0)].mean()
    metrics = {"right": accuracy, "nats": jb.losses.cross_entropy}
    loss = jb.evaluate(MODEL, PARAMS, data, jb.losses.cross_entropy)
    for given, size in [(data, None), (data, 3), (unequal_batches(data), None)]:
        scores = jb.score(MODEL, PARAMS, given, metrics, size)
        assert scores == {"right": expected, "nats": pytest.approx(float(loss), 1e-6)}
        assert type(scores["right"]) is float


def test_accuracy_of_several_logits_is_a_share_of_all_answers():
    targets = np.where(normal(0, 7, 9, 4) > 1, np.nan, normal(1, 7, 9, 4) > 0)
    expected = ((outputs() > 0) == targets)[LIVE[..., None] & (targets == targets)].mean()
    assert jb.score(MODEL, PARAMS, DATA._replace(targets=targets), {"": accuracy})[""] == expected
    assert (
        jb.score(LINE, SAME, ([[[2], [-1], [3], [0]]], [[1, 0, 0, 0]]), {"": accuracy})[""] == 0.75
    )
    logits = np.array([[1, 1, 0], [1, 1, 0], [0, np.nan, 0]])
    assert accuracy(logits, [0, 1, 1]).tolist() == [True, False, False]


def test_validation_measures_the_loss_and_the_metrics_alike_from_arrays_and_loaders():
    misses = (outputs() - DATA.targets)[LIVE]
    metrics = {"error": absolute_error, "worst": lambda y, d: abs(y - d).max()}
    for given in (DATA, unequal_batches(DATA)):
        history = jb.fit(
            MODEL, DATA, optax.sgd(0.1), 0, params=PARAMS, validation=given, metrics=metrics
        ).history
        assert_close(history.validation_loss, (misses**2).sum(1).mean(keepdims=True) / 2, 1e-6)
        expected = {"error": abs(misses).sum(1), "worst": abs(misses).max(1)}
        assert_close(history.metrics, {k: x.mean(keepdims=True) for k, x in expected.items()}, 1e-6)


def test_predict_gives_what_apply_does():
    resets = normal(0, 7, 9) > 1
    assert_close(jb.predict(MODEL, PARAMS, DATA, 3), outputs(), 1e-6)
    assert_close(jb.predict(MODEL, PARAMS, unequal_batches(DATA)), outputs(), 1e-6)
    assert_close(
        jb.predict(MODEL, PARAMS, (DATA.inputs, DATA.targets), lengths=LENGTHS), outputs(), 1e-6
    )
    state = (normal(0, 7, 3),)
    found = jb.predict(MODEL, PARAMS, list(DATA.inputs), 3, resets=resets, state=state)
    assert_close(found, MODEL.apply(PARAMS, DATA.inputs, state, resets=resets)[0], 1e-6)
    assert type(found) is np.ndarray and jb.predict(MODEL, PARAMS, DATA.inputs[:0]).shape == (
        0,
        9,
        4,
    )

    model = jb.Network(jb.Select("word"), jb.Embed(5, 2), jb.Bidirectional(jb.GRU(2)), jb.Last())
    inputs, params = (
        {"word": np.arange(21).reshape(7, 3) % 5, "id": "unused"},
        random_params(model, {"word": 1}),
    )
    assert_close(jb.predict(model, params, inputs, 4), model.apply(params, inputs)[0], 1e-6)


def test_long_rows_are_taken_a_stretch_at_a_time(monkeypatch):
    for name, value in {"_NUMBERS": 32 * 16, "_LEAST_ROWS": 4, "_LEAST_STEPS": 1}.items():
        monkeypatch.setattr(parts, name, value)
    assert_close(jb.predict(MODEL, PARAMS, DATA), outputs(), 1e-6)
    expected = abs(outputs() - DATA.targets)[LIVE].sum(1).mean()
    assert_close(jb.score(MODEL, PARAMS, DATA, {"": absolute_error}), {"": expected}, 1e-6)
    inputs = DATA.inputs.copy()
    inputs[5, 6, 1] = np.inf
    with pytest.raises(ValueError, match=r"from row 4 and step 4: .*\[1, 2, 1\] is inf"):
        jb.score(MODEL, PARAMS, DATA._replace(inputs=inputs), {"": absolute_error})


@pytest.mark.parametrize(
    ("data", "metrics", "message"),
    [
        (DATA, [accuracy], "dict of functions by name"),
        (DATA, {}, "at least one"),
        (DATA._replace(targets=np.eye(4)[LIVE * 1]), {"a": accuracy}, "one-hot"),
        (DATA._replace(targets=np.full((7, 9), 4)), {"a": accuracy}, r"'a'.*labels in 0..3"),
        (DATA, {"a": accuracy}, "between 0 and 1"),
        (DATA._replace(targets=np.ones((7, 9, 2))), {"a": accuracy}, "one target for each logit"),
        (DATA._replace(targets=np.ones((7, 9))), {"e": absolute_error}, "of the output's shape"),
        (DATA._replace(lengths=0 * LENGTHS), {"e": absolute_error}, "No target in data counts"),
        (DATA._replace(targets=DATA.targets[:6]), {"e": absolute_error}, "shape"),
        ([DATA, DATA._replace(lengths=LENGTHS + 1)], {"e": absolute_error}, "batch 2.*0..9"),
    ],
)
def test_bad_scores(data, metrics, message):
    with pytest.raises(ValueError, match=message):
        jb.score(MODEL, PARAMS, data, metrics)


def test_the_monitor_chooses_the_weights_and_ends_the_run_also_after_a_resume(tmp_path):
    metrics = {"error": absolute_error, "near": lambda y, _: -abs(y - 0.5)}
    options = {"validation": (ONES, ONES), "validate_every": 2, "patience": 3, "metrics": metrics}
    fit = functools.partial(fit_line, **options, monitor="near", maximize=True)
    run = fit()
    assert (run.step, run.stopped) == (6, "no better validation near in 3 tries")
    assert_close(run.history.metrics["error"], 0.9 ** np.arange(0, 13, 2), 1e-6)
    fit(9, directory=tmp_path)
    assert_equal(fit(directory=tmp_path)[:3], run[:3])
    for changes, message in [
        ({"maximize": False}, "monitor"),
        ({"metrics": metrics | {"near": lambda y, _: -abs(y - 0.6)}}, "metric 'near'"),
    ]:
        with pytest.raises(ValueError, match=f"different {message}"):
            fit(**changes, directory=tmp_path)


def test_more_accuracy_is_better_by_default():
    options = {"validation": (ONES, ONES), "metrics": {"right": accuracy}, "monitor": "right"}
    assert fit_line(30, **options).step == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "error"}, r"one of \['loss'\]"),
        ({"maximize": True}, "needs the name"),
        ({"metrics": {"a": accuracy}, "validation": None}, "metrics needs a validation"),
        ({"callback": [print]}, "one function"),
        ({"epochs": 0}, "epochs must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fit_line(**{"validation": (ONES, ONES), **options})


def test_the_callback_sees_every_validation_and_can_stop_the_run():
    runs = []
    final = fit_line(25, validation=(ONES, ONES), callback=runs.append)
    assert [len(run.history.loss) for run in runs] == [0, 10, 20, 25]
    assert_close(
        [x.params[0]["W"].item() for x in runs], [1 - 0.9**n for n in (0, 10, 20, 25)], 1e-6
    )
    assert_equal(runs[-1].history, final.history)
    assert final.history.loss.flags.writeable and not runs[1].history.loss.flags.writeable
    run = fit_line(
        validation=(ONES, ONES), callback=lambda run: run.history.validation_loss[-1] < 0.01
    )
    assert (run.step, run.stopped) == (20, "stopped by the callback")
    assert fit_line(10**9, callback=lambda run: run.step > 5).stopped == "stopped by the callback"
    with pytest.raises(ZeroDivisionError) as caught:
        fit_line(validation=(ONES, ONES), callback=lambda run: not 1 / (run.step - 10))
    assert caught.value.run.step == 10


def test_the_plot_has_the_losses_and_a_panel_for_each_metric():
    import matplotlib.pyplot as plt

    name = r"$\cost_{$ in"
    history = fit_line(20, validation=(ONES, ONES), metrics={name: absolute_error}).history
    figure = history.plot().figure
    figure.canvas.draw()
    losses, panel = figure.axes
    assert_equal(
        [line.get_ydata() for line in losses.lines], [history.loss, history.validation_loss]
    )
    assert_equal(panel.lines[0].get_ydata(), history.metrics[name])
    assert panel.get_ylabel() == name and fit_line(0).history.plot(panel) is panel
    plt.close(figure)
