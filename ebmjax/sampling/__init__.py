"""Sums over a model's states."""
