"""Init/step pairs, the fit loop and saving."""
