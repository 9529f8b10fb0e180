"""Fitted latent models: their estimates, summaries, classifications and saved files."""
