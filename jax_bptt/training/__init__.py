"""Init/step pairs, the fit loop, and predictions and scores in batches."""
