"""Stochastic maximum likelihood."""
