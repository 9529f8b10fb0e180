"""Independent checks of the paper's equations and of its Theorem 5.1."""
