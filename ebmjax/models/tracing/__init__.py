"""Tracing a user's function, freezing the values that it reads, and checking it."""
