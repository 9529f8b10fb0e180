"""Many repeats of one fit. The bootstrap, stability and permutation tests use the interface in `refitter.py`."""
