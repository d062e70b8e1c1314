"""Every layer by its definition, on one whole sequence. It shares no loop with the library."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_bptt as jb


class Swish(jb.Stateless):
    """A user's stateless layer, which also changes the size."""

    def init(self, key, input_size):
        return {"slope": jnp.ones(input_size)}

    def apply(self, params, inputs, key):
        return jnp.append(inputs * jax.nn.sigmoid(params["slope"] * inputs), inputs.sum())


@dataclasses.dataclass(frozen=True)
class CausalConv(jb.Layer):
    """A user's layer with a state."""

    size: int
    width: int

    def init(self, key, input_size):
        return {"W": jax.random.normal(key, (self.size, self.width * input_size))}

    def init_state(self, params, input_size):
        return jnp.zeros((self.width - 1) * input_size)

    def advance(self, params, state, inputs, context):
        window = jnp.concatenate([state, inputs])
        return params["W"] @ window, window[len(inputs) :]


class Ahead(jb.Layer):
    """A user's layer that is not causal: it adds the episode's next step to each step."""

    is_causal = False

    def advance(self, params, state, inputs, context):
        steps = inputs.shape[1]
        later = jnp.arange(1, steps + 1, dtype="int32")[None]
        goes_on = later < (steps if context.lengths is None else context.lengths[:, None])
        if context.resets is not None:
            goes_on &= ~jnp.roll(context.resets, -1, 1)
        return inputs + jnp.where(goes_on[..., None], jnp.roll(inputs, -1, 1), 0), None


def scan_cell(cell, params, state, inputs, added=None):
    """`added` has what is added to the state after each step."""

    def step(state, now):
        state = cell.step(params, state, now[0])
        state = state if added is None else jax.tree.map(jnp.add, state, now[1])
        return state, cell.output(params, state, now[0])

    return lax.scan(step, cell.initial_state(params) if state is None else state, (inputs, added))


def run_episode(model, params, x, added=None):
    """One sequence with no padding and no resets. Pooling leaves a time axis of one step."""
    summary = None
    for layer, p, own in _each(model, params, added):
        if isinstance(layer, jb.Last):
            x = (x[-1] if summary is None else summary)[None]
        elif not isinstance(layer, jb.Dropout):
            x, summary = _run(layer, p, x, own), None
        if isinstance(layer, jb.Bidirectional):
            summary = jnp.concatenate([x[-1, : x.shape[1] // 2], x[0, x.shape[1] // 2 :]])
    return x


def _each(container, params, added):
    entries = iter(added or ())
    for layer, p in zip(container.layers, params):
        yield layer, p, next(entries, None) if layer.has_state else None


def _run(layer, p, x, added):
    match layer:
        case jb.Cell():
            return scan_cell(layer, p, None, x, added)[1]
        case jb.Bidirectional():
            flip = lambda tree: jax.tree.map(lambda a: a[::-1], tree)  # noqa: E731
            ahead, back = added or (None, None)
            halves = _run(layer.cell, p[0], x, ahead), _run(layer.cell, p[1], flip(x), flip(back))
            return jnp.concatenate([halves[0], halves[1][::-1]], 1)
        case jb.Network():
            return run_episode(layer, p, x, added)
        case jb.Residual():
            return x + run_episode(layer, p, x, added)
        case jb.Concat():
            branches = [_run(branch, q, x, own) for branch, q, own in _each(layer, p, added)]
            return jnp.concatenate(branches, 1)
        case jb.Tied():
            return run_episode(layer, p, x, added) @ p[0]["table"].T
        case jb.Feedback():
            return _closed_loop(layer, p, x, added and added[1])
        case jb.Select():
            return x[layer.name]
        case jb.Last():
            return x[-1:]
        case jb.Mean():
            return x.mean(0, keepdims=True)
        case jb.Attention():
            return jax.nn.softmax(x @ p["query"])[None] @ x
        case jb.LayerNorm():
            return jax.nn.standardize(x, epsilon=1e-5) * p["gain"] + p["bias"]
        case CausalConv():
            padded = jnp.pad(x, [(layer.width - 1, 0), (0, 0)])
            return jnp.hstack([padded[i : i + len(x)] for i in range(layer.width)]) @ p["W"].T
        case Ahead():
            return x + jnp.pad(x[1:], [(0, 1), (0, 0)])
    return jax.vmap(lambda u: layer.apply(p, u, None))(x)


def _closed_loop(layer, p, x, added):
    """Each pass over the sequence gets one more step right."""

    def one_pass(y, _):
        before = jnp.pad(y[:-1], [(1, 0), (0, x.shape[1] - y.shape[1])])
        return run_episode(layer, p, jnp.where(jnp.isnan(x), before, x), added), None

    first = jnp.zeros_like(run_episode(layer, p, jnp.zeros_like(x)))
    return lax.scan(one_pass, first, length=len(x))[0]


def reference_loss(model, params, batch, added=None):
    """Squared error, with each episode of each row cut out and run alone."""
    rows, steps = jax.tree.leaves(batch.inputs)[0].shape[:2]
    total, count = 0.0, 0
    for row in range(rows):
        length = steps if batch.lengths is None else batch.lengths[row]
        starts = [] if batch.resets is None else np.flatnonzero(batch.resets[row, :length])
        parts = []
        for a, b in itertools.pairwise(sorted({0, *starts, length})):
            own = jax.tree.map(lambda x, at=np.s_[row, a:b]: x[at], (batch.inputs, added))
            parts.append(run_episode(model, params, *own))
        if not parts:
            continue
        y, own = jnp.concatenate(parts), np.s_[row, :length]
        if model.ends_time:
            y, own = parts[-1], np.s_[row, None]
        d = np.asarray(batch.targets)[own]
        w = np.ones(len(d)) if batch.weights is None else batch.weights[own]
        w = np.where(np.isnan(d), 0, w.reshape(len(d), -1))
        total += jnp.sum(w * (y - np.nan_to_num(d)) ** 2) / 2
        count += (w != 0).any(1).sum()
    return total / max(count, 1)


def reference_value_and_grad(model, params, batch):
    return jax.jit(jax.value_and_grad(lambda p: reference_loss(model, p, batch)))(params)
