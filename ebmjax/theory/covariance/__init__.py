"""An estimator's asymptotic covariance Σ = H⁻¹JH⁻¹ in a population. Three pure functions compute it.

1. `populations.states.model_distribution` weights every state by its probability.
2. `moments.moments` gives the expected score, H and J over weighted rows.
3. `sigma.covariance_of` gives Σ, log det Σ and a status from those moments.

`population_covariance` is their composition, and an exact sweep is its `vmap`. `asymptotics` calls the same functions
from the host, where the rows may be draws or may come from another distribution, and where it can search for θ∞.
"""
