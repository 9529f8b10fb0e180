"""Derive the site energies of a user's energy from its trace.

The site energies are the energies of a row with one site set to each of its states. Evaluating the energy at each such
neighbor takes D·(q − 1) evaluations, while most energies have a structure that gives them all for the price of a few.

    trace       flattens the energy's jaxpr into one list of equations.
    expansion   rewrites it, so that a dot product is a sum of terms and a constant's zeros are no terms.
    analysis    proves which sites each value depends on, and splits the energy into terms.
    derivation  chooses one of the `rules` for each term.
    rules       evaluate parts of the user's own trace, at states that they choose.

A term is an array in the trace, and the energy is a weighted sum of the entries of its terms. A value is varying if it
depends on x. It is site-local if each of its entries depends on at most one site. The support of an entry is the set of
sites that it can depend on.
"""
