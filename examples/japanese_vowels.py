"""Tell nine speakers apart, from utterances of 7 to 29 steps.

    python examples/japanese_vowels.py japanese_vowels_train.ts japanese_vowels_test.ts

The data are from Kudo, Toyama and Shimbo (1999), in the UCI repository; the .ts files are
at timeseriesclassification.com. The settings were chosen with --cross-validate.
"""

from pathlib import Path

import common
import jax
import numpy as np
import optax

import jax_bptt as jb

MODEL = jb.Network(
    jb.Dropout(0.1), jb.Bidirectional(jb.GRU(64)), jb.Last(), jb.Dropout(0.3), jb.Dense(9)
)


def read(path):
    lines = Path(path).read_text().partition("@data")[2].split()
    rows = [line.split(":") for line in lines]
    utterances = [np.array([channel.split(",") for channel in row[:-1]], float).T for row in rows]
    return jb.pad(utterances, [int(row[-1]) - 1 for row in rows])


def train_and_predict(train, test, seed, steps):
    frames = np.concatenate([x[:n] for x, n in zip(train.inputs, train.lengths)])
    train, test = (
        b._replace(inputs=(b.inputs - frames.mean(0)) / frames.std(0)) for b in (train, test)
    )
    optimizer = optax.adamw(optax.cosine_decay_schedule(5e-3, steps), weight_decay=0.1)
    run = jb.fit(MODEL, train, optimizer, steps, jax.random.key(seed), jb.losses.cross_entropy, 32)
    return run, jb.predict(MODEL, run.params, test).argmax(1)


def cross_validate(data, steps):
    fold, right = np.arange(len(data.targets)) % 5, 0
    for k in range(5):
        train, held = (jax.tree.map(lambda x, m=m: x[m], data) for m in (fold != k, fold == k))
        right += (train_and_predict(train, held, k, steps)[1] == held.targets).sum()
    return right / len(fold)


def main():
    parser = common.parser(__doc__, "japanese_vowels.png")
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--cross-validate", action="store_true", help="on the training file")
    args = parser.parse_args()
    train, (seeds, steps) = read(args.train), (1, 3) if args.brief else (5, 800)
    if args.cross_validate:
        print(f"Five-fold accuracy {cross_validate(train, steps):.1%}")
        return

    test, confusion = read(args.test), np.zeros((9, 9), int)
    for seed in range(seeds):
        run, guesses = train_and_predict(train, test, seed, steps)
        np.add.at(confusion, (test.targets, guesses), 1)
        print(f"Seed {seed}: {np.mean(guesses == test.targets):.1%}")
    print(f"Mean test accuracy {confusion.trace() / confusion.sum():.1%}")

    curve, table = common.panels(2)
    run.history.plot(curve).set_ylabel("cross-entropy")
    table.imshow(confusion > 0, cmap="Blues", vmax=4, extent=(0.5, 9.5, 9.5, 0.5))
    for speaker, guess in np.argwhere(confusion):
        table.text(
            guess + 1, speaker + 1, confusion[speaker, guess], ha="center", va="center", size=8
        )
    table.set(xlabel="guess", ylabel="speaker", xticks=range(1, 10), title="Test set, all seeds")
    common.save_picture(args.picture)


if __name__ == "__main__":
    main()
