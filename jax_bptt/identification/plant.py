"""An identified machine, in its own units."""

import dataclasses
import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_bptt.analysis.least_squares import least_squares
from jax_bptt.engine.precision import full_precision
from jax_bptt.files import archive
from jax_bptt.files.archive import PathLike
from jax_bptt.files.description import describe, rebuild
from jax_bptt.identification import clock
from jax_bptt.identification.recordings import Scaling, by_names, columns, shifted, unbroken
from jax_bptt.layers.contexts import Params
from jax_bptt.network import shapes
from jax_bptt.network.model import Network

WARMUP = 50
_FAR, _LOST = 100, 1e4  # In standard deviations of the recorded outputs.


class Scores(NamedTuple):
    """For each output: the root mean square error, and the fit 100 (1 - rmse / deviation) in %."""

    rmse: np.ndarray
    fit: np.ndarray

    @staticmethod
    def of(simulated: np.ndarray, measured: np.ndarray) -> "Scores":
        """Over the rows that have both. Without any, or any variation, a score is NaN."""
        measured = np.ma.masked_where(np.isnan(simulated), np.ma.masked_invalid(measured))
        if not measured.count():
            return Scores(*np.full((2, measured.shape[1]), np.nan))
        rmse = np.ma.sqrt(((simulated - measured) ** 2).mean(0))
        return Scores(
            *(np.ma.filled(x, np.nan) for x in (rmse, 100 * (1 - rmse / measured.std(0))))
        )


class Members(NamedTuple):
    """An ensemble, with the members first on every leaf. All is in scaled units.

    Attributes:
        params: the network's weights.
        speeds: how much each state changes in a step.
        noise: each output's error on the training data.
    """

    params: Params
    speeds: Any
    noise: Any


