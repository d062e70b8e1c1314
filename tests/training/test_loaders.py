"""Training from loaders: order, epochs, padding, errors and resuming."""

import functools
import itertools
import signal

import jax
import numpy as np
import optax
import pytest
from helpers import KEY, assert_close, assert_equal, normal, random_batch, random_params

import jax_bptt as jb
from jax_bptt.training import job, loop
from jax_bptt.training.data.padding import Padding

MODEL = jb.Network(jb.Elman(3), jb.Dense(1))
PARAMS = random_params(MODEL, 2, dtype=np.float32)

# Its loss is its target, and it never learns, so the history spells out the batches.
BLANK, ONES = jb.Network(jb.Dense(1, bias=False)), np.ones((1, 1, 1), np.float32)
spell = functools.partial(
    jb.fit, BLANK, optimizer=optax.sgd(0.0), loss=lambda y, d: y + d, params=({"W": 0 * ONES[0]},)
)
fit_line = functools.partial(jb.fit, BLANK, optimizer=optax.sgd(0.1), params=({"W": 0 * ONES[0]},))


class Loader:
    """`batches(number)` gives the targets of a pass. It refills one array, and has no length."""

    def __init__(self, batches):
        self.batches, self.passes, self.given = batches, 0, 0

    def __iter__(self):
        self.passes, buffer = self.passes + 1, ONES.copy()
        for target in self.batches(self.passes - 1):
            self.given += 1
            buffer[:] = target
            yield ONES, buffer


def shuffled(seed, count=7):
    random = np.random.default_rng(seed)
    return Loader(lambda _: random.permutation(count))


def by_hand(model, params, batches, optimizer, state=None):
    trainer = jb.trainer(model, optimizer)
    train, losses = trainer.init(params, jax.random.split(KEY, 3)[2]), []
    for batch in batches:
        rows = len(jax.tree.leaves(batch)[0])
        train, info = trainer.step(train, batch, jax.tree.map(lambda x: x.repeat(rows, 0), state))  # noqa: B023
        losses.append(info.loss)
    return train.params, np.array(losses)


def test_epochs_count_passes_and_steps_go_round():
    loader = Loader(lambda number: range(10 * number, 10 * number + 3 + number))
    run = spell(loader, epochs=3)
    assert run.history.loss.tolist() == [0, 1, 2, 10, 11, 12, 13, 20, 21, 22, 23, 24]
    assert (loader.passes, run.stopped) == (3, "took all 3 epochs")
    pairs = [(ONES, ONES * k) for k in range(2)]
    assert spell(pairs, steps=5).history.loss.tolist() == [0, 1, 0, 1, 0]
    assert [spell(pairs, steps=3, epochs=n).step for n in (1, 2)] == [2, 3]
    assert spell(iter(pairs), epochs=1).step == 2


def test_many_batches_keep_their_order_across_stacks_and_shapes():
    batches = [(np.ones((1, 1 + (k % 90 > 80), 1)),) for k in range(400)]
    run = spell([(x, k * x) for k, (x,) in enumerate(batches)], epochs=1)
    assert run.history.loss.tolist() == list(range(400))


