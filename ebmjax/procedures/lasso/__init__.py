"""Fits with an `l1` penalty, and the choice of its strength."""
