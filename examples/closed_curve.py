"""The classic network, with no inputs, learns to draw a figure of eight.

    python examples/closed_curve.py

Two of its nodes are the pen. It is trained on three laps, and then draws ten.
"""

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_bptt import classic

NODES, LAP, PEN = 24, 32, [0, 1]


def curve(steps):
    angle = 2 * np.pi * np.arange(1, steps + 1) / LAP
    return 0.5 * np.stack([np.sin(angle), np.sin(2 * angle)], 1)


def main():
    args = common.parser(__doc__, "closed_curve.png").parse_args()
    key_w, key_x = jax.random.split(jax.random.key(0))
    W, x0 = jax.random.orthogonal(key_w, NODES), 0.5 * jax.random.normal(key_x, (NODES,))
    updates, targets = 5 if args.brief else 6000, jnp.asarray(curve(3 * LAP))

    rate = optax.cosine_decay_schedule(3e-3, updates)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(rate))
    step, opt_state = classic.train_step(optimizer, PEN), optimizer.init(W)
    first, losses = W, []
    for _ in range(updates):
        W, opt_state, E = step(W, opt_state, x0, targets)
        losses.append(E)
    drawn = classic.forward(W, x0, 10 * LAP)[:, PEN]
    print(f"E fell from {losses[0]:.3g} to {losses[-1]:.3g}")
    print(f"Largest miss in ten laps: {abs(drawn - curve(10 * LAP)).max():.3f}")

    picture, loss, adjoint = common.panels(3)
    picture.plot(*curve(LAP + 1).T, color="0.8", linewidth=6, label="target")
    picture.plot(*drawn.T, ".-", linewidth=0.5, markersize=3, label="network, ten laps")
    picture.set(xlabel="node 0", ylabel="node 1", ylim=(-0.6, 0.85))
    picture.legend(loc="upper center", ncols=2)
    loss.semilogy(losses, linewidth=0.7)
    loss.set(xlabel="update", ylabel="E")
    for label, weights in [("before training", first), ("after", W)]:
        states = classic.forward(weights, x0, len(targets))
        delta = classic.adjoint(weights, x0, states, targets, PEN)
        adjoint.semilogy(range(1, len(delta) + 1), jnp.linalg.norm(delta, axis=1), label=label)
    adjoint.set(xlabel="step k", ylabel="size of δ(k)")
    adjoint.legend()
    common.save_picture(args.picture)


if __name__ == "__main__":
    main()
