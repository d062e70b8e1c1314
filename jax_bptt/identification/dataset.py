"""The recordings as the search sees them: checked, cleared of spikes, and scaled."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_bptt.identification import recordings
from jax_bptt.identification.excitation import FEW_MOVES, Excitation
from jax_bptt.identification.recordings import Scaling, Segment
from jax_bptt.identification.spikes import glitches

LEAST_SAMPLES, MOST_SAMPLES = 40, 2**17
MOST_INPUTS, MOST_OUTPUTS = 32, 8


class Dataset:
    """What `identify` was given. Each pair is for the inputs and the outputs.

    Attributes:
        recordings: as they were given.
        period: the time between samples, if there are time stamps.
        names: a pair, with the columns' names if they have any.
        labels: a pair, with what to call each column in a message.
        flat: whether the one output was given as (time,).
        spikes: the recording, the row and the output of each sample that is left out.
        ranges: a pair, with each column's least and greatest value.
        scalings: a pair.
        parts: the scaled segments to fit.
        inputs: what each input did in them.
    """

    def __init__(self, inputs: Any, outputs: Any) -> None:
        self.recordings, self.period = recordings.paired(inputs, outputs)
        self.names = [recordings.names_of(recordings.listed(x)[0]) for x in (inputs, outputs)]
        self.flat = np.ndim(recordings.listed(outputs)[0]) == 1
        self.labels = [
            names or _numbered(side, x.shape[1])
            for names, side, x in zip(self.names, ("Input", "Output"), self.recordings[0])
        ]
        _require_few_columns(*map(len, self.labels))
        self.spikes, whole = list[tuple[int, ...]](), list[Segment]()
        for number, recording in enumerate(self.recordings):
            spikes = glitches(recording)
            self.spikes += [(number, *place) for place in np.argwhere(spikes).tolist()]
            cleared = recording._replace(y=np.where(spikes, np.nan, recording.y))
            whole += recordings.segments(cleared)
        parts = recordings.sampled(whole, MOST_SAMPLES)
        _require_enough(parts, self.labels[1])
        sides = recordings.joined(whole)
        self.ranges = [np.stack([np.nanmin(x, 0), np.nanmax(x, 0)]) for x in sides]
        self.scalings = Scaling.of(sides[0]), Scaling.of(sides[1])
        scaled = [(self.scalings[0].to_unit(u), self.scalings[1].to_unit(y)) for u, y, _ in parts]
        self.parts = [Segment(u, y, recordings.starts_steady(u, y)) for u, y in scaled]
        self.inputs = [Excitation.of(columns) for columns in zip(*(u.T for u, _ in scaled))]

    @property
    def moves(self) -> int:
        return sum(own.moves for own in self.inputs)

    @property
    def could_show_nonlinearity(self) -> bool:
        """One step or one sine is one path through the states, which any network can learn."""
        return any(own.moves > FEW_MOVES and own.frequencies != 1 for own in self.inputs)


def _numbered(side: str, count: int) -> list[str]:
    return [f"{side} {i}" for i in range(count)] if count > 1 else [f"The {side.lower()}"]


def _require_few_columns(inputs: int, outputs: int) -> None:
    if inputs > MOST_INPUTS or outputs > MOST_OUTPUTS:
        raise ValueError(
            f"identify takes up to {MOST_INPUTS} inputs and {MOST_OUTPUTS} outputs, but got "
            f"{inputs} and {outputs}. Arrays are (time, columns)."
        )


def _require_enough(parts: Sequence[Segment], outputs: Sequence[str]) -> None:
    lengths = [len(part.u) for part in parts]
    if 2 * sum(n for n in lengths if n < 8) > sum(lengths) >= LEAST_SAMPLES:
        raise ValueError("Gaps in the inputs leave most samples in stretches shorter than 8.")
    for column, name in enumerate(outputs):
        if (count := sum((~np.isnan(part.y[:, column])).sum() for part in parts)) < LEAST_SAMPLES:
            raise ValueError(
                f"{name} has {count} samples with all inputs present, "
                f"but at least {LEAST_SAMPLES} are needed."
            )
