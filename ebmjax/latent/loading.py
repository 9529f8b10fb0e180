"""A fitted latent model from a saved file. docs/files.md describes the format."""

from ..data import Coding
from ..data.container import Container, check_shapes, damage_reported
from .class_fit import ClassFit, ClassRegression
from .fitted_models import GraphFit
from .graph import from_settings
from .hmm_fit import HMMFit
from .intervals import IntervalBasis
from .results import LatentFit
from .starts import Start
from .uncertainty import StoredErrors

_KINDS = {kind._kind: kind for kind in (ClassFit, ClassRegression, GraphFit, HMMFit)}


def restore_latent(saved: Container) -> LatentFit:
    meta, arrays = saved.meta, saved.arrays
    with damage_reported(saved.path):
        graph, n = from_settings(meta["graph"]), float(arrays["n"])
        shape = (len(arrays["theta"]),)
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
