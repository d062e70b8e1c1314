"""The networks of jobs.py in torch and in flax, with the same weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import peers
import torch
from torch.nn import functional as F

DEVICE = "cpu" if jax.default_backend() == "cpu" else "cuda"
wait = getattr(torch, DEVICE).synchronize


def tensor(x):
    return torch.as_tensor(x, device=DEVICE)


class TorchModel(torch.nn.Module):
    """All the recurrent layers are one module, which lets torch fuse them."""

    def __init__(self, job):
        super().__init__()
        self.job, kind = job, getattr(torch.nn, job.cell)
        self.embed = torch.nn.Embedding(job.outputs, job.features) if job.tokens else None
        options = {"dropout": job.dropout, "bidirectional": job.ragged, "batch_first": True}
        self.cells = kind(job.features, job.units, job.depth, **options)
        self.dense = torch.nn.Linear(job.units * (1 + job.ragged), job.outputs)
        self.to(DEVICE)

    def forward(self, x, lengths=None, state=None):
        x = x if self.embed is None else self.embed(x)
        if lengths is not None:
            packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True, False)
            ends = self.cells(packed)[1][0]
            return self.dense(torch.cat([ends[-2], ends[-1]], -1)), None
        x, state = self.cells(x, state)
        return self.dense(x[:, -1] if self.job.last else x), state

    def loss(self, inputs, targets, lengths):
        outputs, targets = self(tensor(inputs), lengths)[0], tensor(targets)
        if targets.is_floating_point():
            return F.mse_loss(outputs, targets, reduction="sum") / (2 * len(outputs))
        return F.cross_entropy(outputs.flatten(0, -2), targets.flatten())


def torch_step(module, batch):
    """One Adam step, and the loss before any, without dropout."""
    optimizer = torch.optim.Adam(module.parameters(), 1e-3, fused=True)
    first = module.eval().loss(*batch[:3]).item()
    module.train()

    def step():
        optimizer.zero_grad()
        module.loss(*batch[:3]).backward()
        optimizer.step()
        wait()

    return step, first


def torch_generate(module, prompt, steps, sampled):
    with torch.no_grad():
        tokens, state, made = tensor(prompt), None, []
        for _ in range(steps):
            logits, state = module(tokens, state=state)
            last = logits[:, -1]
            tokens = torch.multinomial(last.softmax(-1), 1) if sampled else last.argmax(-1, True)
            made.append(tokens)
        return torch.cat(made, 1).cpu().numpy()


def flax_step(job, params, batch):
    """The same for flax with optax. The step is jitted, and donates its state."""
    recurrent = [p for p in params[job.tokens : -1] if p]
    cells = [peers.flax_cell(job.cell, p) for p in (recurrent[0] if job.ragged else recurrent)]

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, lengths, training):
            x = nn.Embed(job.outputs, job.features, name="embed")(x) if job.tokens else x
            x = x.swapaxes(0, 1)
            runs = [
                nn.RNN(type(cell)(job.units, name=f"cell {i}"), time_major=True)
                for i, (cell, _, _) in enumerate(cells)
            ]
            if job.ragged:
                options = {"seq_lengths": lengths, "return_carry": True}
                ends = [run(x, reverse=i > 0, **options)[0][1] for i, run in enumerate(runs)]
                return nn.Dense(job.outputs, name="dense")(jnp.concatenate(ends, -1))
            for i, run in enumerate(runs):
                x = run(nn.Dropout(job.dropout)(x, not training) if i else x)
            return nn.Dense(job.outputs, name="dense")(x[-1] if job.last else x.swapaxes(0, 1))

    def loss(weights, key, inputs, targets, lengths):
        keys = {} if key is None else {"dropout": key}
        outputs = Model().apply({"params": weights}, inputs, lengths, key is not None, rngs=keys)
        if jnp.issubdtype(targets.dtype, jnp.floating):
            return optax.l2_loss(outputs, targets).sum(-1).mean()
        return optax.softmax_cross_entropy_with_integer_labels(outputs, targets).mean()

    def update(state, *batch):
        weights, opt_state, key = state
        key, draws = jax.random.split(key)
        updates, opt_state = optimizer.update(jax.grad(loss)(weights, draws, *batch), opt_state)
        return optax.apply_updates(weights, updates), opt_state, key

    def step():
        state[:] = compiled(tuple(state), *batch[:3])
        jax.block_until_ready(state[0])

    weights = {f"cell {i}": own for i, (_, own, _) in enumerate(cells)}
    weights["dense"] = {"kernel": params[-1]["W"].T, "bias": params[-1]["b"]}
    weights |= {"embed": {"embedding": params[0]["table"]}} if job.tokens else {}
    weights = jax.tree.map(lambda x: jnp.array(np.array(x)), weights)
    optimizer, compiled = optax.adam(1e-3), jax.jit(update, donate_argnums=0)
    state = [weights, optimizer.init(weights), jax.random.key(0)]
    return step, float(jax.jit(loss)(weights, None, *batch[:3]))
