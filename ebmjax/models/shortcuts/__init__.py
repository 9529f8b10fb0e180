"""Shortcuts: ways to get the energies of all of a row's neighbors without evaluating the energy at each."""
