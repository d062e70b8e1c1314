"""Add the two marked numbers among 600.

    python examples/adding_problem.py

Always answering 1 gives a mean squared error of 0.167.
"""

import functools

import common
import jax
import jax.numpy as jnp
import optax

import jax_bptt as jb

STEPS, UNITS = 600, 32


@functools.partial(jax.jit, static_argnames="count")
def problems(key, count=32):
    key_values, key_marks = jax.random.split(key)
    values = jax.random.uniform(key_values, (count, STEPS))
    # One mark in each half.
    places = jax.random.randint(key_marks, (count, 2), 0, STEPS // 2) + jnp.array([0, STEPS // 2])
    marks = jax.nn.one_hot(places, STEPS).sum(1)
    return jb.Batch(jnp.stack([values, marks], -1), (values * marks).sum(1, keepdims=True))


def main():
    args = common.parser(__doc__, "adding_problem.png").parse_args()
    key_weights, key_train, key_valid, key_test = jax.random.split(jax.random.key(0), 4)
    model, updates = jb.Network(jb.GRU(UNITS), jb.Last(), jb.Dense(1)), 3 if args.brief else 3000

    # Start the update gates with memories from 1 to 600 steps long (Tallec and Ollivier, 2018).
    gru, *rest = model.init(key_weights, 2)
    gru["b"] = gru["b"].at[UNITS : 2 * UNITS].set(jnp.log(jnp.linspace(1, STEPS, UNITS)))

    rate = optax.cosine_decay_schedule(1e-2, updates)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(rate))
    many = functools.partial(problems, count=500)
    valid, params = many(key_valid), (gru, *rest)
    run = jb.fit(model, problems, optimizer, updates, key_train, validation=valid, params=params)
    test = many(key_test)
    answers = jb.predict(model, run.params, test)
    print(f"Test mean squared error {jnp.mean((answers - test.targets) ** 2):.5f}")

    curve, scatter = common.panels(2)
    run.history.plot(curve).set_ylabel("half the squared error")
    scatter.plot(test.targets, answers, ".", markersize=3)
    scatter.set(xlabel="true sum", ylabel="the network's answer", title="Test problems")
    common.save_picture(args.picture)


if __name__ == "__main__":
    main()
