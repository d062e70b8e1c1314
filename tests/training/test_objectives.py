"""`fit` for a function `(params, batch, key) -> loss`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, assert_close, assert_equal, normal, random_batch, random_params

import jax_bptt as jb

X, Y = np.float32(normal(0, 10, 3)), np.float32(normal(1, 10))
START = {"w": np.zeros(3, np.float32), "b": 0.0}


def linear(params, batch, key):
    x, y = batch
    return jnp.mean((x @ params["w"] + params["b"] - y) ** 2) / 2


def noisy(params, batch, key):
    return linear(params, batch, key) + jax.random.normal(key) * params["b"] / 10


fit = functools.partial(jb.fit, optimizer=optax.sgd(0.1), params=START)
BATCHES = [(X[rows], Y[rows]) for rows in np.s_[:4, 4:8, 8:]]


@pytest.mark.parametrize("mesh", [None, jax.devices()[:3]], ids=["one device", "three"])
def test_it_is_gradient_descent_with_an_exact_validation(mesh):
    w, b = np.zeros(3), 0
    for x, y in 2 * BATCHES:
        miss = x @ w + b - y
        w, b = w - 0.1 * miss @ x / len(x), b - 0.1 * miss.mean()
    metrics = {"bias": lambda params, batch, key: params["b"] - batch.targets.mean()}
    run = fit(linear, BATCHES, epochs=2, validation=BATCHES, metrics=metrics, mesh=mesh)
    assert_close(run.last_params, {"w": w, "b": b}, 1e-6)
    assert_close(run.history.validation_loss[-1], np.mean((X @ w + b - Y) ** 2) / 2, 1e-6)
    assert_close(run.history.metrics["bias"][-1], b - Y.mean(), 1e-6)


def test_a_network_as_an_objective_trains_as_it_does_itself():
    model = jb.Network(jb.Elman(3), jb.Dropout(0.3), jb.Dense(1))
    data = random_batch(model, 7, 6, 2, lengths=np.array([6, 2, 3, 6, 5, 1, 4]))
    options = {"batch_size": 3, "epochs": 2, "validation": data, "params": random_params(model, 2)}
    run = fit(
        lambda params, batch, key: jb.evaluate(model, params, batch, key=key), data, **options
    )
    assert_close(run[:3], fit(model, data, **options)[:3], 1e-5)


@pytest.mark.parametrize(
    "data",
    [{"x": X}, [{"x": X}], lambda _: {"x": X.tolist()}, jax.jit(lambda _: {"x": X})],
    ids=["arrays", "loader", "function", "jitted"],
)
def test_batches_are_any_pytree_and_each_step_has_its_own_key(data):
    def objective(params, batch, key):
        return batch["x"].sum() + params["b"] + jax.random.uniform(key)

    losses = fit(objective, data, optimizer=optax.sgd(0.0), steps=5).history.loss - X.sum()
    assert len(set(losses)) == 5 and (losses > 0).all() and (losses < 1).all()


@pytest.mark.parametrize("how", [{"data": BATCHES}, {"data": (X, Y), "batch_size": 4}])
def test_it_resumes_exactly_and_only_its_own_run(how, tmp_path):
    options = {**how, "optimizer": optax.adam(0.01), "validation": (X, Y), "validate_every": 3}
    fit(noisy, **options, steps=5, directory=tmp_path)
    assert_equal(
        fit(noisy, **options, epochs=4, directory=tmp_path)[:3], fit(noisy, **options, epochs=4)[:3]
    )
    with pytest.raises(ValueError, match="different objective"):
        fit(lambda p, *x: noisy(p, *x) + jax.nn.relu(p["b"] - 9), **options, directory=tmp_path)
    with pytest.raises(ValueError, match="checkpoint of an objective"):
        jb.load(tmp_path / "checkpoint.npz")


def test_batches_are_weighted_by_the_steps_or_the_rows_that_they_have():
    def of_steps(params, batch, key):
        return jb.evaluate(jb.Network(jb.Dense(1, bias=False)), params, batch)

    data = jb.Batch(normal(0, 5, 4, 1), normal(1, 5, 4, 1), np.array([4, 1, 0, 2, 3]))
    data.targets[0, 1], params = np.nan, ({"W": np.ones((1, 1), np.float32)},)
    parts = [jax.tree.map(lambda x, rows=rows: x[rows], data) for rows in np.s_[:1, 1:]]
    run = fit(of_steps, data, params=params, steps=0, validation=parts)
    assert_close(run.history.validation_loss[0], of_steps(params, data, None), 1e-6)

    def of_rows(params, batch, key):
        return linear(params, (batch["x"] * batch["a"], batch["y"]), key)

    parts = [{"a": np.ones(3), "x": X[rows], "y": Y[rows]} for rows in np.s_[:9, 9:, :0]]
    run = fit(of_rows, parts, steps=0, validation=parts)
    assert_close(run.history.validation_loss[0], np.mean(Y**2) / 2, 1e-6)


def test_an_objective_is_known_also_when_its_first_batch_has_another_shape(tmp_path):
    class Ragged:
        random = np.random.default_rng(0)

        def __iter__(self):
            return iter([(X[:n], Y[:n]) for n in self.random.permutation([2, 3, 4, 5])])

    fit(linear, [(X, Y)], steps=1, directory=tmp_path)
    with pytest.raises(ValueError, match="different objective"):
        fit(noisy, Ragged(), steps=2, directory=tmp_path)
    with pytest.warns(UserWarning, match="new order"):
        assert fit(linear, Ragged(), steps=2, directory=tmp_path).step == 2


def test_modules_that_change_themselves():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def objective(model, batch, key):
        return model(batch.inputs).sum()

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    run = fit(objective, (X, Y), optimizer=optax.sgd(0.0), params=model, steps=5)
    assert len(set(run.history.loss)) == 5
    with pytest.raises(ValueError, match=r"changes params.mean.* in place"):
        fit(objective, (X, Y), params=nnx.BatchNorm(3, rngs=rngs))


def test_other_leaves_are_held_and_dtypes_are_kept():
    def objective(params, batch, key):
        assert params["w"].dtype == jnp.bfloat16
        return params["f"](params["w"] - params["n"]).sum()

    params = {"w": jnp.zeros(1, jnp.bfloat16), "f": jnp.square, "n": 3}
    run = fit(objective, None, params=params, steps=60)
    assert run.params == {**params, "w": 3} and run.params["w"].dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"params": None}, "params="),
        ({"loss": jnp.add, "stream": 2}, "loss and stream can only be used with a Network"),
        ({"model": lambda p, b: 0}, r"objective \(params, batch, key\)"),
        ({"model": jb.GRU(2)}, "must be a Network"),
        ({"model": lambda p, b, k: (linear(p, b, k), 1)}, "must return one number"),
        ({"model": lambda p, b, k: linear(START, b, k)}, "cannot learn.*closes over"),
        ({"validation": (X, Y), "metrics": {"a": jb.metrics.accuracy}}, "cannot see the outputs"),
        ({"data": (X, Y[:9]), "batch_size": 2}, r"data.targets must start with \(10,\)"),
        ({"data": [(X, Y), (X, Y), (X, Y[:, None])]}, "batch 3 of pass 1.*axes"),
        ({"data": {"x": X, "names": ["a"] * 10}}, r"\['names'\] must be an array of real"),
    ],
)
def test_bad_objectives(changes, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"model": linear, "data": (X, Y), "steps": 20, **changes})


def test_a_batch_that_the_objective_cannot_take_is_named_and_the_work_is_kept():
    with pytest.raises(TypeError, match="At step 6") as caught:
        fit(linear, [(X, Y)] * 6 + [(X[:, :2], Y)], epochs=1)
    assert_equal(caught.value.run.params, fit(linear, [(X, Y)], steps=6).params)


def test_divergence_gives_weights_in_the_users_form():
    with pytest.raises(jb.Diverged) as caught:
        fit(linear, BATCHES, optimizer=optax.sgd(1e3), params={**START, "name": "line"})
    assert caught.value.run.params["name"] == "line" and caught.value.run.step == 0


def test_equinox_and_flax_models_are_their_own_params(tmp_path):
    eqx, nnx = (pytest.importorskip(x, exc_type=ImportError) for x in ("equinox", "flax.nnx"))

    def of_equinox(model, batch, key):
        return jnp.mean((jax.vmap(lambda x: model(x, key=key))(batch.inputs) - batch.targets) ** 2)

    def of_flax(model, batch, key):
        return jnp.mean((model(batch.inputs)[:, 0] - batch.targets) ** 2)

    mlp = eqx.nn.Sequential([eqx.nn.Dropout(0.1), eqx.nn.MLP(3, "scalar", 8, 1, key=KEY)])
    for objective, model in (of_flax, nnx.Linear(3, 1, rngs=nnx.Rngs(0))), (of_equinox, mlp):
        options = {"validation": (X, X[:, 0]), "directory": tmp_path / objective.__name__}
        for steps in (10, 100):
            run = fit(objective, (X, X[:, 0]), params=model, steps=steps, **options)
        assert type(run.params) is type(model)
        assert objective(run.params, jb.Batch(X, X[:, 0]), jax.random.key(0)) < 0.1
    assert run.params.layers[0].p == 0.1
