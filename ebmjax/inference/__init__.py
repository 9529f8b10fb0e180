"""Standard errors, and the reference distributions of intervals and tests.

A `Sandwich` is H⁻¹JH⁻¹. A `FittedObjective` gives its H, and a `Meat` gives its J. To add a kind of error, subclass
`Meat` in a new file, and return the subclass from `meat_for` in `choice.py`.
"""
