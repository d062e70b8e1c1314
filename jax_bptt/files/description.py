"""A network as JSON, and back. Only names from the tables here, or from the caller, are used."""

import dataclasses
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_bptt import cells
from jax_bptt.files.archive import FileError
from jax_bptt.layers import containers, pooling, stateless
from jax_bptt.layers.bidirectional import Bidirectional
from jax_bptt.network.model import Network

Custom = Mapping[str, Any] | Iterable[Any]

_LAYERS = [
    *(cells.Elman, cells.GRU, cells.LSTM, cells.Leaky, cells.LearnedState, cells.StateSpace),
    *(cells.LRU, cells.MinGRU, pooling.Last, pooling.Mean, pooling.Attention),
    *(stateless.Dense, stateless.Embed, stateless.Dropout, stateless.LayerNorm, stateless.Select),
    *(containers.Residual, containers.Concat, containers.Tied, containers.Feedback),
    *(Network, Bidirectional),
]
_FUNCTIONS = (
    "celu elu gelu hard_sigmoid hard_silu hard_tanh identity leaky_relu log_sigmoid log_softmax "
    "mish relu relu6 selu sigmoid silu soft_sign softmax softplus squareplus tanh"
)
_BUILT_IN: dict[str, Any] = {
    **{layer.__name__: layer for layer in _LAYERS},
    **{name: getattr(jax.nn, name) for name in _FUNCTIONS.split()},
    **{name: getattr(jnp, name) for name in ("abs", "exp", "sin", "square")},
}


def describe(model: Network) -> list[Any]:
    """One entry per layer. What is not built in is recorded by its name alone."""
    own: dict[str, Any] = {}

    def name_of(thing: Any) -> dict[str, Any]:
        if known := [name for name, other in _BUILT_IN.items() if other is thing]:
            return {"name": known[0]}
        names = (_name(thing) + (f"#{n}" if n > 1 else "") for n in range(1, len(own) + 2))
        return {"custom": next(name for name in names if own.setdefault(name, thing) is thing)}

    def entry(x: Any) -> Any:
        if x is None or isinstance(x, bool | int | float | str | np.number | np.bool_):
            return x.item() if isinstance(x, np.generic) else x
        if type(x) is tuple:
            return [entry(part) for part in x]
        if isinstance(x, cells.Layer) and (settings := _settings(x)) is not None:
            return {**name_of(type(x)), "settings": {k: entry(v) for k, v in settings.items()}}
        return name_of(x)

    return [entry(layer) for layer in model.layers]


def rebuild(description: list[Any], custom: Custom) -> Network:
    """The network that `describe` recorded."""
    given = custom if isinstance(custom, Mapping) else {_name(x): x for x in custom}

    def build(x: Any) -> Any:
        if isinstance(x, list):
            return tuple(map(build, x))
        if not isinstance(x, dict):
            return x
        if "custom" in x and x["custom"] not in given:
            raise FileError(
                f"The model uses {x['custom']!r}, which is not built in. "
                f"Supply it, as in load(path, custom={{{x['custom']!r}: ...}})."
            )
        if "custom" not in x and x["name"] not in _BUILT_IN:
            raise FileError(f"The model uses {x['name']!r}, which needs a newer jax_bptt.")
        thing = given[x["custom"]] if "custom" in x else _BUILT_IN[x["name"]]
        if "settings" not in x:
            if isinstance(thing, type) and issubclass(thing, cells.Layer):
                raise FileError(
                    f"The settings of {thing.__name__} are not in the file, as they are not "
                    f"dataclass fields. Supply an instance, as in custom=[{thing.__name__}(...)]."
                )
            return thing
        layer = type(thing) if isinstance(thing, cells.Layer) else thing
        if not (isinstance(layer, type) and issubclass(layer, cells.Layer)):
            raise FileError(f"The model needs a layer where it has {thing!r}.")
        return _make(layer, {name: build(value) for name, value in x["settings"].items()})

    return Network(*map(build, description))


def _name(thing: Any) -> str:
    return getattr(thing, "__name__", type(thing).__name__)


def _make(layer: type, settings: dict[str, Any]) -> Any:
    """A container takes the tuple of its layers one by one."""
    spread = inspect.getfullargspec(layer).varargs or ""
    return layer(*settings.get(spread, ()), **{k: v for k, v in settings.items() if k != spread})


def _settings(layer: Any) -> dict[str, Any] | None:
    """The arguments that make an equal layer, or `None` if its fields do not."""
    try:
        fields = dataclasses.fields(layer) if vars(layer) else ()
        settings = {f.name: getattr(layer, f.name) for f in fields if f.init}
        return settings if _make(type(layer), settings) == layer else None
    except TypeError:
        return None
