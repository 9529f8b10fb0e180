"""Ways to fit that do more than maximise one criterion."""
