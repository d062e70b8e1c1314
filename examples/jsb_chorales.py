"""Predict the next chord of Bach's chorales.

    python examples/jsb_chorales.py jsb_chorales.json [--cell Elman] [--kernel True]

The data are from Boulanger-Lewandowski, Bengio and Vincent (2012), as the JSON file
of the repository czhuang/JSB-Chorales-dataset. The score is the negative
log-likelihood in nats, summed over the 88 keys and averaged over steps.
"""

import json
import time
from pathlib import Path

import common
import jax
import numpy as np
import optax

import jax_bptt as jb

KEYS, LOWEST_NOTE = 88, 21
UNITS, BATCH_SIZE, RATE, DECAY, UPDATES = 200, 8, 5e-3, 0.2, 1200
LOSS = jb.losses.binary_cross_entropy
KERNELS = {"auto": "auto", "True": True, "False": False}


def read(path):
    """The training, validation and test pieces, each as a batch."""

    def piano_roll(piece):
        roll = np.zeros((len(piece), KEYS), np.float32)
        for step, chord in enumerate(piece):
            roll[step, np.array(chord, int) - LOWEST_NOTE] = 1
        return roll

    pieces = json.loads(Path(path).read_bytes())
    rolls = [list(map(piano_roll, pieces[name])) for name in ("train", "valid", "test")]
    return [jb.pad([x[:-1] for x in part], [x[1:] for x in part]) for part in rolls]


def network(cell):
    chords = jb.Dense(UNITS, jax.nn.relu), jb.Dropout(0.4)
    return jb.Network(*chords, cell(UNITS), jb.Dropout(0.5), jb.Dense(KEYS))


def first_weights(model, train):
    """The output starts at how often each key is played."""
    params = model.init(jax.random.key(0), KEYS)
    share = (train.targets.sum((0, 1)) + 0.1) / train.lengths.sum()
    params[-1]["b"] = np.log(share / (1 - share)).astype(np.float32)
    return params


def adamw(steps):
    rate = optax.cosine_decay_schedule(RATE, steps)
    return optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, weight_decay=DECAY))


def main():
    parser = common.parser(__doc__, "jsb_chorales.png")
    parser.add_argument("data", help="the JSON file")
    parser.add_argument("--cell", choices=["Elman", "GRU", "LSTM"], default="GRU")
    parser.add_argument("--kernel", choices=KERNELS, default="auto", help="as in jb.BPTT")
    args = parser.parse_args()
    train, valid, test = read(args.data)

    began, steps = time.perf_counter(), 3 if args.brief else UPDATES
    model = network(getattr(jb, args.cell))
    method, params = jb.BPTT(kernel=KERNELS[args.kernel]), first_weights(model, train)
    options = {"loss": LOSS, "batch_size": BATCH_SIZE, "method": method, "params": params}
    run = jb.fit(model, train, adamw(steps), steps, validation=valid, **options)
    print(f"Validation {run.history.validation_loss.min():.3f} at update {run.step}")
    score = jb.evaluate(model, run.params, test, LOSS)
    print(f"Test {score:.3f}, after {time.perf_counter() - began:.0f} s")

    curve, roll = common.panels(2)
    run.history.plot(curve).set(ylabel="nats per step", ylim=(6, 12))
    chances = jax.nn.sigmoid(jb.predict(model, run.params, test)[0, : test.lengths[0]])
    image = roll.imshow(chances.T, origin="lower", aspect="auto", cmap="Blues", vmin=0, vmax=1)
    roll.set(xlabel="step", ylabel="piano key", ylim=(30, 80), title="Predictions for a test piece")
    roll.figure.colorbar(image, label="predicted probability")
    common.save_picture(args.picture)


if __name__ == "__main__":
    main()