@pytest.mark.parametrize(("how", "steps"), [({}, 3), ({"batch_size": 3}, 9), ({"stream": 4}, 6)])
def test_epochs_of_arrays(how, steps):
    data = np.ones((7, 6, 1)), np.ones((7, 6, 1))
    run = fit_line(data, epochs=3, validation=data, **how)
    assert run.history.validation_step.tolist() == list(range(0, steps + 1, steps // 3))


@pytest.mark.parametrize(
    ("layers", "state"),
    [
        ((jb.Dropout(0.3), jb.Elman(3), jb.Dense(1)), (normal(0, 1, 3),)),
        ((jb.Bidirectional(jb.Elman(3)), jb.Dropout(0.3), jb.Mean(), jb.Dense(1)), None),
    ],
    ids=["causal", "pooled"],
)
def test_padding_changes_no_step(layers, state, x64):
    model, optimizer = jb.Network(*layers), optax.adam(0.1)
    params = random_params(model, 2)
    batches = [
        random_batch(model, *shape, 2, k) for k, shape in enumerate([(4, 5), (4, 9), (1, 3)])
    ]
    run = jb.fit(model, batches, optimizer, epochs=2, params=params, state=state)
    assert_close(
        (run.params, run.history.loss), by_hand(model, params, 2 * batches, optimizer, state)
    )


def test_many_lengths_and_a_short_last_batch_compile_seldom(monkeypatch):
    programs, losses, run = [], [], loop._run
    monkeypatch.setattr(loop, "_run", lambda *x: programs.append(1) or run(*x))
    lengths = np.random.default_rng(0).permutation(np.arange(5, 65))
    batches = [(np.ones((20, n, 1)), np.full((20, n, 1), n)) for n in lengths]
    batches[-1] = tuple(x[:3] for x in batches[-1])
    history = spell(batches, epochs=1, loss=lambda y, d: losses.append(1) or y + d).history
    assert history.loss.tolist() == lengths.tolist()
    assert len(programs) == 4 and len(losses) < 15


def test_padding_wastes_little():
    def shape(rows, steps, **options):
        batch = jb.Batch(np.ones((rows, steps, 1)), None, np.full(rows, steps))
        return padding(batch, None, **options)[0].inputs.shape[:2]

    padding = Padding(has_time=True)
    assert [shape(48, 100), shape(40, 70), shape(48, 101)] == [(48, 100), (48, 100), (48, 128)]
    assert [shape(3, 900), shape(3, 20, is_last=True)] == [(4, 1024), (48, 32)]
    assert shape(48, 130, is_fine=True) == (48, 160)


def test_the_next_batch_is_read_before_the_present_one_is_waited_for(monkeypatch):
    loader, seen, wait = Loader(lambda _: range(9)), [], loop.Pending.wait
    monkeypatch.setattr(job, "_DISPATCH_SECONDS", 1e-9)
    monkeypatch.setattr(loop.Pending, "wait", lambda x: seen.append(loader.given) or wait(x))
    spell(loader, steps=7)
    assert seen == [4, 4, 4, 5, 6, 7, 8]


def test_a_loader_is_validated_after_each_pass_and_before_the_next_begins():
    loader, seen = Loader(lambda number: [1] * (5 + number)), []
    run = fit_line(
        loader, epochs=3, validation=[(ONES, ONES)], callback=lambda _: seen.append(loader.passes)
    )
    assert run.history.validation_step.tolist() == [0, 5, 11, 18] and seen == [1, 1, 2, 3]
    endless = Loader(lambda _: itertools.repeat(1))
    run = fit_line(endless, steps=1100, validation=[(ONES, ONES)])
    assert run.history.validation_step.tolist() == [0, 1000, 1100]


def raising(error):
    raise error


@pytest.mark.parametrize(
    ("bad", "kind", "message"),
    [
        (lambda: raising(OSError("no disk")), OSError, "no disk\n.*reading"),
        (lambda: (np.ones((1, 1, 2)), ONES), ValueError, "2 features, but .* first batch had 1"),
        (lambda: (ONES, np.ones((1, 1, 2))), ValueError, r"targets have shape \(1, 1, 2\)"),
        (lambda: (ONES, np.ones((1, 2, 1))), ValueError, r"targets must have shape \(1, 1, 1\)"),
        (lambda: (ONES[0], ONES), ValueError, r"must have shape \(batch, time, features\)"),
        (lambda: (ONES * np.nan, ONES), ValueError, r"inputs\[0, 0, 0\] is nan"),
        (lambda: (ONES, ONES, [1]), ValueError, "tuple of 3 entries"),
    ],
)
def test_a_bad_batch_is_named_and_the_work_is_kept(bad, kind, message, tmp_path):
    class Failing:
        def __init__(self, at):
            self.steps, self.at = itertools.count(), at

        def __iter__(self):
            return (bad() if next(self.steps) == self.at else (ONES, ONES) for _ in range(5))

    with pytest.raises(kind, match=message) as caught:
        fit_line(Failing(7), epochs=2, directory=tmp_path)
    assert caught.match("step 7, which is batch 3 of pass 2") and caught.value.run.step == 7
    assert_close(jb.load(tmp_path / "checkpoint.npz")[1][0]["W"].item(), 1 - 0.9**7, 1e-6)
    if kind is OSError:
        assert fit_line(Failing(None), epochs=2, directory=tmp_path).step == 10
        with pytest.raises(kind) as caught:
            fit_line(Failing(1), epochs=2, directory=tmp_path / "early")
        assert caught.value.run.step == 1
        assert fit_line(Failing(None), epochs=2, directory=tmp_path / "early").step == 10


def test_loaders_that_are_empty_or_can_be_read_only_once():
    pairs = [(ONES, ONES)] * 5
    for name in ("data", "validation"):
        options = {"data": pairs, "validation": pairs, "epochs": 2}
        with pytest.raises(ValueError, match=f"{name} is empty"):
            fit_line(**options | {name: []})
        with pytest.raises(
            ValueError, match=f"{name} gave no batch in pass 2.*only once"
        ) as caught:
            fit_line(**options | {name: iter(pairs)})
        assert_close(caught.value.run.last_params[0]["W"].item(), 1 - 0.9**5, 1e-6)


def test_ctrl_c_and_signals_in_a_loader_keep_the_work(tmp_path):
    def stopping(action):
        return Loader(lambda _: (k == 30 and action() or 1 for k in range(40)))  # noqa: RUF021

    with pytest.raises(jb.Interrupted) as caught:
        fit_line(stopping(lambda: raising(KeyboardInterrupt)), epochs=1)
    assert caught.value.run.step == 30

    def handler(*_):
        (tmp_path / "b" / "checkpoint.npz").write_bytes((tmp_path / "checkpoint.npz").read_bytes())

    (tmp_path / "b").mkdir()
    before = signal.signal(signal.SIGTERM, handler)
    try:
        loader = stopping(lambda: signal.raise_signal(signal.SIGTERM))
        run = fit_line(loader, epochs=1, directory=tmp_path)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert_equal(fit_line(stopping(int), epochs=1, directory=tmp_path / "b")[:3], run[:3])


def test_ctrl_c_in_the_wait_for_many_steps_keeps_those_before(tmp_path, monkeypatch):
    loader, wait = Loader(lambda _: range(10**4)), loop.Pending.wait
    monkeypatch.setattr(job, "_DISPATCH_SECONDS", 1e9)
    stopping = lambda x: raising(KeyboardInterrupt) if loader.given > 9 else wait(x)  # noqa: E731
    monkeypatch.setattr(loop.Pending, "wait", stopping)
    with pytest.raises(jb.Interrupted) as caught:
        spell(loader, epochs=1, directory=tmp_path)
    assert caught.value.run.step == len(np.load(tmp_path / "checkpoint.npz")["records"]) == 1


@pytest.mark.parametrize("stop", [2, 14, 17])
def test_a_seeded_loader_resumes_exactly(stop, tmp_path):
    metrics = {"error": jb.metrics.absolute_error}
    fit = functools.partial(
        fit_line, validation=[(ONES, 3 * ONES)], metrics=metrics, monitor="error"
    )
    fit(shuffled(0), steps=stop, directory=tmp_path)
    assert_equal(fit(shuffled(0), epochs=4, directory=tmp_path)[:3], fit(shuffled(0), epochs=4)[:3])
    with pytest.raises(ValueError, match="in epoch 4, past epochs=3"):
        fit(shuffled(0), epochs=3, directory=tmp_path)


def test_loaders_that_count_or_share_random_numbers_resume_exactly(tmp_path):
    def fit(**options):
        random, finished = np.random.default_rng(0), []

        def curriculum(_):
            yield from random.normal(size=5) + (len(finished) > 3)
            finished.append(1)

        return fit_line(
            Loader(curriculum), validation=Loader(lambda _: 1 + random.random(3)), **options
        )

    fit(steps=17, directory=tmp_path)
    assert_equal(fit(epochs=6, directory=tmp_path)[:3], fit(epochs=6)[:3])


def test_a_loader_may_lose_or_gain_batches_that_were_not_reached(tmp_path):
    spell([(ONES, k * ONES) for k in range(9)], steps=5, directory=tmp_path)
    run = spell([(ONES, k * ONES) for k in (0, 1, 2, 3, 4, 8)], epochs=1, directory=tmp_path)
    assert run.history.loss.tolist() == [0, 1, 2, 3, 4, 8]


def test_any_iterable_is_a_loader_whatever_its_length_says():
    class Indexed:
        def __getitem__(self, i):
            return [(ONES, ONES), (ONES, 2 * ONES)][i]

        def __len__(self):
            raise NotImplementedError

    assert spell(Indexed(), epochs=2).history.loss.tolist() == [1, 2, 1, 2]
    with pytest.raises(ValueError, match="generator function"):
        spell(Loader(range).__iter__)
    with pytest.raises(ValueError, match="whole batches"):
        spell([(ONES[0], ONES[0])] * 3)


def test_a_token_is_checked_before_it_is_narrowed():
    batches = [(np.array([[token]]), ONES) for token in (1, 1, 1, 2**32 + 1)]
    with pytest.raises(ValueError, match=r"step 3.* is 4294967297"):
        jb.fit(jb.Network(jb.Embed(2, 1)), batches, optax.sgd(0.1))


def test_a_loader_in_another_order_goes_on_and_says_so(tmp_path):
    first = spell(shuffled(0), steps=10, directory=tmp_path).history.loss
    for seed, epochs in [(1, 3), (2, 4)]:
        with pytest.warns(UserWarning, match="in a new order"):
            losses = spell(shuffled(seed), epochs=epochs, directory=tmp_path).history.loss
        assert_equal(losses[:10], first)
        assert len(losses) == 7 * epochs and sorted(losses[-7:]) == list(range(7))
    random = np.random.default_rng(0)
    with pytest.raises(ValueError, match="different sequence of batches"):
        spell(Loader(lambda _: 1 + random.permutation(7)), epochs=5, directory=tmp_path)
    with pytest.raises(ValueError, match="different start"):
        spell(shuffled(3), epochs=5, directory=tmp_path, params=({"W": ONES[0]},))
    with pytest.warns(UserWarning, match="in a new order"):
        assert spell(Loader(lambda _: random.random(7)), epochs=5, directory=tmp_path).step == 35


def test_other_batches_in_a_fixed_order_are_another_run(tmp_path):
    def pairs(*targets):
        return [(ONES, d * ONES) for d in targets]

    options = {"data": pairs(1, 2, 3, 4, 5, 6), "validation": pairs(3, 4), "directory": tmp_path}
    fit_line(**options, steps=8)
    before = (tmp_path / "checkpoint.npz").read_bytes()
    for changes, message in [
        ({"data": pairs(9, 2, 3, 4, 5, 6)}, "sequence of batches"),
        ({"data": pairs(1, 2, 3, 4, 5, 9)}, "sequence of batches"),
        ({"data": pairs(1, 2, 3, 4, 5)}, "sequence of batches"),
        ({"validation": pairs(3, 5)}, "validation set"),
        ({"metrics": {"error": jb.metrics.absolute_error}}, "list of metrics"),
        ({"optimizer": optax.sgd(0.2)}, "optimizer"),
    ]:
        with pytest.raises(ValueError, match=f"different {message}"):
            fit_line(**options | changes, steps=20)
    assert (tmp_path / "checkpoint.npz").read_bytes() == before


def test_torchs_loaders_resume_exactly_from_the_global_seed(tmp_path):
    torch = pytest.importorskip("torch")
    data = random_batch(MODEL, 22, 4, 2)
    rows = torch.utils.data.TensorDataset(*map(torch.from_numpy, data[:2]))

    def fit(**options):
        torch.manual_seed(0)
        train, valid = (torch.utils.data.DataLoader(rows, 4, shuffle) for shuffle in (True, False))
        return jb.fit(MODEL, train, optax.adam(0.01), validation=valid, **options)

    fit(steps=15, directory=tmp_path)
    run = fit(epochs=4, directory=tmp_path)
    assert_equal(run[:3], fit(epochs=4)[:3])
    assert_close(run.history.validation_loss[-1], jb.evaluate(MODEL, run.last_params, data), 1e-6)
    inputs = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows.tensors[0]), 8)
    assert_close(jb.predict(MODEL, PARAMS, inputs), MODEL.apply(PARAMS, data.inputs)[0], 1e-6)


