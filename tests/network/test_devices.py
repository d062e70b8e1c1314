import json
import os
import re
import socket
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, assert_close, normal, random_batch, random_params

import jax_bptt as jb

MODEL = jb.Network(jb.Elman(3), jb.Dropout(0.3), jb.Dense(2))


def two_steps(batch, mesh, optimizer=optax.adam(0.1)):
    trainer = jb.trainer(MODEL, optimizer, mesh=mesh)
    state, infos = trainer.init(random_params(MODEL, 2), KEY), []
    for _ in range(2):
        state, info = trainer.step(state, batch, (np.ones((len(batch.inputs), 3)),))
        infos.append(info)
    return state.params, infos


@pytest.mark.parametrize(
    ("rows", "lengths"), [(8, None), (5, None), (2, None), (6, [5, 0, 1, 5, 2, 3])]
)
def test_a_mesh_gives_the_one_device_result(x64, rows, lengths):
    batch = random_batch(MODEL, rows, 5, 2, lengths=lengths)
    batch.targets[0, 1:] = np.nan
    mesh = jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu"))
    split = two_steps(batch, mesh)
    assert len(split[0][0]["W"].devices()) == 4
    assert_close(split, two_steps(batch, None))


def test_a_mesh_keeps_the_engines_layout_and_its_devices_meet_once():
    def program(rows, mesh):
        batch, params = random_batch(MODEL, rows, 5, 2), random_params(MODEL, 2, dtype=np.float32)
        options = {"mesh": mesh, "method": jb.BPTT(kernel=False)}
        return jax.jit(lambda p: jb.value_and_grad(MODEL, p, batch, **options)).lower(params)

    def products(lowered):
        return sorted(re.findall(r"dot_general .*?(contracting_dims.*)", lowered.as_text()))

    split = program(8, jax.devices("cpu"))
    assert products(split) == products(program(2, None)) != []
    assert split.compile().as_text().count(" all-reduce(") == 1


@pytest.mark.slow
def test_a_penalty_and_a_weighted_loss_each_have_their_own_count(x64):
    batch = random_batch(MODEL, 4, 5, 2, lengths=[5, 0, 1, 3])
    batch.targets[0, 1:], params = np.nan, random_params(MODEL, 2)
    options = [{"penalty": lambda _, x: x[0] ** 2, "mesh": m} for m in (jax.devices("cpu"), None)]
    assert_close(*(jb.value_and_grad(MODEL, params, batch, **own) for own in options))


@pytest.mark.slow
def test_rbg_keys_draw_the_same_with_every_method_and_mesh(x64):
    given = MODEL, random_params(MODEL, 2), random_batch(MODEL, 4, 5, 2)
    key = jax.random.key(0, impl="rbg")
    for options in ({"method": jb.RTRL()}, {"mesh": jax.devices("cpu")}):
        assert_close(*(jb.value_and_grad(*given, key=key, **own) for own in (options, {})))


@pytest.mark.slow
def test_a_line_search_on_a_mesh(x64):
    batch = random_batch(MODEL, 3, 5, 2)
    assert_close(*(two_steps(batch, mesh, optax.lbfgs()) for mesh in (jax.devices("cpu"), None)))


def test_a_batch_that_the_user_has_sharded(x64):
    batch, params = random_batch(MODEL, 4, 5, 2), random_params(MODEL, 2)
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    sharded = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))
    expected = jb.value_and_grad(MODEL, params, batch)
    assert_close(jb.value_and_grad(MODEL, params, sharded, mesh=mesh), expected)
    with jax.set_mesh(mesh):
        assert_close(jb.value_and_grad(MODEL, params, sharded, mesh=mesh), expected)


