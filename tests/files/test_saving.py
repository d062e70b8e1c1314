import contextlib
import dataclasses
import errno
import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, Odd, assert_close, assert_equal, random_params

import jax_bptt as jb

FIXTURES = Path(__file__).parents[1] / "fixtures"
EVERY_LAYER = jb.Network(
    jb.Embed(5, 2),
    jb.Bidirectional(jb.LearnedState(jb.LSTM(2))),
    jb.Dropout(0.25),
    jb.Elman(2, jax.nn.relu, bias=False),
    jb.Leaky(2, dt=2, tau=5, leak="rate", noise=0.1, mask=[[0, 1], [1, 1]], excitatory=0.5),
    jb.GRU(2),
    jb.Last(),
    jb.Dense(2, jax.nn.softplus),
)
SMALL = jb.Network(jb.GRU(2))


@pytest.fixture
def path(tmp_path):
    jb.save(tmp_path / "model", SMALL, random_params(SMALL, 3))
    return tmp_path / "model"


@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16])
def test_every_layer_and_dtype_survives(tmp_path, dtype):
    params = random_params(EVERY_LAYER, 1, dtype=dtype)
    jb.save(tmp_path / "model.npz", EVERY_LAYER, params)
    model, loaded = jb.load(tmp_path / "model.npz")
    assert model == EVERY_LAYER
    assert jax.tree.structure(loaded) == jax.tree.structure(params)
    for ours, theirs in zip(jax.tree.leaves(loaded), jax.tree.leaves(params)):
        assert (ours.dtype, np.asarray(ours).tobytes()) == (theirs.dtype, theirs.tobytes())


def test_a_version_1_model_opens():
    model, params = jb.load(FIXTURES / "model_v1.npz")
    assert model == EVERY_LAYER
    assert_close(model.apply(params, [[4, 0, 2]])[0], np.array([[0.8146015, 0.5865693]]), 1e-6)


def test_a_version_1_checkpoint_resumes(tmp_path):
    (tmp_path / "checkpoint.npz").write_bytes((FIXTURES / "checkpoint_v1.npz").read_bytes())
    ones, start = np.ones((1, 1, 1), np.float32), ({"W": np.zeros((1, 1), np.float32)},)
    model, data = jb.Network(jb.Dense(1, bias=False)), jb.Batch(ones, ones)
    run = jb.fit(model, data, optax.sgd(0.1), 8, params=start, validation=data, directory=tmp_path)
    assert_close(run.history.loss, 0.81 ** np.arange(8) / 2, 1e-6)


def test_own_cells_and_activations_load_when_supplied(tmp_path):
    first, second = (lambda z: z), (lambda z: 2 * z)
    model = jb.Network(Odd(3), jb.Elman(2, first), jb.Dense(2, second), jb.Dense(1, first))
    params = random_params(model, 0)
    jb.save(tmp_path / "own.npz", model, params)
    with pytest.raises(ValueError, match="'Odd', which is not built in"):
        jb.load(tmp_path / "own.npz")
    with pytest.raises(ValueError, match="'<lambda>#2', which is not built in"):
        jb.load(tmp_path / "own.npz", [Odd, first])
    loaded = jb.load(tmp_path / "own.npz", {"Odd": Odd, "<lambda>": first, "<lambda>#2": second})
    assert loaded[0] == model
    assert_equal(loaded[1], params)


def test_weights_need_not_grow_linearly_with_the_features(tmp_path):
    class Pairs(jb.Cell):
        def init(self, key, input_size):
            return {"W": jnp.ones((input_size**2, self.size))}

        def step(self, params, state, inputs):
            return state + jnp.outer(inputs, inputs).ravel() @ params["W"]

    model = jb.Network(Pairs(2))
    jb.save(tmp_path / "pairs.npz", model, model.init(KEY, 4))
    assert jb.load(tmp_path / "pairs.npz", [Pairs])[1][0]["W"].shape == (16, 2)


