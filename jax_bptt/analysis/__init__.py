"""Looking inside a network, with the blocks of dg/dx."""

from jax_bptt.analysis.dynamics import FixedPoint, fixed_points, lyapunov_spectrum
from jax_bptt.analysis.reach import Reach, gradient_reach

__all__ = ["FixedPoint", "Reach", "fixed_points", "gradient_reach", "lyapunov_spectrum"]
