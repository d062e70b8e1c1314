"""Layers, batches and losses: from a stack of layers to one step for the engine."""
