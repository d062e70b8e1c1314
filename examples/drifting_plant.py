"""Track a plant whose gain drifts, with an update at every sample.

    python examples/drifting_plant.py

The network sees only the input. A copy that stops learning is shown beside it.
"""

import common
import jax
import numpy as np
import optax

import jax_bptt as jb

CHUNK, STEADY = 100, 5000


def stream(samples):
    """The plant's samples as they come in, a few at a time, and its gain."""
    random, x = np.random.default_rng(0), 0.0
    for first in range(0, samples, CHUNK):
        gain = 1 + 0.6 * np.sin(2 * np.pi * max(first - STEADY, 0) / 15_000)
        u, y = random.uniform(-1, 1, CHUNK // 4).repeat(4), np.zeros(CHUNK)
        for k in range(CHUNK):
            y[k] = x = 0.8 * x + 0.3 * gain * np.tanh(2 * u[k])
        yield jb.Batch(u[None, :, None], y[None, :, None]), gain


def main():
    args = common.parser(__doc__, "drifting_plant.png").parse_args()
    model = jb.Network(jb.GRU(6), jb.Dense(1))
    learner = jb.online_trainer(model, optax.adam(2e-3))
    online = learner.init(model.init(jax.random.key(0), 1))

    gains, errors, frozen, state = [], [], online.params, online.state
    for batch, gain in stream(3 * CHUNK if args.brief else 25_000):
        online, info = learner.step(online, batch)
        fixed, state = model.apply(frozen, batch.inputs, state)
        frozen = online.params if CHUNK * len(gains) < STEADY else frozen
        gains.append(gain)
        errors.append([np.sqrt(np.mean((y - batch.targets) ** 2)) for y in (info.outputs, fixed)])
    learning, stopped = np.mean(errors[len(errors) // 5 :], 0)
    print(f"Error while the gain drifts: {learning:.3f} learning online, {stopped:.3f} frozen")

    drift, error = common.panels(2)
    samples = CHUNK * np.arange(len(gains))
    drift.plot(samples, gains, color="black")
    drift.set(xlabel="sample", ylabel="the plant's gain")
    error.semilogy(samples, errors, label=["learning online", f"frozen at sample {STEADY}"])
    error.set(xlabel="sample", ylabel="root mean square error")
    error.legend()
    common.save_picture(args.picture)


if __name__ == "__main__":
    main()
