"""One output's transfer functions, from the simplest up, while the data show a gain."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jax_bptt.identification.evidence import EXACT, STRICT, shows_gain
from jax_bptt.identification.excitation import Excitation, is_rich
from jax_bptt.identification.transfer import Form, Signals, Transfer, poles_of, section_of

_DELAYS = np.unique(np.append(np.arange(100), np.geomspace(100, 1e4, 160).astype(int)))


class Orders:
    """Fits of one output. A search that is not thorough tries fewer starts and fewer delays.

    Attributes:
        fits: every fit so far.
    """

    def __init__(self, signals: Signals, inputs: Sequence[Excitation], is_thorough: bool) -> None:
        self._signals, self._is_rich = signals, is_rich(inputs)
        self._most_delays = np.array([own.most_delay for own in inputs])
        self._periods = np.array([own.period for own in inputs])
        self._best: dict[tuple[int, bool], Form] = {}
        self._is_thorough = is_thorough
        self._noise = 0.1
        self.fits: list[Transfer] = []

    def grow(self, most: int) -> None:
        """Up to this order, or until higher ones gain nothing."""
        self._limit_periodic_delays()
        for order in range(1, most + 1):
            for integrates in (False, True):
                if (
                    not integrates
                    or order <= 1 + self._is_thorough
                    or self._integrator_is_in_reach()
                ):
                    self._fit_order(order, integrates)
            idle = order - self.nested_fits(STRICT)[-1].form.order
            if self._noise <= EXACT or idle > self._is_thorough:
                break

    def nested_fits(self, price: float) -> list[Transfer]:
        """Ever larger fits, each clearly better than the last at this `price` for a parameter."""
        fits = [fit for fit in self.fits if self._is_sensible(fit)]
        first, *others = sorted(fits or self.fits, key=lambda fit: (_size(fit.form), fit.error))
        found = [first]
        for fit in others:
            old, new = found[-1].form, fit.form
            added = max(_size(new) - _size(old), 0.5)
            # Under a poor input, more parameters can learn by heart what the model leaves out.
            shares = [0.98 if self._is_rich or price < STRICT else 0.9**added]
            shares += [0.9] * (old.rests > new.rests)
            # A mode that outlasts the recording may be a drift, and sets the gain by itself.
            shares += [0.5] * (self._outlasting(new) > self._outlasting(old))
            if shows_gain(found[-1].residuals, fit.residuals, price * added, min(shares)):
                found.append(fit)
        return found

    def _limit_periodic_delays(self) -> None:
        """With enough poles, a delay mimics any response to a periodic input, so it needs evidence.

        That is the delay of the best single lag, which takes other lags for delay too. Half a
        period mimics a change of sign, so it may not reverse an input that explains much at once.
        """
        if not (periodic := self._periods > 0).any():
            return

        def best_lag(most_delays: np.ndarray) -> Transfer:
            self._most_delays, self.fits = most_delays, []
            self._fit_order(1, integrates=False)
            return self._signals.score(self._best[1, False], self._noise)

        most = self._most_delays
        at_once, late = best_lag(np.where(periodic, 1, most)), best_lag(most)
        turned = periodic & (at_once.weights[0] * late.weights[0] < 0)
        if at_once.error < 0.5 and turned.any():
            late = best_lag(np.where(turned, np.minimum(most, self._periods // 4), most))
        apparent = (1.2 * late.form.delays + 1).astype(int)
        self._most_delays = np.where(periodic, np.minimum(most, apparent), most)

    def _fit_order(self, order: int, integrates: bool) -> None:
        signals, noise, most = self._signals, self._noise, self._most_delays
        forms = (
            f._replace(delays=f.delays.clip(max=most)) for f in self._starts(order, integrates)
        )
        starts = [signals.score(form, noise) for form in forms]
        tried = [_DELAYS[: _DELAYS.searchsorted(limit, "right")] for limit in most]
        forms = [start.form for start in sorted(starts, key=lambda start: start.error)]
        scans = self._is_thorough or (order == 1 and not integrates)
        scanned = [signals.scan(forms[0], noise, tried)] if scans else []
        forms = forms[: 1 + self._is_thorough] + scanned
        fits = [signals.fit(form, noise, most) for form in forms]

        def best() -> Form:
            return min(fits, key=lambda fit: fit.error).form

        again = signals.scan(best(), noise, tried) if scans else best()
        if (again.delays != best().delays).any():
            fits.append(signals.fit(again, noise, most))
        if signals.steady.any() and (self._is_thorough or order <= 2):
            fits.append(signals.fit(best()._replace(rests=not best().rests), noise, most))
        fits = [self._pruned(fit) for fit in fits]
        form = self._best[order, integrates] = best()
        # The simpler relatives of the best fit.
        for rests in {form.rests, bool(signals.steady.any())}:
            if 1 < order <= 3:
                fits.append(signals.fit(form._replace(has_zeros=False, rests=rests), noise, most))
                fits[-1] = self._pruned(fits[-1])
            if (form.delays != 1).any() and self._is_thorough:
                fits += [
                    signals.fit(form._replace(delays=delays, rests=rests), noise)
                    for delays in _shortened(form.delays)
                ]
        self.fits += fits
        self._noise = max(min(noise, *(fit.error for fit in fits)), EXACT)

    def _pruned(self, fit: Transfer) -> Transfer:
        """Without the delays that may be luck. Each was the best of many, so its price is high."""
        signals, noise, form, kept = self._signals, self._noise, fit.form, fit
        for i in np.flatnonzero(form.delays > 1):
            delays = np.where(np.arange(len(form.delays)) == i, 1, kept.form.delays)
            shorter = signals.score(form._replace(delays=delays), noise)
            kept = (
                kept if shows_gain(shorter.residuals, kept.residuals, 3 * STRICT, 0.97) else shorter
            )
        return fit if kept is fit else signals.fit(kept.form, noise)

    def _starts(self, order: int, integrates: bool) -> Iterator[Form]:
        """The best smaller forms with another lag or resonance, and the poles of regressions."""
        signals = self._signals
        none = np.minimum(self._most_delays, 1)
        empty = Form((), none, integrates, rests=bool(signals.steady.any()))
        if order == integrates:
            yield empty
            return
        smaller = {**self._best, (int(integrates), integrates): empty}
        lags = np.exp(-np.geomspace(3, 1 / signals.length, 12))
        base = smaller[order - 1, integrates]
        for delays in _distinct([base.delays, none, base.delays // 2]):
            poles = [pole for section in base.sections for pole in poles_of(section)]
            yield from (base._replace(sections=_paired([*poles, p]), delays=delays) for p in lags)
        if base := smaller.get((order - 2, integrates)):
            turns = np.geomspace(6 / signals.length, 2.5, 20)
            for pole in np.exp(np.outer([1j - 0.1, 1j - 0.5], turns).ravel()):
                yield base._replace(sections=(*base.sections, section_of(pole, pole.conjugate())))
        if not integrates:
            base = smaller[order - 1, False]
            for stride, delays in itertools.product((1, 4, 16, 64), _distinct([base.delays, none])):
                if poles := _regressed_poles(signals, order, delays, stride):
                    yield base._replace(sections=_paired(poles), delays=delays)

    def _integrator_is_in_reach(self) -> bool:
        errors = [fit.error for fit in self.fits if fit.form.integrates and self._is_sensible(fit)]
        return min(errors, default=np.inf) < 2 * self.nested_fits(STRICT)[-1].error

    def _outlasting(self, form: Form) -> float:
        """How many modes do not die away within the recording. An integrator is the simplest."""
        poles = [float(abs(pole)) for section in form.sections for pole in poles_of(section)]
        return 0.5 * form.integrates + sum(
            pole ** (self._signals.length / 2) > 1 / math.e for pole in poles
        )

    def _is_sensible(self, fit: Transfer) -> bool:
        """A lag far longer than the recording is an integrator, and some input must stop that.

        If none in the recorded range would, it is a drifting sensor.
        """
        if not fit.form.integrates:
            return fit.form.slowest < 2 * self._signals.length
        if fit.error >= 0.8 * np.nanstd(self._signals.y):  # It explains too little to be believed.
            return False
        ends = fit.weights[-1] * [self._signals.u.min((0, 2)), self._signals.u.max((0, 2))]
        return abs(fit.offset + ends.mean(0).sum()) <= np.ptp(ends, axis=0).sum()


def _size(form: Form) -> float:
    """About the number of parameters. A delay of one sample comes with sampling, and is free."""
    weights = len(form.read) * len(form.delays)
    starts = 0 if form.rests else form.order - form.integrates
    delays = sum(1 + math.log2(d) / 4 if d > 1 else (1 - d) / 4 for d in form.delays)
    return form.order - form.integrates / 2 + weights + starts + delays


def _distinct(delays: Sequence[np.ndarray]) -> np.ndarray:
    return np.unique(delays, axis=0)


def _shortened(delays: np.ndarray) -> np.ndarray:
    """No delay at all, and none for each of the few shortest in turn."""
    late = [i for i in np.argsort(delays) if delays[i] > 1][:3]
    each = [np.where(np.arange(len(delays)) == i, 1, delays) for i in late]
    return _distinct([0 * delays, 0 * delays + 1, *each])


def _paired(poles: Sequence[complex]) -> tuple[np.ndarray, ...]:
    """Sections with these poles. Real ones go in pairs too, so that a fit can make them ring."""
    real = sorted(pole.real for pole in poles if not pole.imag)
    ringing = [section_of(pole, pole.conjugate()) for pole in poles if pole.imag > 0]
    return (*ringing, *(section_of(*real[i : i + 2]) for i in range(0, len(real), 2)))


def _regressed_poles(
    signals: Signals, order: int, delays: np.ndarray, stride: int
) -> list[complex]:
    """From a regression of the output on its past and the inputs, at every `stride`th sample."""
    times = signals.times[signals.times >= order * stride + delays.max()]
    if len(times) < 4 * order * (len(delays) + 1):
        return []
    y, lags = signals.filled, stride * np.arange(order + 1)
    columns = [y[:, times - lag] for lag in lags[1:]]
    columns += [signals.u[:, i, times - d - lag] for i, d in enumerate(delays) for lag in lags]
    x = np.column_stack([*(column.ravel() for column in columns), np.ones(y[:, times].size)])
    known = ~np.isnan(signals.y[:, -len(times) :]).ravel()
    roots = np.roots([1, *-np.linalg.lstsq(x[known], y[:, times].ravel()[known])[0][:order]])
    sizes = np.minimum(abs(roots), 1 - 1 / signals.length)
    return [
        size ** (1 / stride) * (np.exp(1j * np.angle(root) / stride) if root.imag else 1)
        for size, root in zip(sizes, roots)
    ]
