import json
import os
import re
import socket
import subprocess
import sys
import textwrap

import jax
import numpy as np
import optax
import pytest
from helpers import KEY, assert_close, random_batch, random_params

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
        return jax.jit(lambda p: jb.value_and_grad(MODEL, p, batch, mesh=mesh)).lower(params)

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
