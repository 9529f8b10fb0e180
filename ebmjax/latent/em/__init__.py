"""The EM algorithm: the likelihoods that it maximises, their parameters, its steps and its starts."""
