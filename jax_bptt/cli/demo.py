"""`jax-bptt demo`: check the gradient, train a network, identify a machine."""

import dataclasses

import numpy as np
import optax

from jax_bptt import classic
from jax_bptt.cli.report import describe
from jax_bptt.engine.kernel import machine
from jax_bptt.engine.kernel.nodes import Unsupported
from jax_bptt.identification.identify import identify
from jax_bptt.identification.plant import Scores
from jax_bptt.layers.cells.gru import GRU
from jax_bptt.layers.stateless import Dense
from jax_bptt.methods.bptt import BPTT
from jax_bptt.network.batch import Batch
from jax_bptt.network.model import Network
from jax_bptt.training.fit import fit

_SETTLING, _LAGS = 40, 30


def demo() -> int:
    random = np.random.default_rng(0)
    print("1. The adjoint's gradient for 6 nodes and 20 steps, against three others, in float64")
    W, x0, targets = (random.normal(size=shape) for shape in [(6, 6), 6, (20, 2)])
    check = classic.check_gradient(W / 2, x0, targets, observed=[0, 1])
    print(check)
    print("\n2. A GRU learns NARMA-10", flush=True)
    _learn_narma(random)
    print("\n3. A mass on a stiffening spring, identified from 1000 noisy samples", flush=True)
    _identify_spring(random)
    return 0 if check else 1


def narma(random: np.random.Generator, count: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """u(t) and y(t + 1), each (count, steps). A draw that diverges is made again."""
    u, y = random.uniform(0, 0.5, (count, steps + 9)), np.zeros((count, steps + 10))
    u[:, :9] = 0
    for t in range(9, steps + 9):
        memory = 0.3 * y[:, t] + 0.05 * y[:, t] * y[:, t - 9 : t + 1].sum(1)
        y[:, t + 1] = np.minimum(memory + 1.5 * u[:, t - 9] * u[:, t] + 0.1, 10)
    u, y, diverged = u[:, 9:], y[:, 10:], y.max(1) > 1.5
    if diverged.any():
        u[diverged], y[diverged] = narma(random, diverged.sum(), steps)
    return u, y


def _fastest_method() -> BPTT:
    """The default would choose the same, but would not say so."""
    try:
        machine.host()
    except Unsupported as reason:
        print(f"The loop over time runs as a scan. There is no native kernel: {reason}.")
        return BPTT(kernel=False)
    print("The loop over time runs as native code.")
    return BPTT(kernel=True)


def _learn_narma(random: np.random.Generator) -> None:
    (u, y), (test_u, test_y) = narma(random, 512, 120), narma(random, 64, 120)

    def scaled(x: np.ndarray, like: np.ndarray) -> np.ndarray:
        return (x[..., None] - like.mean()) / like.std()

    def recent(u: np.ndarray) -> np.ndarray:
        lagged = [np.roll(u, lag, 1)[:, _SETTLING:].ravel() for lag in range(_LAGS)]
        return np.column_stack([*lagged, np.ones_like(lagged[0])])

    model, steps = Network(GRU(32), Dense(1)), 3000
    rate = optax.cosine_decay_schedule(2e-2, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(rate))
    data = Batch(scaled(u, u), scaled(y, y))
    run = fit(model, data, optimizer, steps, batch_size=16, method=_fastest_method())
    network = model.apply(run.params, scaled(test_u, u))[0][:, _SETTLING:] * y.std() + y.mean()
    linear = recent(test_u) @ np.linalg.lstsq(recent(u), y[:, _SETTLING:].ravel())[0]
    print("Held-out error, as a share of the output's standard deviation:")
    truth = test_y[:, _SETTLING:].ravel()
    for name, guess in [
        ("GRU(32)", np.ravel(network)),
        (f"linear in the last {_LAGS} inputs", linear),
    ]:
        print(f"  {name:<30}{np.sqrt(np.mean((guess - truth) ** 2)) / truth.std():.3f}")


def _spring(random: np.random.Generator, samples: int) -> tuple[np.ndarray, np.ndarray]:
    """Force in N and measured position in mm."""
    force, position, speed = random.uniform(-1, 1, samples // 5).repeat(5), [0.0], 0.0
    for push in force:
        speed += 0.3 * (push - 0.4 * position[-1] - position[-1] ** 3 - 0.5 * speed)
        position.append(position[-1] + 0.3 * speed)
    return 200 * force, 10 * np.array(position[1:]) + random.normal(0, 0.05, samples)


def _identify_spring(random: np.random.Generator) -> None:
    plant = identify(*_spring(random, 1000), quick=True)
    named = dataclasses.replace(plant, input_names=("force",), output_names=("position",))
    print(describe(named, ["the recording"], "samples"))
    force, position = _spring(random, 1000)
    rmse, share = Scores.of(
        plant.simulate(force, position)[:, None], position[:, None], plant.warmup
    )
    print(
        f"On a fresh recording: RMSE {rmse[0]:.3f} mm, fit {share[0]:.1f}%. The noise is 0.05 mm."
    )
