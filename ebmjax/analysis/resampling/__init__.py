"""The bootstrap, stability under case-dropping, and permutation tests."""
