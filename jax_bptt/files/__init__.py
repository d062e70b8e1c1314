"""The archive, and the descriptions of models in it."""
