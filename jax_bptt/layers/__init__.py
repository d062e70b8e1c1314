"""The layer protocol, and all built-in layers."""
