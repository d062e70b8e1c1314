"""What tells one run from another, so that a checkpoint resumes only its own."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_bptt.engine.fingerprint import digest_of_arrays, fingerprint
from jax_bptt.engine.precision import full_precision, is_narrow, rounds_products, widened
from jax_bptt.layers.contexts import Params
from jax_bptt.network.compiling import UserCode
from jax_bptt.network.objective import Objective
from jax_bptt.training.data import mapped
from jax_bptt.training.data.feeds import Generated
from jax_bptt.training.data.loaded import FromReader
from jax_bptt.training.data.reader import FIRST_STEPS, Calls, Exhausted, Place, Reader
from jax_bptt.training.loop import Loop
from jax_bptt.training.progress import Progress
from jax_bptt.training.validation import Validator

_OTHER_OPENING = "optimizer, loss, data or model (its first steps differ)"
_UNLESS_SAVED = {"list of metrics": [], "monitor": ["loss", 1]}


class Identity:
    """A run is known by its settings, its functions, its first steps and its batches.

    Args:
        loop: the run's loop.
        validator: its validation, if it has any.
        start: where it starts.
        settings: JSON values by the words that an error uses for them.
    """

    def __init__(
        self, loop: Loop, validator: Validator | None, start: Progress, settings: dict[str, Any]
    ) -> None:
        self._validator, self._first = validator, start.state.train
        self._reader = loop.feed.reader if isinstance(loop.feed, FromReader) else None
        self._objective, params = loop.trainer.objective, self._first.params
        self._metrics, monitor = (
            validator.monitor.metrics if validator else {},
            validator and validator.monitor,
        )
        self._settings = {
            **settings,
            "validate_every": validator and validator.every,
            "list of metrics": [*self._metrics],
            "monitor": [monitor.name, monitor.sign] if monitor else ["loss", 1],
            **_programs(loop, params, self._metrics),
        }
        self._header: dict[str, Any] = {"start": _sizes(params)}
        if not isinstance(self._objective, Objective):
            self._types = jax.eval_shape(
                lambda arrays: loop.feed.feed(lambda batch, _: batch, arrays, jnp.int32(0), None),
                loop.feed.again(0),
            )
            self._header["shapes"] = [x.shape for x in jax.tree.leaves(self._types)]
            self._settings |= self._functions(self._header["shapes"])
        self._opening = _opening(loop, start)
        leaves, method = jax.tree.leaves(params), getattr(loop.trainer.objective, "method", None)
        is_rough = getattr(method, "bfloat16", False) or any(map(is_narrow, leaves))
        # Version 1 took wrong steps with these weights, so only the first loss is compared.
        self._compared = 1 if any(is_narrow(x) or jnp.iscomplexobj(x) for x in leaves) else None
        self._tolerance = 5e-2 if is_rough else 1e-4

    def header(self, step: int) -> dict[str, Any]:
        """What a checkpoint at this step records."""
        header = {"identity": self._settings, "opening": self._opening, **self._header}
        if self._reader is None:
            return header
        first, last = self._reader.place(0).digest, self._reader.place(step - 1)
        return header | {
            "loader": {"first": first, "last": last, "versions": _versions(with_backend=True)}
        }

    @staticmethod
    def parsed(header: Mapping[str, Any]) -> dict[str, Any]:
        """What `header` wrote, from a file that may be damaged."""
        if loader := header.get("loader"):
            last = Place(*loader["last"])
            loader = {"first": loader["first"], "versions": loader["versions"], "last": last}
        return {
            "identity": dict(header["identity"]),
            "opening": np.array(header["opening"], float).reshape(2 * FIRST_STEPS + 1),
            "start": np.array(header.get("start", [np.nan] * 2), float).reshape(2),
            "shapes": [*map(tuple, header.get("shapes", ()))],
            "loader": loader,
        }

    def difference(self, header: Mapping[str, Any]) -> str | None:
        """The setting or the function in which the run of a checkpoint differs, if any does."""
        theirs, ours = _UNLESS_SAVED | header["identity"], self._settings
        if header["shapes"] != self._header.get("shapes", []):  # A loader may shuffle them.
            try:
                ours = ours | self._functions(header["shapes"])
            except Exception:
                return "objective or data set (the saved run's batches do not fit)"
        if unlike := next((k for k, x in ours.items() if theirs.get(k, x) != x), None):
            return unlike
        return None if self._is_close(header["start"], self._header["start"]) else "start (params)"

    def catch_up(self, header: Mapping[str, Any], saved: Progress) -> str | None:
        """Bring the loaders to where they were in the saved run, or tell how its data differ."""
        reader, loader = self._reader, header["loader"]
        opens_alike = self._is_close(header["opening"], self._opening, self._compared)
        may_shuffle = reader is not None and not isinstance(reader, Calls) and loader
        if not (opens_alike or may_shuffle):
            return _OTHER_OPENING
        if not self._validates_alike(saved):
            return "validation set or start (its first validation differs)"
        if reader is None or self._replays(reader, saved, loader):
            return None if opens_alike else _OTHER_OPENING
        if not may_shuffle or reader.has_other_data(loader["last"]):
            return "sequence of batches"
        reader.go_on_from(saved.step, loader["last"])
        warnings.warn(
            "The loader has not repeated the batches of the saved run, which goes on from step "
            f"{saved.step} in a new order. To resume exactly, give the loader a seed. If its data "
            "have changed, use another directory.",
            stacklevel=4,
        )
        return None

    def _replays(self, reader: Reader, saved: Progress, loader: Any) -> bool:
        """Whether the batches are the saved run's, as far as that can be told."""
        validator, last = self._validator, loader and loader["last"]
        if last and reader.epochs and last.passes >= reader.epochs:
            raise ValueError(
                f"The saved run is in epoch {last.passes + 1}, past epochs={reader.epochs}."
            )
        if (
            isinstance(reader, Calls)
            and last
            and loader["versions"] != _versions(with_backend=True)
        ):
            last = None  # Batches that JAX makes may differ in their last bits.
        if last and reader.place(0).digest != loader["first"]:
            return False
        validated = set(saved.scores.rows[:, 0].tolist())
        try:
            place = reader.replay(
                saved.step, lambda k: k in validated and validator and validator.read_through()
            )
        except Exhausted:
            return False
        return not last or place.digest == last.digest

    def _functions(self, shapes: list[tuple[int, ...]]) -> dict[str, str]:
        """What a user's objective and its metrics compute for batches of these shapes."""
        leaves, structure = jax.tree.flatten(self._types)
        types = [jax.ShapeDtypeStruct(n, x.dtype) for n, x in zip(shapes, leaves, strict=True)]
        objective, given = self._objective, (self._first.params, structure.unflatten(types), None)
        found = {"objective": fingerprint(objective.evaluate, *given, jax.random.key(0))}
        for name, metric in self._metrics.items():
            measure = functools.partial(objective.measure, [metric])
            found[f"metric {name!r}"] = fingerprint(measure, *given)
        return {f"{name} ({_versions()})": x.digest for name, x in found.items()}

    def _validates_alike(self, saved: Progress) -> bool:
        """A loader is known by its first validation, unless it gives other data in every pass."""
        validator = self._validator
        if validator is None or not isinstance(validator.parts.source, Reader):
            return True
        first = validator.scores(self._first.learned)[:1]
        if self._is_close(saved.scores.rows[0, 1:2], first):
            return True
        return not np.allclose(first, validator.scores(self._first.learned)[:1], 1e-6, 0)

    def _is_close(self, theirs: Any, ours: Any, count: int | None = None) -> bool:
        """NaN stands for what is not known."""
        theirs, ours = np.array(theirs[:count]), np.array(ours[:count])
        known = ~np.isnan(theirs) & ~np.isnan(ours)
        return np.allclose(theirs[known], ours[known], self._tolerance, 0)


