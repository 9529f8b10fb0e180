"""Any M-estimator: the sum over rows, its derivatives, the solvers and the sandwich.

Nothing here knows about energies. The input is a per-row function `m(params, row)`, to be maximised in sum.
"""
