"""The sampling ops: their checks and their plans."""
