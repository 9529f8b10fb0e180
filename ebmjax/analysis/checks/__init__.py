"""Checks of fit: a table beside its fitted model's draws or predictions, and information criteria."""
