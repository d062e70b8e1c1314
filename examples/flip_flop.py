"""Train a 3-bit flip-flop, and find the eight stable points in which it keeps its bits.

    python examples/flip_flop.py

Each input gets rare pulses of +1 or -1, and its output must hold the sign of the last one.
"""

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_bptt as jb

BITS, STEPS = 3, 100


@jax.jit
def trials(key):
    key_when, key_sign = jax.random.split(key)
    when = jax.random.bernoulli(key_when, 0.05, (32, STEPS, BITS)).at[:, 0].set(True)
    pulses = when * jax.random.rademacher(key_sign, when.shape, float)
    latest = jax.lax.cummax(when * jnp.arange(STEPS)[:, None], axis=1)
    return jb.Batch(pulses, jnp.take_along_axis(pulses, latest, 1))


def main():
    args = common.parser(__doc__, "flip_flop.png").parse_args()
    model, updates = jb.Network(jb.GRU(16), jb.Dense(BITS)), 3 if args.brief else 2000
    optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, updates), weight_decay=0.1)
    params = jb.fit(model, trials, optimizer, updates).params

    test = trials(jax.random.key(1))
    (states,) = model.states(params, test.inputs)
    # Starts between visited states find the saddles as well as the memories.
    visited = np.array(states).reshape(-1, states.shape[-1])
    between = (visited + np.random.default_rng(0).permutation(visited)) / 2
    points = jb.analysis.fixed_points(model, params, np.zeros(BITS), (between,), count=1000)
    kinds = [point.stability for point in points]
    print({kind: kinds.count(kind) for kind in sorted(set(kinds))})

    flat, reach = common.panels(2)
    space = flat.figure.add_subplot(flat.get_subplotspec(), projection="3d")
    flat.remove()
    centre = visited.mean(0)
    axes = np.linalg.svd(visited - centre, full_matrices=False)[2][:3].T
    for row in states[:12]:
        space.plot(*((row - centre) @ axes).T, color="0.7", linewidth=0.4)
    for kind, style in [("stable", "oC0"), ("saddle", "xC3")]:
        found = [(p.state[0] - centre) @ axes for p in points if p.stability == kind]
        space.plot(*np.reshape(found, (-1, 3)).T, style, markersize=5, label=f"{len(found)} {kind}")
    space.set(xlabel="PC 1", ylabel="PC 2", zlabel="PC 3", xticks=[], yticks=[], zticks=[])
    space.legend(loc="upper left")
    jb.analysis.gradient_reach(model, params, test).plot(reach)
    common.save_picture(args.picture)


if __name__ == "__main__":
    main()