def test_a_cell_with_its_own_init_is_supplied_as_an_instance(tmp_path):
    class Scaled(jb.Cell):
        def __init__(self, size, gain=1.0):
            super().__init__(size)
            self.gain = gain

        def step(self, params, state, inputs):
            return self.gain * jb.cells.affine(params, state, inputs)

    model = jb.Network(Scaled(2, 0.5))
    jb.save(tmp_path / "own.npz", model, model.init(KEY, 1))
    assert jb.load(tmp_path / "own.npz", [Scaled(2, 0.5)])[0] == model
    with pytest.raises(ValueError, match="Supply an instance"):
        jb.load(tmp_path / "own.npz", [Scaled])


def test_a_namesake_is_not_taken_for_the_built_in(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class GRU(jb.GRU):
        pass

    def tanh(z):
        return z

    for layer in (GRU(2), jb.Elman(2, tanh)):
        jb.save(tmp_path / "own.npz", jb.Network(layer), random_params(jb.Network(layer), 1))
        with pytest.raises(ValueError, match="not built in"):
            jb.load(tmp_path / "own.npz")


def test_a_full_disk_leaves_the_old_file_whole(path, monkeypatch):
    def full(file, **_):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(np, "savez", full)
    with pytest.raises(OSError, match="No space"):
        jb.save(path, SMALL, random_params(SMALL, 1))
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_weights_of_another_network_are_not_saved(path):
    with pytest.raises(ValueError, match="not this network's"):
        jb.save(path, jb.Network(jb.GRU(3)), random_params(SMALL, 1))


def test_cut_off_and_damaged_files(path):
    whole = path.read_bytes()
    at = whole.index(random_params(SMALL, 3)[0]["W"].tobytes())
    for content in [whole[:n] for n in (2, 100, len(whole) - 5)] + [
        whole[:at] + b"?" + whole[at + 1 :]
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="cut off or damaged"):
            jb.load(path)


def test_a_changed_byte_gives_a_value_error_or_the_same_weights(path):
    whole, expected = path.read_bytes(), jb.load(path)[1]
    for at in [*range(200), *range(len(whole) - 400, len(whole))]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 2]) + whole[at + 1 :])
        with contextlib.suppress(ValueError):
            assert_equal(jb.load(path)[1], expected)


def test_a_large_array_whose_own_header_is_damaged_is_not_misread(path):
    model = jb.Network(jb.Dense(100))
    jb.save(path, model, model.init(KEY, 100))
    path.write_bytes(path.read_bytes().replace(b"<f4", b"<f2", 1))
    with pytest.raises(ValueError, match="damaged"):
        jb.load(path)


@pytest.mark.parametrize("refused", [False, True])
def test_a_file_keeps_its_mode_even_where_modes_cannot_be_set(path, monkeypatch, refused):
    def refuse(*_, **__):
        raise PermissionError

    path.chmod(mode := 0o600 if refused else 0o666)
    if refused:
        monkeypatch.setattr(Path, "chmod", refuse)
    jb.save(path, SMALL, random_params(SMALL, 1))
    assert path.stat().st_mode & 0o777 == mode and jb.load(path)[1][0]["U"].shape == (6, 1)


def test_foreign_files(path):
    for write in (lambda f: None, lambda f: pickle.dump({}, f), lambda f: np.savez(f, x=1)):
        with path.open("wb") as file:
            write(file)
        with pytest.raises(ValueError, match="not a jax_bptt file"):
            jb.load(path)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("code from the file ran",)


@pytest.mark.parametrize(
    ("header", "arrays", "message"),
    [
        ({"version": 2}, {}, "version 2.*Upgrade"),
        ({"kind": "plant"}, {}, "holds a plant"),
        ({"layers": [{"name": "os.system", "settings": {}}]}, {}, "'os.system'"),
        ({"layers": [{"name": "exp", "settings": {"x": 1}}]}, {}, "needs a layer"),
        ({}, {"params/0/W": np.zeros(2)}, r"params/0/W should be \(6, 2\)"),
        ({}, {"params/0/W": np.array([Trap()])}, "damaged"),
    ],
)
def test_files_with_wrong_contents(path, header, arrays, message):
    with np.load(path) as file:
        stored = {**file, **arrays}
    stored["header"] = json.dumps({**json.loads(str(stored["header"])), **header})
    with path.open("wb") as file:
        np.savez(file, **stored)
    with pytest.raises(ValueError, match=message):
        jb.load(path)
