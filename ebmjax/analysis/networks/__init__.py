"""A pairwise fit as a network: its edges, its nodes' centrality and predictability, and groups of nodes."""
