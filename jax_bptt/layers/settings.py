"""Checks of the settings that a layer is made with."""

from typing import Any

import numpy as np


def checked_count(name: str, n: Any, least: int = 1) -> int:
    """A whole number, as a Python int."""
    if isinstance(n, bool) or not isinstance(n, int | np.integer) or n < least:
        raise ValueError(f"{name} must be a whole number of {least} or more, but got {n!r}.")
    return int(n)


def require_count(owner: object, name: str, least: int = 1) -> None:
    """Check such a setting, and store it as a Python int."""
    label, value = f"{type(owner).__name__}: {name}", getattr(owner, name)
    value = value.item() if getattr(value, "shape", None) == () else value
    object.__setattr__(owner, name, checked_count(label, value, least))


def require_options(layer: Any) -> None:
    """Check `activation` and `bias`, where a second size lands if it is given as in torch."""
    activation, bias = getattr(layer, "activation", None), getattr(layer, "bias", True)
    if not (activation is None or callable(activation)) or not isinstance(bias, bool | np.bool_):
        raise ValueError(
            f"In {layer}, activation must be a function and bias True or False. "
            "A layer takes only its own size; that of its inputs goes to Network.init."
        )
