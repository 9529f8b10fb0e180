"""The functions that fit latent classes, hidden Markov models and general graphs to a table."""
