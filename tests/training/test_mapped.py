"""Memory-mapped data, and windows with a stride."""

import functools
import sys
import tracemalloc

import jax
import numpy as np
import optax
import pytest
from helpers import KEY, assert_close, assert_equal, normal, random_batch, run_python

import jax_bptt as jb
from jax_bptt.training.data import batching, order, sources

MODEL = jb.Network(jb.LearnedState(jb.Elman(3)), jb.Dropout(0.2), jb.Dense(1))
DATA = random_batch(MODEL, 7, 10, 2, lengths=np.array([9, 2, 3, 6, 5, 1, 4]))
fit = functools.partial(jb.fit, MODEL, optimizer=optax.adam(0.05))


def mapped(path, x, mode="r"):
    np.save(path.with_suffix(".npy"), x)
    return np.load(path.with_suffix(".npy"), mmap_mode=mode)


def on_disk(folder, batch):
    return batch._replace(
        inputs=mapped(folder / "u", batch.inputs), targets=mapped(folder / "d", batch.targets)
    )


@pytest.mark.parametrize("state", [None, (normal(0, 7, 3),)], ids=["own state", "given state"])
@pytest.mark.parametrize("how", [{"batch_size": 3}, {"stream": 4}], ids=["rows", "stream"])
def test_a_file_trains_and_resumes_as_an_array_does(how, state, tmp_path):
    data, options = on_disk(tmp_path, DATA), {**how, "state": state, "validate_every": 3}
    fit(data, steps=4, validation=data, directory=tmp_path, **options)
    run = fit(data, epochs=3, validation=data, directory=tmp_path, **options)
    assert_close(run[:3], fit(DATA, epochs=3, validation=DATA, **options)[:3], 1e-5)


def test_bad_files(tmp_path, monkeypatch):
    inputs = DATA.inputs.copy()
    inputs[4, 3, 1] = np.nan
    data = on_disk(tmp_path, DATA._replace(inputs=inputs))
    with pytest.raises(ValueError, match=r"row 4 of data.*\[0, 3, 1\] is nan"):
        fit(data, batch_size=2)
    with pytest.raises(ValueError, match=r"data.targets must start with \(7, 10\)"):
        fit(data._replace(targets=data.targets[:, :9]), stream=2)
    fit(DATA, steps=1, batch_size=2, directory=tmp_path)
    with pytest.raises(ValueError, match="different data set"):
        fit(data._replace(inputs=DATA.inputs + 1), batch_size=2, directory=tmp_path)
    monkeypatch.setattr(sources, "MOST_MAPPED_BYTES", 100)
    with pytest.raises(ValueError, match="Give batch_size="):
        fit(data)


@pytest.mark.parametrize(
    ("stride", "starts", "last"),
    [(1, range(6), 6), (2, [0, 2, 4, 6], 5), (4, [0, 4, 8], 3), (7, [0, 7], 4), (9, [0], 6)],
)
def test_windows_start_every_stride_until_one_reaches_the_end(stride, starts, last):
    batch = jb.windows(np.arange(1, 12), np.arange(1, 12), 4, 2, stride=stride)
    assert batch.lengths.tolist() == [6] * (len(starts) - 1) + [last]
    times = np.array(starts)[:, None] + np.arange(6)
    assert_equal(batch[:2], (np.where(times < 11, times + 1, 0),) * 2)
    assert_equal(batch.weights, (times < 11) & (np.arange(6) >= 2))
    with pytest.raises(ValueError, match="stride=0"):
        jb.windows(np.arange(11), np.arange(11), 4, stride=0)


def test_windows_that_are_cut_on_demand_serve_as_arrays(monkeypatch):
    model = jb.Network(jb.Embed(5, 2), jb.Elman(3), jb.Dense(5))
    cut = functools.partial(jb.windows, np.arange(30) % 5, np.arange(1, 31) % 5, 4, 1, 2)
    whole = cut()
    monkeypatch.setattr(batching, "LARGE_BYTES", 0)
    lazy = cut()
    for use in [
        np.array,
        lambda x: x[-1],
        lambda x: x[2:9:3, 1:],
        lambda x: x[..., 2],
        lambda x: x[np.array([5, -1])],
        lambda x: x[x > 0],
        lambda x: x[3, 1],
        lambda x: x[[0, 2], [1, 4]],
        lambda x: x[np.arange(len(x)) > 9, 2],
        lambda x: (x - 1).mean(0),
        lambda x: x.astype(float),
    ]:
        assert_equal(*(jax.tree.map(use, (x.inputs, x.weights)) for x in (lazy, whole)))
    with pytest.raises(ValueError, match="read-only"):
        np.add(lazy.inputs, 1, out=lazy.inputs)
    options = {"optimizer": optax.sgd(0.5), "epochs": 2, "loss": jb.losses.cross_entropy}
    for size in (4, None):
        runs = [jb.fit(model, x, validation=x, batch_size=size, **options) for x in (lazy, whole)]
        assert_close(runs[0][:3], runs[1][:3], 1e-5)
    assert_close(*(jb.predict(model, runs[0].params, x, 5) for x in (lazy, whole)), 1e-6)


@pytest.mark.parametrize("total", [1000, 1024, 1025])
def test_a_computed_order_has_every_row_once_and_mixes_them(total, monkeypatch):
    monkeypatch.setattr(order, "_MOST_LISTED", 0)
    first, second = order.Order(total, 1, KEY, is_lean=True).rows(0, 2 * total).reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(total))
    assert (
        abs(np.corrcoef([first, second, np.roll(first, 1), range(total)]) - np.eye(4)).max() < 0.15
    )


def test_overlapping_windows_take_no_memory():
    signal = np.broadcast_to(np.float32(1), (10**9, 1))
    tracemalloc.start()
    data = jb.windows(signal, signal, 50, stride=1)
    jb.fit(jb.Network(jb.Dense(1)), data, optax.sgd(0.1), 20, batch_size=8)
    assert data.inputs[[0, -1], :, 0].shape == (2, 50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


def test_changes_to_a_map_that_is_copied_on_write_are_kept(tmp_path):
    inputs = mapped(tmp_path / "u", np.zeros((3000, 6000, 2), np.float32), "c")
    inputs[:2] = 1
    fit(jb.Batch(inputs, inputs[..., :1]), steps=2, batch_size=1)
    assert inputs[:2].all()


LARGE = """if True:
    import sys, numpy as np, optax, jax_bptt as jb
    def peak():
        return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 2**10
    model, sgd, peaks = jb.Network(jb.Dense(1)), optax.sgd(0.1), []
    for rows in (2**9, 2**16):  # 32 MiB and 4 GiB, which are holes in the file.
        x = np.memmap(sys.argv[1], "float32", "w+", shape=(rows, 256, 64))
        data, long = jb.Batch(x, x[..., :1]), x.reshape(-1, 64)
        run = jb.fit(model, data, sgd, 1000, batch_size=16, directory=f"{sys.argv[1]}{rows}")
        jb.fit(model, jb.windows(long, long[:, :1], 200, 9, 50), sgd, 500, batch_size=16)
        jb.fit(model, jb.Batch(long[None], long[None, :, :1]), sgd, epochs=1, stream=2**14)
        jb.score(model, run.params, data, {"error": jb.metrics.absolute_error})
        peaks.append(peak())
    print(peaks[1] - peaks[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_does_not_grow_with_the_file(tmp_path):
    assert float(run_python("-c", LARGE, tmp_path / "large")) < 300
