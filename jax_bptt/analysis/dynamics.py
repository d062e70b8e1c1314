"""Fixed points and Lyapunov exponents. Both are computed in float64, without noise."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_bptt.analysis.least_squares import least_squares
from jax_bptt.engine.flat import from_vector, to_vector
from jax_bptt.engine.precision import cast_floats, in_float64
from jax_bptt.layers.contexts import Params, State, Step, shape_of
from jax_bptt.layers.protocol import each_input
from jax_bptt.network.batch import Batch, as_array
from jax_bptt.network.compiling import Compiled, meaning_of_model
from jax_bptt.network.forward import in_dtype
from jax_bptt.network.inputs import checked_inputs
from jax_bptt.network.model import Network
from jax_bptt.network.shapes import kind_of, size_of


class FixedPoint(NamedTuple):
    """A state that a step leaves as it is, or nearly.

    Attributes:
        state: one entry per recurrent layer, with no batch axis.
        residual: how far one step moves it.
        eigenvalues: those of the step's Jacobian there, the largest in size first.
        stability: `"stable"`, `"saddle"`, `"unstable"`, or `"marginal"` if the largest
            eigenvalue is on the unit circle; `"slow"` for a point that is not fixed.
    """

    state: State
    residual: float
    eigenvalues: np.ndarray
    stability: str

    @property
    def is_fixed(self) -> bool:
        return self.stability != "slow"


def fixed_points(
    model: Network,
    params: Params,
    inputs: Any,
    starts: State = None,
    count: int = 256,
    distance: float = 1e-3,
) -> list[FixedPoint]:
    """The distinct fixed points under a constant input, followed by the slow points.

    Each search moves one start to where a step moves it least. A point is fixed if
    that movement is rounding error; otherwise it is a slow point.

    Args:
        model: a network that runs forward in time.
        params: its weights.
        inputs: the constant input, (features,).
        starts: states to search from, with any leading axes, such as those from
            `model.states`. By default they are random, of sizes from 0.1 to 3.
        count: the most starts to use.
        distance: points that are closer than this are the same.

    Examples:
        >>> model = jb.Network(jb.Elman(1, bias=False))
        >>> params = ({"W": jnp.full((1, 1), 2.0), "U": jnp.zeros((1, 0))},)
        >>> points = jb.analysis.fixed_points(model, params, [])
        >>> sorted((round(p.state[0].item(), 3) + 0, p.stability) for p in points)
        [(-0.958, 'stable'), (0.0, 'unstable'), (0.958, 'stable')]
    """
    _require_one_way(model)
    one_step = each_input(_as_one_step, kind_of(model), inputs, "inputs")
    one_step = checked_inputs(model, params, Batch(one_step, None), None)[0].inputs
    inputs, size = jax.tree.map(lambda x: x[0, 0], one_step), size_of(one_step)
    params, inputs, starts = jax.device_get((params, inputs, starts))
    with in_float64():
        params, random = cast_floats(params, jnp.float64), np.random.default_rng(0)
        given = model, meaning_of_model(model, params, one_step), params
        like = jax.tree.map(lambda x: x[0], model.initial_state(params, 1, size))
        if starts is None:
            sizes = np.geomspace(0.1, 3, count)[:, None]
            x = to_vector(like) + sizes * random.normal(size=(count, len(to_vector(like))))
        else:
            x = _as_rows(starts, like)
            x = x[random.permutation(len(x))[:count]]
        found, residuals = map(np.asarray, _search(*given, like, inputs, x))

        def point(i: int) -> FixedPoint:
            values = np.linalg.eigvals(_jacobian(*given, like, inputs, found[i]))
            values = values[np.argsort(-abs(values))]
            fixed = residuals[i] <= 1e-12 * (1 + np.linalg.norm(found[i]))
            state = jax.tree.map(np.asarray, from_vector(jnp.asarray(found[i]), like))
            return FixedPoint(
                state, float(residuals[i]), values, _kind(values) if fixed else "slow"
            )

        kept: list[int] = []
        for i in np.argsort(residuals)[: np.isfinite(residuals).sum()]:
            if (np.linalg.norm(found[kept] - found[i], axis=1) >= distance).all():
                kept.append(int(i))
        return sorted(map(point, kept), key=lambda p: not p.is_fixed)


def lyapunov_spectrum(
    model: Network,
    params: Params,
    inputs: Any,
    state: State = None,
    count: int | None = None,
    warmup: int | None = None,
) -> np.ndarray:
    """The Lyapunov exponents along each row's trajectory, (batch, count), in nats per step.

    They are the mean growth rates of a frame that is carried along by the step's
    Jacobian and orthonormalised each time. A positive one means chaos.

    Args:
        model: a network that runs forward in time.
        params: its weights.
        inputs: (batch, time, features); thousands of steps give two digits.
        state: the state to start from. A fixed point, as zero often is, is never left.
        count: how many of the largest to compute; all by default.
        warmup: the first steps, which do not count; a tenth by default.

    Examples:
        >>> model = jb.Network(jb.Elman(2, activation=lambda z: z, bias=False))
        >>> params = ({"W": jnp.diag(jnp.exp(jnp.array([-1.0, -0.1]))), "U": jnp.zeros((2, 0))},)
        >>> print(jb.analysis.lyapunov_spectrum(model, params, jnp.zeros((1, 500, 0))).round(3))
        [[-0.1 -1. ]]
    """
    _require_one_way(model)
    batch, state = checked_inputs(model, params, Batch(inputs, None), state)
    (rows, steps), features = shape_of(batch.inputs), size_of(batch.inputs)
    params, inputs, state = jax.device_get((params, batch.inputs, state))
    warmup = steps // 10 if warmup is None else warmup
    with in_float64():
        params = cast_floats(params, jnp.float64)
        start = model.initial_state(params, rows, features)
        if state is not None:
            start = jax.tree.map(lambda own, x: jnp.asarray(x, own.dtype), start, state)
        size = int(jax.eval_shape(jax.vmap(to_vector), start).shape[1])
        count = size if count is None else count
        if not (0 <= warmup < steps and 0 < count <= size):
            raise ValueError(
                f"warmup must be under the {steps} steps and count from 1 to the state's size "
                f"{size}, but got warmup={warmup} and count={count}."
            )
        frame = np.linalg.qr(np.random.default_rng(0).normal(size=(size, count)))[0]
        meaning = meaning_of_model(model, params, inputs)
        sums = np.asarray(_growth(model, meaning, params, start, inputs, frame, warmup))
    if np.isnan(sums).any():
        raise FloatingPointError("The trajectory runs into NaN or infinity, so it has no spectrum.")
    return -np.sort(-sums / (steps - warmup))


def _next_state(model: Network, params: Params, state: State, inputs: Array) -> State:
    inputs = in_dtype(model, inputs, jnp.float64)
    return cast_floats(Step(jnp.float64).call(model, params, state, inputs)[1], jnp.float64)


def _map(model: Network, params: Params, like: State, inputs: Array, x: Array) -> Array:
    """F, on states as vectors."""
    return to_vector(_next_state(model, params, from_vector(x, like), inputs))


_jacobian = Compiled(jax.jacfwd(_map, 4))


@Compiled
def _search(model: Network, params: Params, like: State, inputs: Array, starts: Array) -> Any:
    def search(x: Array) -> tuple[Array, Array]:
        x, cost = least_squares(lambda x: _map(model, params, like, inputs, x) - x, x, 300)
        return x, jnp.sqrt(cost)

    return lax.map(search, starts)


@Compiled
def _growth(
    model: Network, params: Params, start: State, inputs: Array, frame: Array, warmup: int
) -> Array:
    def step(carry: Any, u: Array) -> tuple[Any, None]:
        state, frame, total, k = carry
        _, push = jax.linearize(functools.partial(_map, model, params, state, u), to_vector(state))
        frame, R = jnp.linalg.qr(jax.vmap(push, 1, 1)(frame))
        total += jnp.where(k >= warmup, jnp.log(abs(jnp.diag(R))), 0)
        return (_next_state(model, params, state, u), frame, total, k + 1), None

    def row(state: State, inputs: Array) -> Array:
        return lax.scan(step, (state, frame, jnp.zeros(frame.shape[1]), 0), inputs)[0][2]

    return jax.vmap(row)(start, inputs)


def _kind(eigenvalues: np.ndarray) -> str:
    sizes, margin = abs(eigenvalues), 1e-6
    if sizes[0] <= 1 + margin:
        return "stable" if sizes[0] < 1 - margin else "marginal"
    return "saddle" if sizes[-1] < 1 - margin else "unstable"


def _as_rows(states: State, like: State) -> Array:
    def rows(x: Any, one: Array) -> Array:
        if jnp.shape(x)[jnp.ndim(x) - one.ndim :] != one.shape:
            raise ValueError(f"starts has a leaf {jnp.shape(x)}, which should end in {one.shape}.")
        return jnp.asarray(x, one.dtype).reshape(-1, *one.shape)

    if jax.tree.structure(states) != jax.tree.structure(like):
        raise ValueError(
            "starts must be a tuple with one entry per recurrent layer, as a state is."
        )
    return jax.vmap(to_vector)(jax.tree.map(rows, states, like))


def _as_one_step(name: str, kind: Any, x: Any) -> Any:
    if np.ndim(x := as_array(name, x)) != 1:
        raise ValueError(f"{name} must have shape (features,), but has shape {np.shape(x)}.")
    return x[None, None]


def _require_one_way(model: Network) -> None:
    for i, layer in enumerate(model.layers):
        if not layer.is_causal:
            raise ValueError(
                f"{layer} looks at the future, so it has no one step from state to state. "
                "Of a Bidirectional layer, take its cell."
            )
        if layer.ends_time and layer.has_state:
            raise ValueError(
                f"{layer} pools over time, which is no part of the dynamics. Study the layers "
                f"before the pooling, as in jb.Network(*model.layers[:{i}]) with params[:{i}]."
            )
    if not model.has_state:
        raise ValueError("The network has no cell, and so no state to study.")
