"""Sweeps: the covariances of several estimators at each of many true parameter vectors."""
