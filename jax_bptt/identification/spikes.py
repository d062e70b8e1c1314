"""Glitches of a sensor. Under a squared error, one of them can outweigh all other samples."""

import numpy as np
import scipy

from jax_bptt.identification.recordings import Recording

_LEAST_SAMPLES, _PROMPT = 40, 3


def glitches(recording: Recording) -> np.ndarray:
    """(time, outputs): the spikes in the outputs that are no response to the inputs."""
    found = np.zeros(recording.y.shape, bool)
    for column, y in zip(found.T, recording.y.T):
        spikes, heights = _spikes(y)
        if spikes.any() and sum(_share_explained(heights, u) for u in recording.u.T) < 0.6:
            column[:] = spikes
    return found


def _spikes(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where up to three samples leave the others, and each sample's height above its neighbours."""
    spikes, heights = np.zeros(len(y), bool), _heights(y)
    if (known := ~np.isnan(y)).sum() >= _LEAST_SAMPLES:
        sizes, span = abs(heights[known]), np.ptp((y - heights)[known])
        # Another spike may be near, but an oscillation has many such samples.
        nearby = scipy.ndimage.rank_filter(sizes, -4, footprint=abs(np.arange(-9, 10)) > 2)
        noise = np.quantile(sizes, 0.9)
        # If the output does nothing else, its spikes are all that there is to model.
        if span > 3 * noise:
            spikes[known] = sizes > np.maximum(5 * nearby, max(10 * noise, 0.25 * span))
    return spikes, heights


def _heights(x: np.ndarray) -> np.ndarray:
    heights, known = np.zeros(len(x)), ~np.isnan(x)
    heights[known] = x[known] - scipy.ndimage.median_filter(x[known], 7, mode="mirror")
    return heights


def _share_explained(heights: np.ndarray, u: np.ndarray) -> float:
    """The share of their power that follows the input's steps or pulses after one delay.

    A glitch follows a single step after some delay too. So with few steps, the delay must be short.
    """
    shares = [0.0]
    for events in np.nan_to_num(np.diff(u, prepend=u[:1])), _heights(u):
        if (size := np.linalg.norm(events)) > 0:
            events = events / size
            delays = len(u) // 2 if np.sum(events**4) < 1 / 3 else _PROMPT
            products = scipy.signal.fftconvolve(heights, events[::-1])[len(u) - 1 :][:delays]
            shares.append(np.max(products**2) / np.sum(heights**2))
    return max(shares)
