"""The cross-check: random cases, each framework's own ops, and their comparison with xops."""
