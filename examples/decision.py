"""A rate network that obeys Dale's law learns which of two noisy inputs is the stronger.

    python examples/decision.py

The stimulus lasts 800 ms. After a pause, two outputs give the choice. Times are in ms.
"""

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_bptt as jb

DT, UNITS, NOISE = 20, 50, 0.6
TIME = np.arange(0, 1400, DT)
STIMULUS, ANSWER = (TIME >= 200) & (TIME < 1000), TIME >= 1200
CELL = jb.Leaky(
    UNITS,
    dt=DT,
    tau=100,
    activation=jax.nn.relu,
    noise=0.05,
    excitatory=0.8,
    mask=1 - np.eye(UNITS),
)


def trials(key, coherence):
    evidence = 0.5 * (1 + coherence[:, None, None] * jnp.array([-1, 1]))
    noise = NOISE * jax.random.normal(key, (len(coherence), len(TIME), 2))
    choices = jnp.broadcast_to(coherence[:, None] > 0, noise.shape[:2]).astype(int)
    weights = jnp.broadcast_to(ANSWER, choices.shape)
    return jb.Batch((evidence + noise) * STIMULUS[:, None], choices, weights=weights)


@jax.jit
def training_trials(key):
    key_coherence, key_noise = jax.random.split(key)
    return trials(key_noise, jax.random.uniform(key_coherence, (64,), minval=-0.5, maxval=0.5))


def low_activity(params, states):
    return 1e-2 * jnp.mean(states[0] ** 2)


def main():
    args = common.parser(__doc__, "decision.png").parse_args()
    model, updates = jb.Network(CELL, jb.Dense(2)), 3 if args.brief else 3000
    rate = optax.cosine_decay_schedule(3e-3, updates)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(rate))
    loss = jb.losses.cross_entropy
    run = jb.fit(model, training_trials, optimizer, updates, loss=loss, penalty=low_activity)

    levels, repeats = np.linspace(-0.4, 0.4, 17), 500
    test = trials(jax.random.key(1), jnp.repeat(levels, repeats))
    outputs = model.apply(run.params, test.inputs, key=jax.random.key(2))[0]
    lean = (outputs[..., 1] - outputs[..., 0]).reshape(len(levels), repeats, -1)
    chosen = (lean[..., -1] > 0).mean(1)
    ideal = (test.inputs.sum(1).argmax(1) == 1).reshape(len(levels), repeats).mean(1)
    ours, best = (
        np.where(levels > 0, p, 1 - p)[abs(levels) > 0.01].mean() for p in (chosen, ideal)
    )
    print(f"Right on {ours:.1%} of trials; an ideal observer gets {best:.1%}")

    curve, course, matrix = common.panels(3)
    curve.plot(levels, ideal, color="0.6", label="ideal observer")
    curve.plot(levels, chosen, "o", label="network")
    curve.set(xlabel="coherence", ylabel="share of choices of input 2")
    curve.legend()
    for level, trace in zip(levels[::4], lean[::4].mean(1)):
        course.plot(TIME, trace, label=f"{level:+.1f}")
    course.set(xlabel="time (ms)", ylabel="mean lean to input 2 (logit)")
    course.legend(title="coherence", fontsize=8)
    W = CELL.effective_weights(run.params[0])
    matrix.figure.colorbar(matrix.imshow(W, cmap="RdBu_r", vmin=-0.4, vmax=0.4), label="weight")
    matrix.set(xlabel="from unit", ylabel="to unit")
    common.save_picture(args.picture)


if __name__ == "__main__":
    main()
