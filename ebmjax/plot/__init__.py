"""Figures. Each function returns a Matplotlib `Figure`, and writes it to `path` if that is given."""

from .latent import profiles

__all__ = ["profiles"]
