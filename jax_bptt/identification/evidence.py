"""Whether one model's smaller error is more than luck."""

import numpy as np
import scipy

STRICT, LENIENT = 8.0, 2.0
"""What a parameter must gain, in variances of the noise: about as in the BIC and the AIC."""
EXACT = 1e-5
"""An error below this share of the output's deviation is rounding."""


def rms(residuals: np.ndarray) -> float:
    known = residuals[~np.isnan(residuals)]
    return float(np.sqrt(np.mean(known**2))) if known.size else np.inf


def shows_gain(old: np.ndarray, new: np.ndarray, price: float, share: float = 0.99) -> bool:
    """Whether the `new` residuals, (time,) or (time, outputs), are clearly below the `old` ones.

    Their error must be below `share` of the old one, and their sum of squares lower by `price`
    variances of the noise. Errors of real machines are seldom white: a slow drift makes any slow
    change of the model look good. So the variance is that in the band where the models differ.
    """
    both = ~np.isnan(old) & ~np.isnan(new)
    old, new = old.T[both.T], new.T[both.T]
    if not (rms(new) < share * rms(old) and rms(old) > EXACT):
        return False
    noise, change = (lagged_products(x) / len(x) for x in (new, old - new))
    taper = (1 - np.arange(len(new)) / max(len(new) / 8, 1)).clip(0)
    variance = 2 * np.sum(taper * noise * change) / change[0] - noise[0]
    return bool(np.sum(old**2) - np.sum(new**2) > price * variance)


def lagged_products(x: np.ndarray) -> np.ndarray:
    """The sum of x(k) x(k + lag), for each lag from zero."""
    return scipy.signal.fftconvolve(x, x[::-1])[len(x) - 1 :]


def has_structure(residuals: np.ndarray, signals: np.ndarray) -> bool:
    """Whether any output's residuals follow from earlier ones, or nonlinearly from `signals`.

    If not, they are noise, and no model will do better.
    """
    rows = np.arange(len(residuals))[:: -(-len(residuals) // 20_000)]
    random, count = np.random.default_rng(0), int(np.clip(len(rows) // 20, 4, 40))
    weights = random.normal(size=(signals.shape[1], count)) / np.sqrt(signals.shape[1])
    features = np.tanh(signals[rows] @ weights + random.uniform(-1.5, 1.5, count))
    for residual in residuals.T:
        earlier = [np.roll(np.nan_to_num(residual), lag)[rows] for lag in range(1, 5)]
        known = ~np.isnan(residual[rows])
        x, y = np.column_stack([features, *earlier])[known], residual[rows][known]
        if rms(y) > EXACT and len(y):
            left = np.mean((y - x @ np.linalg.lstsq(x, y)[0]) ** 2) / np.mean(y**2)
            by_luck = (x.shape[1] + 3 * np.sqrt(2 * x.shape[1])) / len(y)
            if left < 1 - max(by_luck, 0.02):
                return True
    return False