class PlantState(NamedTuple):
    """Each member's state, and the scaled inputs that are still on their way through the delays."""

    states: Array
    waiting: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Plant:
    """What `identify` returns. Its output is the median of its members' outputs.

    Attributes:
        model: the network that every member is: a `StateSpace` and a `Dense`.
        members: their weights.
        input_scaling: from the inputs' units.
        output_scaling: to the outputs' units.
        delays: the samples by which each input is held back.
        input_range: (2, inputs), the least and greatest values in the recordings.
        held_out: the scores in free simulation on data that was held out.
        linear_held_out: the same for the best linear model.
        input_names: the names of the columns, if they had any.
        output_names: likewise.
        period: the time between samples, if the recordings had time stamps.
        flat: whether the one output was given as (time,), and so is returned.
        missing: what stood for no measurement in the file, if the command line was told.
    """

    model: Network = dataclasses.field(repr=False)
    members: Members = dataclasses.field(repr=False)
    input_scaling: Scaling = dataclasses.field(repr=False)
    output_scaling: Scaling = dataclasses.field(repr=False)
    delays: np.ndarray
    input_range: np.ndarray
    held_out: Scores
    linear_held_out: Scores
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()
    period: float | None = None
    flat: bool = False
    missing: str | None = None

    @property
    def is_linear(self) -> bool:
        return not self.members.params[0]["V"].size

    @property
    def warmup(self) -> int:
        """The default warm-up: 50 samples, or twice the longest delay if that is more."""
        return max(WARMUP, 2 * int(self.delays.max()))

    def simulate(self, inputs: Any, outputs: Any = None, warmup: int | None = None) -> np.ndarray:
        """The outputs for every sample of `inputs`, which is (time, inputs).

        The first `warmup` rows of the measured `outputs` set the initial state, and
        later ones are never read. Without any, it starts from rest. Rows with a missing
        input give NaN, and after them it starts from rest again. So it does after a jump
        in a pandas index, except that it holds the last input through up to ten samples.
        """
        u, y, places = self._scaled(inputs, outputs, self.warmup if warmup is None else warmup)
        result = np.full((len(u), len(self.output_scaling.mean)), np.nan)
        for rows in unbroken(u):
            result[rows] = self._from_start(u[rows], y[rows])[0]
        result, u = result[places], u[places]
        if (lost := ~(abs(result) < _LOST).all(1) & ~np.isnan(u).any(1)).any():
            warnings.warn(f"The simulation diverges at sample {lost.argmax()}.", stacklevel=2)
        result = self.output_scaling.from_unit(result)
        return result[:, 0] if self.flat else result

    def rest(self, inputs: Any) -> PlantState:
        """The state that one constant sample of the inputs would leave as it is."""
        u = self._sample(inputs)
        return PlantState(_at_rest(self.model, self.members, u[0]), u.repeat(self.delays.max(), 0))

    def warm_up(self, inputs: Any, outputs: Any) -> PlantState:
        """The state after these samples, chosen to fit their measured outputs."""
        u, y, _ = self._scaled(inputs, outputs, len(inputs))
        if not len(u) or np.isnan(u).any():
            raise ValueError("warm_up needs one or more samples, with no input missing.")
        recent = np.arange(len(u) - self.delays.max(), len(u)).clip(0)
        return PlantState(self._from_start(u, y)[1], u[recent])

    def step(self, state: PlantState, inputs: Any) -> tuple[np.ndarray, PlantState]:
        """One sample's outputs, and the next state."""
        u = np.concatenate([state.waiting, self._sample(inputs)])
        y, states = _run(
            self.model, self.members.params, state.states, shifted(u, self.delays)[-1:], 1
        )
        y = self.output_scaling.from_unit(y)[0]
        return y[0] if self.flat else y, PlantState(states, u[1:])

    def save(self, path: PathLike) -> None:
        """Write it to one `.npz` file. If writing fails, a file that was there stays whole."""
        header = {name: getattr(self, name) for name in _IN_HEADER}
        arrays = archive.named_leaves("plant", {name: getattr(self, name) for name in _IN_ARRAYS})
        archive.write(path, "plant", {"layers": describe(self.model), **header}, arrays)

    @staticmethod
    def load(path: PathLike) -> "Plant":
        """The plant that `save` wrote. No code from the file runs."""
        header, arrays = archive.read(path, "plant")
        with archive.explaining_damage(path):
            model = rebuild(header["layers"], ())
            like = _template(model, len(arrays["plant/delays"]), len(arrays["plant/members/noise"]))
            own = {name: header[name] for name in _IN_HEADER}
            own |= {name: tuple(x) for name, x in own.items() if isinstance(x, list)}
            return Plant(model, **archive.restore("plant", like, arrays), **own)

    def _scaled(self, inputs: Any, outputs: Any, warmup: int) -> tuple[np.ndarray, ...]:
        """The inputs and the warm-up's outputs on an even grid, and the given rows' places."""
        if warmup < 0:
            raise ValueError(f"warmup must be zero or more, but got {warmup}.")
        u = columns("inputs", by_names("inputs", inputs, self.input_names), len(self.delays))
        y = np.zeros((0, len(self.output_scaling.mean)))
        if outputs is not None:
            if len(outputs) > len(u):
                raise ValueError(f"outputs has {len(outputs)} samples, but inputs only {len(u)}.")
            outputs = by_names("outputs", outputs, self.output_names)
            outputs = getattr(outputs, "iloc", outputs)[:warmup]
            clock.require_same_times(inputs, outputs)
            y = columns("outputs", outputs, y.shape[1])
        times = clock.read(inputs)
        times.require_period(self.period, "the model")
        u, places = times.on_grid(u, bridged=True)
        measured = np.full((places[: len(y)].max(initial=-1) + 1, y.shape[1]), np.nan)
        measured[places[: len(y)]] = y
        return self.input_scaling.to_unit(u), self.output_scaling.to_unit(measured), places

    def _sample(self, inputs: Any) -> np.ndarray:
        if hasattr(inputs, "iloc"):  # A row of a frame has the names as its index.
            row = inputs.to_frame().T if inputs.ndim == 1 else inputs
        else:
            row = np.reshape(inputs, (1, -1))
        u = self._scaled(row, None, 0)[0]
        if len(u) != 1:
            raise ValueError(f"Expected one sample of the inputs, but got {len(u)}.")
        if np.isnan(u).any():
            raise ValueError(f"No input may be missing, but got {inputs}.")
        return u

    def _from_start(self, u: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, Array]:
        """One unbroken stretch. Outputs that depend on inputs from before it are not used."""
        y = np.where(np.arange(len(y))[:, None] < self.delays.max(), np.nan, y)
        u = shifted(u, self.delays)
        states = _at_rest(self.model, self.members, u[0])
        if not np.isnan(y).all():
            states = _fitting(self.model, self.members, states, u[: len(y)], y)
        # Powers of two keep the compilations few, however many lengths there are.
        padded = np.pad(u, [(0, (1 << (len(u) - 1).bit_length()) - len(u)), (0, 0)])
        outputs, states = _run(self.model, self.members.params, states, padded, len(u))
        return np.asarray(outputs)[: len(u)], states


