"""The ways to a gradient or a curvature, and the functions that users call for them."""
