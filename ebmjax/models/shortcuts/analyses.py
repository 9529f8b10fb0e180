"""The analysis of a frozen energy's trace, which its shortcut, its factor graph and its interactions share."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ..tracing.calling import is_traced
from ..tracing.snapshot import in_clean_thread

if TYPE_CHECKING:
    from ..definition import Definition
    from ..structure.analysis import Analysis


def analysis_of(definition: "Definition", params: Any, x: Any, y: Any) -> tuple["Analysis", list[Any]]:
    """The analysis of a user's frozen energy for arguments of these types, and the arguments as its trace's inputs.

    The constants among the parameters must be wrapped, as the snapshot takes them.
    """
    snapshot = definition.snapshots[0]
    arguments = (params, x, y) if definition.conditional else (params, x)
    jaxpr = snapshot.program(*arguments).jaxpr
    states = max(definition.sizes)
    if (jaxpr, states) not in snapshot.analyses:
        x_place = sum(map(is_traced, jax.tree.leaves(params)))
        # A custom derivative is traced here for the first time, so that must be in the trace's own precision.
        snapshot.analyses[jaxpr, states] = in_clean_thread(
            lambda: _analyse(jaxpr, x_place, states), wants_float64=jax.enable_x64.value
        )
    return snapshot.analyses[jaxpr, states], list(filter(is_traced, jax.tree.leaves(arguments)))


def analysis_at_start(definition: "Definition", y: Any) -> "Analysis":
    """The analysis of any frozen energy in the device's widest precision. `y` is one row of y."""
    layout = definition.layout
    x = np.zeros(len(definition.sizes))

    def energy(theta: Any, x: Any, y: Any) -> Any:
        return definition.energy(layout.unflatten(theta), x, y)

    def analyse() -> "Analysis":
        if definition.snapshots:
            return analysis_of(definition, layout.wrapping_constants().unflatten(layout.start), x, y)[0]
        return _analyse(jax.make_jaxpr(energy)(layout.start, x, y), 1, max(definition.sizes))

    return in_clean_thread(analyse)


def _analyse(jaxpr: Any, x_place: int, states: int) -> "Analysis":
    from ..structure.analysis import Analysis
    from ..structure.constraints import with_constraints_split
    from ..structure.counts import without_counts
    from ..structure.loops import without_loops
    from ..structure.picked_sites import with_picked_sites_masked
    from ..structure.trace import Trace

    trace = Trace(jaxpr)
    analysis = Analysis(without_loops(trace, [trace.inputs[x_place]]), x_place, states)
    while (with_sums := with_constraints_split(analysis)) is not analysis.trace:
        analysis = Analysis(with_sums, x_place, states)
    while (with_look_ups := without_counts(analysis, states)) is not None:
        analysis = Analysis(with_look_ups, x_place, states)
    return with_picked_sites_masked(analysis, states)
