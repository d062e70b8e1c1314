"""An identified machine, in its own units."""

import dataclasses
import functools
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_bptt.files import archive
from jax_bptt.files.archive import PathLike
from jax_bptt.files.description import describe, rebuild
from jax_bptt.identification import clock, linearization
from jax_bptt.identification.linearization import Linearization
from jax_bptt.identification.members import Members, Simulator, default_warmup
from jax_bptt.identification.recordings import (
    Recording,
    Scaling,
    Taps,
    by_names,
    columns,
    on_grid,
    unbroken,
)
from jax_bptt.network import shapes
from jax_bptt.network.model import Network

_LOST = 1e4  # In standard deviations of the recorded outputs.


class Scores(NamedTuple):
    """For each output: the root mean square error, and the fit 100 (1 - rmse / deviation) in %."""

    rmse: np.ndarray
    fit: np.ndarray

    @staticmethod
    def of(simulated: np.ndarray, measured: np.ndarray, warmup: int = 0) -> "Scores":
        """The error after the warm-up, against the deviation of all that was measured.

        Without any rows that have both, or without any variation, a score is NaN.
        """
        measured = np.ma.masked_invalid(measured)
        residuals = np.ma.masked_where(np.isnan(simulated), simulated - measured)[warmup:]
        if not residuals.count():
            return Scores(*np.full((2, measured.shape[1]), np.nan))
        # A masked array's power would hide an overflow, and a product does not.
        rmse, deviation = np.ma.sqrt((residuals * residuals).mean(0)), measured.std(0)
        return Scores(*(np.ma.filled(x, np.nan) for x in (rmse, 100 * (1 - rmse / deviation))))


class PlantState(NamedTuple):
    """Each member's state, and the scaled inputs that are still on their way through the delays."""

    states: np.ndarray
    waiting: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Plant:
    """What `identify` returns. Its output is the median of its members' outputs.

    Attributes:
        members: the weights of each member, which is a `StateSpace` and a `Dense`.
        taps: the inputs that they are fed, and the delay of each.
        input_scaling: from the inputs' units.
        output_scaling: to the outputs' units.
        input_range: (2, inputs), the least and greatest values in the recordings.
        held_out: the scores of `simulate` on samples that were held out. They are never better
            than those of this very model on the samples that it was fitted to.
        linear_held_out: the same for the best linear model.
        replays: (recordings, outputs), the scores of `simulate` on each recording.
        cautions: what the recordings did not show, and so what the model cannot know.
        input_names: the names of the columns, if they had any.
        output_names: likewise.
        period: the time between samples, if the recordings had time stamps.
        flat: whether the one output was given as (time,), and so is returned.
        missing: what stood for no measurement in the file, if the command line was told.
    """

    members: Members = dataclasses.field(repr=False)
    taps: Taps = dataclasses.field(repr=False)
    input_scaling: Scaling = dataclasses.field(repr=False)
    output_scaling: Scaling = dataclasses.field(repr=False)
    input_range: np.ndarray
    held_out: Scores
    linear_held_out: Scores
    replays: Scores
    cautions: tuple[str, ...] = ()
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()
    period: float | None = None
    flat: bool = False
    missing: str | None = None

    @property
    def model(self) -> Network:
        """The network that every member is."""
        return self.members.network

    @property
    def delays(self) -> np.ndarray:
        """The samples by which each input is held back, at the least."""
        inputs, delays = self.taps
        return np.array([delays[inputs == i].min() for i in range(self.input_range.shape[1])])

    @property
    def is_linear(self) -> bool:
        return not self.members.shape[1]

    @property
    def warmup(self) -> int:
        """The default warm-up: 50 samples, or twice the longest delay if that is more."""
        return default_warmup(self.taps)

    def simulate(self, inputs: Any, outputs: Any = None, warmup: int | None = None) -> np.ndarray:
        """The outputs for every sample of `inputs`, which is (time, inputs).

        The first `warmup` rows of the measured `outputs` set the initial state, and later ones
        are never read. Without any, it starts from rest. It holds the last inputs through a gap
        of up to ten samples, whether they are NaN or a jump in a pandas index. The rows of a
        longer gap give NaN, and after it the plant starts from rest again.
        """
        result = self._simulate(
            self._read(inputs, outputs, self.warmup if warmup is None else warmup)
        )
        return result[:, 0] if self.flat else result

    def rest(self, inputs: Any) -> PlantState:
        """The state that one constant sample of the inputs would leave as it is.

        An integrator has no such state, so it moves at the steady speed that the inputs give it.
        """
        u = self._sample(inputs)
        return PlantState(self._simulator.at_rest(u[0]), u.repeat(self.taps.longest, 0))

    def warm_up(self, inputs: Any, outputs: Any) -> PlantState:
        """The state after these samples, chosen to fit their measured outputs."""
        u, y, _ = self._scaled(self._read(inputs, outputs, len(inputs)))
        if not len(u) or np.isnan(u).any():
            raise ValueError("warm_up needs one or more samples, with no long gap in the inputs.")
        recent = np.arange(len(u) - self.taps.longest, len(u)).clip(0)
        return PlantState(self._simulator.from_start(u, y)[1], u[recent])

    def step(self, state: PlantState, inputs: Any) -> tuple[np.ndarray, PlantState]:
        """One sample's outputs, and the next state."""
        u = np.concatenate([state.waiting, self._sample(inputs)])
        inputs, delays = self.taps
        y, states = self._simulator.step(state.states, u[-1 - delays, inputs])
        y = self.output_scaling.from_unit(y)
        return y[0] if self.flat else y, PlantState(states, u[1:])

    def linearize(self, inputs: Any) -> Linearization:
        """The linear system that the plant is near its rest under one constant sample of inputs.

        It has the gain, the time constants, the dead times, and A, B, C and D.
        """
        scalings, dt = (self.input_scaling, self.output_scaling), self.period or 1.0
        return linearization.linearize(self._simulator, self._sample(inputs)[0], scalings, dt)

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
            if header["version"] == 1:
                _from_version_1(header, arrays)
            like = _template(model, arrays)
            own = {name: header[name] for name in _IN_HEADER}
            own |= {name: tuple(x) for name, x in own.items() if isinstance(x, list)}
            return Plant(**archive.restore("plant", like, arrays), **own)

    @functools.cached_property
    def _simulator(self) -> Simulator:
        return Simulator(self.members, self.taps)

    def _simulate(self, recording: Recording) -> np.ndarray:
        u, y, places = self._scaled(recording)
        result = np.full((len(u), len(self.output_scaling.mean)), np.nan)
        for rows in unbroken(u):
            result[rows] = self._simulator.from_start(u[rows], y[rows])[0]
        result, u = result[places], u[places]
        if (lost := ~(abs(result) < _LOST).all(1) & ~np.isnan(u).any(1)).any():
            warnings.warn(f"The simulation diverges at sample {lost.argmax()}.", stacklevel=3)
        return self.output_scaling.from_unit(result)

    def _read(self, inputs: Any, outputs: Any, warmup: int) -> Recording:
        """The inputs and the warm-up's outputs."""
        if warmup < 0:
            raise ValueError(f"warmup must be zero or more, but got {warmup}.")
        u = columns(
            "inputs", by_names("inputs", inputs, self.input_names), self.input_range.shape[1]
        )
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
        return Recording(u, y, times.strides)

    def _scaled(self, recording: Recording) -> tuple[np.ndarray, ...]:
        """Its inputs and outputs on an even grid, and the given rows' places."""
        u, measured, places = on_grid(recording)
        return self.input_scaling.to_unit(u), self.output_scaling.to_unit(measured), places

    def _sample(self, inputs: Any) -> np.ndarray:
        if hasattr(inputs, "iloc"):  # A row of a frame has the names as its index.
            row = inputs.to_frame().T if inputs.ndim == 1 else inputs
        else:
            row = np.reshape(inputs, (1, -1))
        u = columns("inputs", by_names("inputs", row, self.input_names), self.input_range.shape[1])
        if len(u) != 1:
            raise ValueError(f"Expected one sample of the inputs, but got {len(u)}.")
        if np.isnan(u).any():
            raise ValueError(f"No input may be missing, but got {inputs}.")
        return self.input_scaling.to_unit(u)


