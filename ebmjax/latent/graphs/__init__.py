"""Graphs of hidden and observed variables, and the distributions that their tables define."""
