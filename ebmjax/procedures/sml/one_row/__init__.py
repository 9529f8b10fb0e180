"""The maximum likelihood estimate from one image or network, by Markov chain Monte Carlo.

`search.py` runs chains and moves θ, `newton.py` has the arithmetic on their statistics, `degeneracy.py` looks for modes
unlike the observation, and `estimate.py` gives the result its errors and its status.
"""

from .estimate import one_row_estimate

__all__ = ["one_row_estimate"]
