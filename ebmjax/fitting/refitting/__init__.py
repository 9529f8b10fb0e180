"""Many repeats of one fit. `refitter` has the interface, which the bootstrap, stability and permutation tests use."""
