"""A recurrence and its adjoint as calls of the kernel, with XLA doing what the kernel cannot."""
