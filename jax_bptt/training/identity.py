"""What tells one run from another, so that a checkpoint resumes only its own."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_bptt.engine.fingerprint import fingerprint
from jax_bptt.engine.precision import full_precision, is_narrow, rounds_products, widened
from jax_bptt.network.compiling import Own
from jax_bptt.training import feeds
from jax_bptt.training.loop import Loop
from jax_bptt.training.progress import Progress

_OTHER_OPENING = "optimizer, loss, data or model (its first steps differ)"


class Identity:
    """A run is known by its settings, by what its functions compute, and by its first steps.

    Args:
        loop: the run's loop.
        start: where it starts.
        settings: JSON values by the words that an error uses for them.
        maker: the data function, if there is one.
    """

    def __init__(
        self, loop: Loop, start: Progress, settings: dict[str, Any], maker: feeds.Maker | None
    ) -> None:
        params, self._maker = start.state.train.params, maker
        # Traced programs compare only within one version, so their names have the versions.
        self._versions = f"jax {jax.__version__}, optax {optax.__version__}"
        loss, penalty, *rest = loop.trainer.objective.meaning(params, loop.feed.example())
        lowered, traced = loop.trainer.digests(jax.device_get(params))
        programs = {
            "loss": _digest(loss),
            "penalty": _digest(penalty),
            "cell or activation": [_digest(x) for x in rest if isinstance(x, Own)],
            "optimizer": traced,
        }
        if maker and maker.is_jitted:
            programs["data function"] = fingerprint(maker.function, maker.key).digest
        method = loop.trainer.objective.method
        self._settings = {**settings, "truncate": method.cut_every}
        self._settings |= {f"{name} ({self._versions})": x for name, x in programs.items()}
        self._settings[f"optimizer ({self._versions}, {jax.default_backend()})"] = lowered
        self._opening = _opening(loop, start)
        leaves = jax.tree.leaves(params)
        is_rough = getattr(method, "bfloat16", False) or any(map(is_narrow, leaves))
        # Version 1 took wrong steps with these weights, so only the first loss is compared.
        self._compared = 1 if any(is_narrow(x) or jnp.iscomplexobj(x) for x in leaves) else None
        self._tolerance = 5e-2 if is_rough else 1e-4

    def header(self, step: int) -> dict[str, Any]:
        """What a checkpoint at this step records."""
        return {"identity": self._settings | self._batches(step), "opening": self._opening}

    def difference(self, header: Mapping[str, Any], step: int) -> str | None:
        """What differs from the run of a checkpoint. If nothing does, the data are at its step."""

        def unlike(ours: dict[str, Any]) -> str | None:
            return next((k for k, x in ours.items() if header["identity"].get(k, x) != x), None)

        theirs, ours = header["opening"][: self._compared], self._opening[: self._compared]
        starts_alike = np.allclose(theirs, ours, self._tolerance, 0, equal_nan=True)
        first = unlike(self._settings) or (None if starts_alike else _OTHER_OPENING)
        return first or unlike(self._batches(step))

    def _batches(self, step: int) -> dict[str, str]:
        """Batches that JAX makes may differ in their last bits between versions and devices."""
        if self._maker is None or self._maker.is_jitted:
            return {}
        name = f"sequence of batches ({self._versions}, {jax.default_backend()})"
        return {name: self._maker.digest_of_first(step)}


def _digest(meaning: Any) -> str | None:
    return meaning.fingerprint.digest if isinstance(meaning, Own) else meaning and meaning.__name__


def _opening(loop: Loop, start: Progress) -> list[float]:
    """The losses and gradient norms of the first steps, and how far they move the weights."""
    now = start
    precision = full_precision() if rounds_products() else contextlib.nullcontext()
    with precision, contextlib.suppress(feeds.Exhausted):
        for step in range(feeds.FIRST_STEPS):
            now = now.after(*loop.advance(now.state, step, 1))
    moved = optax.tree.norm(optax.tree.sub(*(widened(x.state.train.params) for x in (now, start))))
    records = np.concatenate(now.records).ravel()
    return [*np.resize(records, 2 * feeds.FIRST_STEPS).tolist(), float(moved)]
