"""Fit discrete energy-based models without the partition function, with sandwich standard errors.

Names are imported on first use, so that importing the package is quick and changes no JAX setting.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    import os

    from . import analysis, kernels, latent, plot, theory
    from .analysis import (
        Lasso,
        adjust,
        bootstrap,
        centrality,
        check_fit,
        compare_groups,
        contacts,
        contrasts,
        delta,
        edges,
        export,
        information_criteria,
        predictability,
        stability,
        to_networkx,
        wald,
    )
    from .api import SML, NonLocal, fit
    from .data import Coding, rochdale
    from .errors import FitWarning, InputError, PeerError
    from .estimators import (
        Estimator,
        Transfer,
        composite,
        conditionals,
        contrastive,
        criterion,
        hessian,
        log_odds,
        loss,
        neighborhoods,
        power,
        ratio,
        sandwich,
        scores,
        sml_chains,
        sml_loss,
    )
    from .fitting import Estimates, Fit, Solution, Status, solve
    from .io import Alignment, read_alignment, read_table, stream
    from .models import CRF, RBM, Boltzmann, Ising, KPairwise, LogLinear, Model, Ordinal, Potts, ThreeSiteMachine
    from .sampling import (
        Approximation,
        Tempered,
        entropy,
        gibbs_step,
        log_partition,
        marginals,
        most_probable,
        sample,
        temper,
    )
    from .theory import (
        asymptotics,
        bounds,
        check_derivatives,
        compare,
        design_transfer,
        efficiency,
        influence,
        population_covariance,
        simulate,
        stochastic_variance,
        sweep,
    )


__all__ = [
    "CRF",
    "RBM",
    "SML",
    "Alignment",
    "Approximation",
    "Boltzmann",
    "Coding",
    "Estimates",
    "Estimator",
    "Fit",
    "FitWarning",
    "InputError",
    "Ising",
    "KPairwise",
    "Lasso",
    "LogLinear",
    "Model",
    "NonLocal",
    "Ordinal",
    "PeerError",
    "Potts",
    "Solution",
    "Status",
    "Tempered",
    "ThreeSiteMachine",
    "Transfer",
    "adjust",
    "analysis",
    "asymptotics",
    "bootstrap",
    "bounds",
    "centrality",
    "check_derivatives",
    "check_fit",
    "compare",
    "compare_groups",
    "composite",
    "conditionals",
    "contacts",
    "contrastive",
    "contrasts",
    "criterion",
    "delta",
    "design_transfer",
    "edges",
    "efficiency",
    "entropy",
    "export",
    "fit",
    "gibbs_step",
    "hessian",
    "influence",
    "information_criteria",
    "kernels",
    "latent",
    "load",
    "log_odds",
    "log_partition",
    "loss",
    "marginals",
    "most_probable",
    "neighborhoods",
    "plot",
    "population_covariance",
    "power",
    "predictability",
    "ratio",
    "read_alignment",
    "read_table",
    "rochdale",
    "sample",
    "sandwich",
    "scores",
    "simulate",
    "sml_chains",
    "sml_loss",
    "solve",
    "stability",
    "stochastic_variance",
    "stream",
    "sweep",
    "temper",
    "theory",
    "to_networkx",
    "wald",
]

# The modules that hold the public names, lowest layer first, so that a name imports no layer above its own.
_HOMES = [
    "errors",
    "data",
    "io",
    "models",
    "sampling",
    "kernels",
    "estimators",
    "fitting",
    "api",
    "theory",
    "latent",
    "analysis",
    "plot",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        if name in _HOMES:
            return import_module(f".{name}", __name__)
        for home in _HOMES:
            module = import_module(f".{home}", __name__)
            if name in module.__all__:
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module 'ebmjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load(path: "str | os.PathLike[str]", model: "Model | None" = None, *, estimator: "Estimator | None" = None) -> Any:
    """Open a result written by `save`: a `Fit`, `Contacts`, or a fitted latent model.

    A file holds no code. If the fit used your own model, pass it back in; your own estimator is needed only to score
    new rows.
    """
    from .io.container import read_container
    from .io.upgrade import upgrade

    saved = upgrade(read_container(path, kinds=["fit", "contacts", "classes", "class regression", "hmm", "graph"]))
    if saved.meta["kind"] == "contacts":
        from .analysis.proteins.result import restore_contacts

        return restore_contacts(saved)
    if saved.meta["kind"] != "fit":
        from .latent.results.loading import restore_latent

        return restore_latent(saved)
    from .api.loading import restore_fit

    return restore_fit(saved, model, estimator)
