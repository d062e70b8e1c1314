"""Checks of the settings that a layer is made with."""

import operator
from typing import Any

import numpy as np


def require_count(owner: object, name: str, least: int = 1) -> None:
    """Check that a setting is a whole number, and store it as a Python int."""
    value = getattr(owner, name)
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(
            f"{type(owner).__name__}: {name} must be a whole number of {least} or more, "
            f"but got {value!r}."
        )
    object.__setattr__(owner, name, operator.index(value))


def require_options(layer: Any) -> None:
    """Check `activation` and `bias`, where a second size lands if it is given as in torch."""
    activation, bias = getattr(layer, "activation", None), getattr(layer, "bias", True)
    if not (activation is None or callable(activation)) or not isinstance(bias, bool | np.bool_):
        raise ValueError(
            f"In {layer}, activation must be a function and bias True or False. "
            "A layer takes only its own size; that of its inputs goes to Network.init."
        )
