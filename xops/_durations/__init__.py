"""The duration ops: their checks, their plans and their shortcuts for host memory."""
