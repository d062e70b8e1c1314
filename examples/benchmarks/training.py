"""Wall time to the same validation score on JSB Chorales, compilation included.

    python examples/benchmarks/training.py jsb_chorales.json

All three train the network of examples/jsb_chorales.py from the same weights with the same
optimizer, and are validated every 32 updates. Each draws its own batches and dropout, so
the updates that they need differ by chance; the time per update is given too.
"""

import argparse
import multiprocessing
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import flax.linen as nn
import jax
import jax.numpy as jnp
import jsb_chorales as jsb
import numpy as np
import optax
import peers
import timing
import torch
from jsb_chorales import BATCH_SIZE, DECAY, KEYS, RATE, UNITS, UPDATES

import jax_bptt as jb

SCORE, EVERY = 8.30, 32
MODEL = jsb.network(jb.GRU)


def batches(data, multiple):
    """Shuffled batches, cut to their longest row rounded up to a multiple of steps."""
    random = np.random.default_rng(0)
    while True:
        order = random.permutation(len(data.lengths))
        for rows in np.resize(order, (-(-len(order) // BATCH_SIZE), BATCH_SIZE)):
            steps = -(-data.lengths[rows].max() // multiple) * multiple
            yield data.inputs[rows, :steps], data.targets[rows, :steps], data.lengths[rows]


def until_score(update, validate, data, most):
    for step in range(1, most + 1):
        update(*next(data))
        if step % EVERY == 0 and validate() <= SCORE:
            break
    return step, validate()


def fit(params, train, valid, steps):
    options = {"validation": valid, "validate_every": EVERY, "params": params}
    optimizer = jsb.adamw(UPDATES)
    return jb.fit(MODEL, train, optimizer, steps, None, jsb.LOSS, BATCH_SIZE, **options).history


def ours(params, train, valid, most):
    """`fit` does not stop at a score, so a first run finds the updates that the timed one takes.

    That run has a process of its own, so that it compiles nothing for the timed one.
    """
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        history = pool.apply(fit, (params, train, valid, most))
    steps = int(min(history.validation_step[history.validation_loss <= SCORE], default=most))
    return lambda: (steps, fit(params, train, valid, steps).validation_loss[-1])


def with_flax(params, train, valid, most):
    cell, cell_weights, _ = peers.flax_cell("GRU", params[2])

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, training):
            x = nn.Dropout(0.4)(nn.relu(nn.Dense(UNITS, name="first")(x)), not training)
            x = nn.RNN(nn.GRUCell(cell.features, name="cell"))(x)
            return nn.Dense(KEYS, name="last")(nn.Dropout(0.5)(x, not training))

    def loss(weights, key, inputs, targets, lengths):
        keys = {} if key is None else {"dropout": key}
        logits = Model().apply({"params": weights}, inputs, key is not None, rngs=keys)
        live = jnp.arange(inputs.shape[1]) < lengths[:, None]
        return optax.sigmoid_binary_cross_entropy(logits, targets).sum(-1).mean(where=live)

    @jax.jit
    def step(weights, opt_state, key, *batch):
        key, draws = jax.random.split(key)
        updates, opt_state = optimizer.update(
            jax.grad(loss)(weights, draws, *batch), opt_state, weights
        )
        return optax.apply_updates(weights, updates), opt_state, key

    def update(*batch):
        state[:] = step(*state, *batch)

    first, last = ({"kernel": params[i]["W"].T, "bias": params[i]["b"]} for i in (0, -1))
    weights, optimizer = {"first": first, "cell": cell_weights, "last": last}, jsb.adamw(UPDATES)
    state, score = [weights, optimizer.init(weights), jax.random.key(0)], jax.jit(loss)
    # Two lengths: further ones save less time than they take to compile.
    data = batches(train, 80)
    return lambda: until_score(update, lambda: score(state[0], None, *valid[:3]), data, most)


def with_torch(params, train, valid, most):
    first, last = torch.nn.Linear(KEYS, UNITS), torch.nn.Linear(UNITS, KEYS)
    gru = torch.nn.GRU(UNITS, UNITS, batch_first=True)
    weights = [*first.parameters(), *gru.parameters(), *last.parameters()]
    values = [params[i][name] for i, name in zip([0, 0, 2, 2, 2, 2, 4, 4], "WbUWbbWb")]
    for weight, value in zip(weights, values):
        weight.data = torch.tensor(np.array(value))
    optimizer = torch.optim.AdamW(weights, RATE, weight_decay=DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, UPDATES)
    F = torch.nn.functional

    def loss(training, *batch):
        inputs, targets, lengths = map(torch.from_numpy, batch)
        x = gru(F.dropout(first(inputs).relu(), 0.4, training))[0]
        each = F.binary_cross_entropy_with_logits(
            last(F.dropout(x, 0.5, training)), targets, reduction="none"
        )
        return each.sum(-1)[torch.arange(inputs.shape[1]) < lengths[:, None]].mean()

    def update(*batch):
        optimizer.zero_grad()
        loss(True, *batch).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        schedule.step()

    torch.manual_seed(0)
    validate = torch.no_grad()(lambda: loss(False, *valid[:3]))
    return lambda: until_score(update, validate, batches(train, 1), most)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="the JSON file")
    parser.add_argument("--brief", action="store_true", help="two updates")
    args = parser.parse_args()
    train, valid, _ = jsb.read(args.data)
    params = jsb.first_weights(MODEL, train)
    print(timing.hardware(), "\n")
    timing.print_row("", "Updates", "Validation", "Seconds", "ms per update", header=True)
    for name, prepare in [("jax_bptt", ours), ("flax and optax", with_flax), ("torch", with_torch)]:
        run = prepare(params, train, valid, 2 if args.brief else UPDATES)
        began = time.perf_counter()
        steps, score = run()
        score, seconds = float(score), time.perf_counter() - began
        timing.print_row(name, steps, score, f"{seconds:.1f}", f"{1e3 * seconds / steps:.1f}")


if __name__ == "__main__":
    main()