@pytest.mark.slow
def test_a_network_inside_the_users_own_sharding(x64):
    batch = random_batch(MODEL, 4, 5, 2, lengths=np.array([5, 0, 1, 3]))
    params, mesh = random_params(MODEL, 2), jax.make_mesh((4,), ("d",), devices=jax.devices("cpu"))
    sharded = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("d")))

    def apply(params, batch):
        return MODEL.apply(params, batch.inputs, lengths=batch.lengths)

    by_hand = jax.shard_map(apply, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
    expected = apply(params, batch), jb.value_and_grad(MODEL, params, batch, key=KEY)
    assert_close(apply(params, sharded), expected[0])
    assert_close(jax.jit(by_hand)(params, sharded), expected[0])
    assert_close(jb.value_and_grad(MODEL, params, sharded, key=KEY), expected[1])


@pytest.mark.slow
def test_a_mesh_takes_arrays_from_other_devices_and_works_under_set_mesh(x64):
    batch, params = random_batch(MODEL, 4, 5, 2), random_params(MODEL, 2)
    mesh = jax.make_mesh((4,), ("d",), devices=jax.devices("cpu"))

    def results(params, batch, mesh):
        run = jb.fit(MODEL, batch, optax.adam(0.1), 3, params=params, validation=batch, mesh=mesh)
        return run.history, jb.value_and_grad(MODEL, params, batch, mesh=mesh)

    expected = results(params, batch, None)
    assert_close(results(*jax.device_put((params, batch), jax.devices("cpu")[1]), mesh), expected)
    with jax.set_mesh(mesh):
        assert_close(results(params, batch, mesh), expected)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["mapped", "keys", "lookup"])
def test_scan_under_explicit_axes(x64, case):
    def mapped(scan, w, xs):
        return jax.vmap(lambda x: scan(lambda h, u: (jnp.sin(h @ w + u), h), x[0], x)[1], 1)(xs)

    def keys(scan, w, xs):
        def step(carry, u):
            key, draw = jax.vmap(jax.random.split, out_axes=1)(carry[1])
            return (jnp.sin(carry[0] @ w + u + jax.vmap(jax.random.normal)(draw)[:, None]), key), u

        first = jax.sharding.reshard(jax.random.split(KEY, 4), jax.P("d"))
        return scan(step, (xs[0], first), xs)[0][0]

    def lookup(scan, w, xs):
        def step(h, token):
            return jnp.sin(h @ w + w.at[token].get(out_sharding=jax.P("d"))), h

        return scan(step, xs[0], (xs[..., 0] > 0).astype(int))[1]

    function = {"mapped": mapped, "keys": keys, "lookup": lookup}[case]

    def gradient(scan):
        w, xs = normal(0, 3, 3), jax.device_put(normal(1, 7, 4, 3), jax.P(None, "d"))
        return jax.jit(jax.grad(lambda w, xs: function(scan, w, xs).sum()))(w, xs)

    with jax.set_mesh(jax.make_mesh((4,), ("d",), devices=jax.devices("cpu"))):
        assert_close(gradient(jb.scan), gradient(jax.lax.scan))


@pytest.mark.parametrize("split", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_value_has_the_gradient_as_its_derivative(x64, split):
    batch, params = random_batch(MODEL, 3, 5, 2), random_params(MODEL, 2)
    mesh = jax.devices("cpu") if split else None
    both = jax.grad(lambda p: jb.value_and_grad(MODEL, p, batch, mesh=mesh), has_aux=True)
    assert_close(*both(params))


JOB = """
    import json, sys, jax, numpy as np, optax, jax_bptt as jb
    def train(mesh):
        random = np.random.default_rng(0)
        inputs, targets = random.normal(size=(9, 6, 2)), random.normal(size=(9, 6, 1))
        data = jb.Batch(inputs, targets, np.arange(9) % 7)
        model = jb.Network(jb.GRU(3), jb.Dense(1))
        run = jb.fit(model, data, optax.adam(0.1), 12, batch_size=5, validation=data, mesh=mesh)
        return [*run.history.loss.tolist(), *np.asarray(run.params[0]["W"]).ravel().tolist()]
"""


@pytest.mark.slow
def test_two_processes():
    script = """
    jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), initialization_timeout=60,
                               coordinator_bind_address=sys.argv[1])
    assert jax.device_count() == 2
    print(json.dumps(train(jax.devices())))
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-c", textwrap.dedent(JOB + script), address]
    env = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
    env |= {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"}
    workers = [subprocess.Popen([*command, rank], env=env, stdout=subprocess.PIPE) for rank in "01"]
    try:
        names = {}
        exec(textwrap.dedent(JOB), names)
        expected = names["train"](None)
        for worker in workers:
            output = worker.communicate(timeout=120)[0]
            assert worker.returncode == 0
            assert_close(json.loads(output.splitlines()[-1]), expected, 1e-4)
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
