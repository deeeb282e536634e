"""Pure JAX. Each kernel takes arrays, then static values, and returns a tuple of arrays."""
