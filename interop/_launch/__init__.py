"""Runs compiled programs on a device: on the caller's own CUDA stream, or by XLA's runtime."""