def test_grain():
    grain = pytest.importorskip("grain")
    rows = [(normal(n, n, 2), normal(n, n, 1)) for n in range(2, 12)]
    batches = grain.MapDataset.source(rows).shuffle(0).batch(4, batch_fn=lambda x: jb.pad(*zip(*x)))
    expected = by_hand(MODEL, PARAMS, [*batches, *batches], optax.sgd(0.1))
    for loader in (batches, batches.to_iter_dataset()):
        run = jb.fit(MODEL, loader, optax.sgd(0.1), epochs=2, params=PARAMS)
        assert_close((run.params, run.history.loss), expected, 1e-5)
    endless = grain.MapDataset.source([(ONES[0], ONES[0])]).repeat().batch(2)
    run = fit_line(endless, steps=1001, validation=(ONES, ONES))
    assert run.history.validation_step.tolist() == [0, 1000, 1001]


@pytest.mark.parametrize(
    "make", [jb.levenberg_marquardt, lambda m: jb.online_trainer(m, optax.sgd(0.05))]
)
def test_other_trainers_take_loaders(make):
    batches = [(np.ones(shape), np.ones(shape)) for shape in [(2, 5, 1), (1, 3, 1)]]
    assert abs(fit_line(batches, optimizer=make(BLANK), epochs=20).params[0]["W"] - 1) < 1e-3
