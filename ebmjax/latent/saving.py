"""A fitted latent model to and from the container. docs/files.md describes the format."""

import numpy as np

from ..data import Coding
from ..data.container import Container, PathLike, check_shapes, damage_reported, write_container
from .graph import from_settings
from .intervals import IntervalBasis
from .kinds import ClassFit, GraphFit, HMMFit
from .parameters import parameters
from .results import LatentFit
from .starts import Start
from .uncertainty import StoredErrors

_KINDS = {kind._kind: kind for kind in (ClassFit, GraphFit, HMMFit)}


def save_latent(fit: LatentFit, path: PathLike, covariance: bool) -> None:
    # Numbers that may be NaN or infinite are arrays, since JSON cannot hold them.
    scalars = {name: np.array(getattr(fit, name, np.nan), float) for name in ("log_likelihood", "n", "gap")}
    ends = np.array([run.log_likelihood for run in fit.starts], float)
    arrays = {"theta": fit.theta, "boundary": fit.boundary, "start_log_likelihoods": ends, **scalars}
    meta = {
        "graph": fit.graph._settings,
        "coding": list(fit.coding.items()),
        "status": fit.status,
        "notes": fit.notes,
        "settings": fit._settings,
        "starts": [(run.label, run.steps, run.finished) for run in fit.starts],
    }
    if covariance:
        arrays |= {"cov": fit.cov, "intervals": np.array(fit._interval_basis)}
    write_container(path, fit._kind, meta, arrays)


def restore_latent(saved: Container) -> LatentFit:
    meta, arrays = saved.meta, saved.arrays
    with damage_reported(saved.path):
        graph, n = from_settings(meta["graph"]), float(arrays["n"])
        layout = parameters(graph)
        shape = (len(layout.block) + layout.contrasts.shape[0],)
        check_shapes([arrays["theta"], arrays["boundary"]], shape)
        check_shapes([arrays.get("cov")], 2 * shape)
        check_shapes([arrays.get("intervals")], (len(IntervalBasis._fields), *shape))
        runs = zip(meta["starts"], arrays["start_log_likelihoods"].tolist(), strict=True)
        result = _KINDS[meta["kind"]](
            graph=graph,
            theta=arrays["theta"],
            boundary=arrays["boundary"],
            log_likelihood=float(arrays["log_likelihood"]),
            gap=float(arrays["gap"]),
            n=int(n) if n.is_integer() else n,
            coding=Coding(dict(meta["coding"])),
            status=meta["status"],
            notes=tuple(map(str, meta["notes"])),
            starts=tuple(Start(label, value, steps, finished) for (label, steps, finished), value in runs),
            _settings=meta["settings"],
            _uncertainty=StoredErrors(arrays),
        )
        if len(result.names) != shape[0]:
            raise ValueError("its coding does not fit its graph")
        repr(result)  # which reads the status, the settings and the starts
        return result
