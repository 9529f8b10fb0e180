"""Standard errors, and the reference distributions of intervals and tests."""
