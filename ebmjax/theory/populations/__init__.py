"""The true distribution as weighted rows: all its states with their probabilities, or draws from it."""
