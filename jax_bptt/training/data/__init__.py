"""From arrays, files, loaders and functions to checked batches for the compiled loop."""
