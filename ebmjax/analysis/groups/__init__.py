"""Comparisons of one model across the groups of a table, by Wald tests or by permutations."""
