"""Inference from a result's covariance: contrasts, Wald tests, the delta method and corrections for multiple tests."""
