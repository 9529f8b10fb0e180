"""Solvers. Each is a pure `init` and `step`."""
