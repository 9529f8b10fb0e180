"""Standard errors, intervals, resampling and tests for fitted latent models."""