_IN_HEADER = "input_names", "output_names", "period", "flat", "missing"
_IN_ARRAYS = (
    *("members", "input_scaling", "output_scaling", "delays", "input_range"),
    *("held_out", "linear_held_out"),
)


def _template(model: Network, inputs: int, count: int) -> dict[str, Any]:
    """The shapes of the arrays in a file."""
    params = shapes.shapes_of(model, inputs).params
    u, y, x = (np.zeros(n) for n in (inputs, len(params[1]["b"]), len(params[0]["c"])))
    members = jax.tree.map(lambda a: np.broadcast_to(0, (count, *a.shape)), Members(params, x, y))
    values = members, Scaling(u, u), Scaling(y, y), u, np.stack([u, u]), Scores(y, y), Scores(y, y)
    return dict(zip(_IN_ARRAYS, values))


@functools.partial(jax.jit, static_argnums=0)
@full_precision()
def _run(
    model: Network, params: Params, states: Array, u: Array, length: Array
) -> tuple[Array, Array]:
    def member(params: Params, x: Array) -> tuple[Array, Array]:
        y, (x,) = model.apply(params, u[None], (x[None],), jnp.reshape(length, 1))
        return y[0], x[0]

    y, states = jax.vmap(member)(params, states)
    # A member that has run off has no vote, unless all have.
    near = abs(y) < _FAR
    votes = jnp.where(near.any(0, keepdims=True), near, jnp.isfinite(y))
    return jnp.nanmedian(jnp.where(votes, y, jnp.nan), 0), states


@functools.partial(jax.jit, static_argnums=0)
@full_precision()
def _at_rest(model: Network, members: Members, u: Array) -> Array:
    """An integrator has no one resting state, so a slight pull to the mean state decides."""
    cell: Any = model.layers[0]

    def member(params: Params, speeds: Array) -> Array:
        def residuals(x: Array) -> Array:
            return jnp.append((cell.step(params[0], x, u.astype(x.dtype)) - x) / speeds, 0.01 * x)

        return least_squares(residuals, jnp.zeros_like(speeds), 100)[0]

    return jax.vmap(member)(members.params, members.speeds)


@functools.partial(jax.jit, static_argnums=0)
@full_precision()
def _fitting(model: Network, members: Members, rest: Array, u: Array, y: Array) -> Array:
    """The likeliest initial states, given that states are of unit size and outputs noisy."""

    def member(params: Params, noise: Array, rest: Array) -> Array:
        def residuals(x: Array) -> Array:
            outputs = model.apply(params, u[None], (x[None],))[0][0]
            misses = (outputs - y.astype(x.dtype)) / noise[None]
            return jnp.append(jnp.where(jnp.isnan(y), 0, misses), x)

        search = jax.vmap(lambda x: least_squares(residuals, x, 50))
        found, costs = search(jnp.stack([rest, 0 * rest, 0 * rest + 1, 0 * rest - 1]))
        return found[costs.argmin()]

    return jax.vmap(member)(members.params, members.noise, rest)
