"""From recordings of a machine to a model that simulates it."""
