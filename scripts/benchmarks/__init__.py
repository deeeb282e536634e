"""The benchmark: one module of cases for each family of ops, and the race that times them."""
