"""Named estimates with their errors, as arrays, DataFrames and text."""