def data_settings(
    name: str, source: Any, given: Any, digest: Callable[[Any], str]
) -> dict[str, Any]:
    """How the data are known before any batch is read. Of a file, only a sample is read."""
    if isinstance(source, Reader) and not isinstance(source, Calls):
        return {name: "a loader"}
    if given is None or callable(given):
        return {name: None}
    settings = {f"{name} (a sample differs)": digest_of_arrays(jax.tree.map(mapped.sample, source))}
    return settings if mapped.is_mapped(source) else {name: digest(given), **settings}


def _programs(loop: Loop, params: Params, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Traced programs compare only within one version, so their names have the versions."""
    objective, feed, example = loop.trainer.objective, loop.feed, loop.feed.example()
    lowered, traced = loop.trainer.digests(jax.device_get(params))
    programs: dict[str, Any] = {"optimizer": traced}
    settings: dict[str, Any] = {f"optimizer ({_versions(with_backend=True)})": lowered}
    if isinstance(feed, Generated):
        programs["data function"] = fingerprint(feed.function, feed.key).digest
    if isinstance(objective, Objective):
        loss, penalty, *rest = objective.meaning(params, example)
        own = [_digest(x) for x in rest if isinstance(x, UserCode)]
        programs = {
            "loss": _digest(loss),
            "penalty": _digest(penalty),
            "cell or activation": own,
        } | programs
        for name, metric in metrics.items():
            meaning = dataclasses.replace(objective, loss=metric).meaning(params, example)
            programs[f"metric {name!r}"] = _digest(meaning[0])
        settings["truncate"] = objective.method.cut_every
    return {f"{name} ({_versions()})": x for name, x in programs.items()} | settings


def _versions(with_backend: bool = False) -> str:
    backend = f", {jax.default_backend()}" if with_backend else ""
    return f"jax {jax.__version__}, optax {optax.__version__}{backend}"


def _sizes(params: Params) -> list[float]:
    """Two norms of the weights, whose last bits may differ between versions and devices."""
    sizes = np.concatenate([np.abs(x).ravel() for x in jax.tree.leaves(widened(params))])
    return [float(np.sum(sizes**power, dtype=float)) for power in (1, 2)]


def _digest(meaning: Any) -> str | None:
    return (
        meaning.fingerprint.digest
        if isinstance(meaning, UserCode)
        else meaning and meaning.__name__
    )


def _opening(loop: Loop, start: Progress) -> list[float]:
    """The losses and gradient norms of the first steps, and how far they move the weights.

    If a loader's first pass ends or fails before that, the rest is NaN. A failure is met again
    in training.
    """
    now = start
    precision = full_precision() if rounds_products() else contextlib.nullcontext()
    with precision, contextlib.suppress(Exception):
        while now.step < FIRST_STEPS and not loop.feed.ends_pass(now.step):
            (pending,) = loop.advance(now.state, now.step, 1)
            now = now.after(*pending.wait())
    moved = optax.tree.norm(optax.tree.sub(*(widened(x.state.train.params) for x in (now, start))))
    unknown = [np.nan] * 2 * (FIRST_STEPS - now.step)
    return [*now.records.rows.ravel().tolist(), *unknown, np.nan if unknown else float(moved)]
