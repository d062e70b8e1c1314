"""A network with a batch and a loss: the checks, the forward pass and the objective."""