def replay(plant: Plant, recording: Recording, warmup: int) -> Scores:
    """The scores of `simulate` on a recording that has been read."""
    simulated = plant._simulate(recording._replace(y=recording.y[:warmup]))
    return Scores.of(simulated, recording.y, warmup)


_IN_HEADER = "input_names", "output_names", "period", "flat", "missing", "cautions"
_IN_ARRAYS = (
    *("members", "taps", "input_scaling", "output_scaling", "input_range"),
    *("held_out", "linear_held_out", "replays"),
)


def _template(model: Network, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """The shapes that the arrays of a file should have."""
    names = "taps/inputs", "input_scaling/mean", "members/noise", "replays/rmse"
    taps, inputs, count, recordings = (len(arrays[f"plant/{name}"]) for name in names)
    params = shapes.shapes_of(model, taps).params
    v, u, y, x = map(np.zeros, (taps, inputs, len(params[1]["b"]), len(params[0]["c"])))
    member, replays = (
        Members(params, x, y, np.zeros(()), np.zeros(())),
        np.zeros((recordings, len(y))),
    )
    members = jax.tree.map(lambda a: np.broadcast_to(0, (count, *a.shape)), member)
    values = members, Taps(v, v), Scaling(u, u), Scaling(y, y), np.stack([u, u])
    return dict(zip(_IN_ARRAYS, (*values, Scores(y, y), Scores(y, y), Scores(replays, replays))))


def _from_version_1(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Each input had one delay, and starts were drawn to the mean state alone."""
    delays, noise = arrays.pop("plant/delays"), arrays["plant/members/noise"]
    added = {
        "taps": Taps(np.arange(len(delays)), delays),
        "members": {"pull": np.full(len(noise), 0.01), "calm": np.zeros(len(noise))},
        "replays": Scores(noise[:0], noise[:0]),
    }
    arrays |= archive.named_leaves("plant", added)
    header["cautions"] = []
