"""A character model that writes text.

    python examples/characters.py [--text book.txt]

Without a text, it learns from the language reference that comes with Python.
"""

import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import common
import jax
import numpy as np
import optax

import jax_bptt as jb

WIDTH, WINDOW, PROMPT = 128, 128, 24


def network(letters):
    block = jb.Residual(jb.LayerNorm(), jb.GRU(WIDTH), jb.Dropout(0.2))
    return jb.Network(jb.Tied(jb.Embed(letters, WIDTH), block, block, jb.LayerNorm()))


def reference():
    """Each paragraph once, as the topics overlap."""
    paragraphs = (" ".join(x.split()) for topic in topics.values() for x in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(x for x in paragraphs if x[:1].isupper() and "---" not in x))


def main():
    parser = common.parser(__doc__, "characters.png")
    parser.add_argument("--text", type=Path, help="a text file in UTF-8")
    args = parser.parse_args()
    text = args.text.read_text("utf-8-sig") if args.text else reference()
    if len(text) < 20 * WINDOW:
        parser.error(f"the text has {len(text)} characters, and needs {20 * WINDOW} or more")
    letters, tokens = np.unique(list(text), return_inverse=True)
    parts = np.split(tokens, [len(tokens) * 9 // 10])
    train, valid = (jb.windows(x[:-1], x[1:], WINDOW, warmup=8) for x in parts)

    model, steps = network(len(letters)), 3 if args.brief else 1500
    optimizer = optax.adamw(optax.cosine_decay_schedule(5e-3, steps), weight_decay=0.1)
    run = jb.fit(model, train, optimizer, steps, None, jb.losses.cross_entropy, 32, valid)
    print(model.summary(run.params))
    bits = run.history.validation_loss.min() / np.log(2)
    print(f"\n{len(text):,} characters; {bits:.2f} bits for each of the last tenth")

    curve, page = common.panels(2)
    run.history.plot(curve).set(ylabel="nats per character", ylim=(0.5, 3))
    prompt, samples = parts[1][None, :PROMPT], []
    for temperature in (0.4, 0.8):
        new = jb.generate(model, run.params, prompt, 300, jax.random.key(0), temperature)
        sample = "".join(letters[np.append(prompt, new)])
        samples.append(f"At temperature {temperature}:\n{textwrap.fill(sample, 54)}")
    print("", *samples, sep="\n\n")
    page.text(0, 1, "\n\n".join(samples), va="top", family="monospace", size=8, parse_math=False)
    page.axis("off")
    common.save_picture(args.picture)


if __name__ == "__main__":
    main()
