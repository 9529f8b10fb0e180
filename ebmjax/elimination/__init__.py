"""Exact sums, maxima and draws on a narrow factor graph, by variable elimination. Nothing here knows a model.

`ordering.py` chooses the order of the sites, `stages.py` lays its steps out as a few loops, and `passes.py` runs them.
`named.py` takes the same greedy order over a few named variables, without loops.
"""

from .plan import EliminationPlan, plan_elimination

__all__ = ["EliminationPlan", "plan_elimination"]
