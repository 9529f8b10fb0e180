"""Single-site changes of a user's energy, derived from its trace.

`analysis` proves how each value depends on x, and splits the energy into terms. `derivation` gives each term one of
the `rules`. They all evaluate parts of the user's own trace, at states that they choose.
"""
