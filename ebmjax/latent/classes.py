"""`fit_classes`: latent class analysis."""

import math
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np

from ..data.roles import as_list
from ..data.table import Table, build_table
from ..errors import InputError, warn
from ..inference.survey import sample_notes
from ..io import read_table
from ..runtime.host import Seed, on_host
from .class_fit import ClassFit, ClassRegression
from .em import EM, em_on, smoothed
from .estimation import description, no_start, over_k, polished, state_counts, weak_start, working_scope
from .graph import Graph
from .likelihoods import Likelihood
from .moments.counting import count_moments
from .moments.views import decompose, stochastic, weakest_pair
from .regression import RegressionLikelihood
from .starts import AtLeast

Block = tuple[int, ...]  # items merged into one variable, with a state for each combination of theirs

_GROUPINGS, _BLOCKS, _BLOCK_STATES = 6, 3, 16
_MOST_CELLS = 2**21
_STARTS = AtLeast(30)


@on_host()
def fit_classes(
    data: Any,
    k: Any,
    *,
    y: Any = None,
    id: str | None = None,
    counts: Any = None,
    weights: Any = None,
    clusters: Any = None,
    strata: Any = None,
    lags: int | str | None = None,
    small_sample: bool = False,
    columns: Any = None,
    ignore: Any = None,
    na: Any = None,
    levels: Any = None,
    starts: int = _STARTS,
    max_steps: int | None = None,
    seed: Seed = 0,
    progress: bool | None = None,
) -> Any:
    """Fit k latent classes, within which the columns are independent, by EM from the moments and from random starts.

    It returns a `ClassFit`, or for a list or range of k a `Selection`. The keywords about the table are those of
    `ebmjax.fit`, but rows with missing cells are used. The others are those of `fit_graph`.

    With covariates `y`, the classes' shares are a multinomial logit in them, fitted together with the classes, and the
    result is a `ClassRegression`. `id` names a column that is no item, and that `posterior_table` keeps.

    If `starts` is left out, there are at least 30 random starts, and up to 200 where the table and model are small.

    >>> import ebmjax as ebm
    >>> result = ebm.latent.fit_classes(ebm.rochdale(), 2, counts="count")
    >>> result.status, result.size, result.shares.round(2).tolist()
    ('converged', 17, [0.67, 0.33])
    """
    state_counts(k)
    reading = {"counts": counts, "weights": weights, "columns": columns, "ignore": ignore, "na": na, "levels": levels}
    reading |= {"clusters": clusters, "strata": strata, "lags": lags, "small_sample": small_sample}
    with working_scope(starts, seed, max_steps, progress) as display:
        sheet = read_table(data)
        kept = [sheet.column(name).name for name in (id, clusters) if isinstance(name, str)]
        reading["ignore"] = [*as_list(ignore), *kept]
        table = build_table(sheet, most_levels=64, partial=True, y=y, **reading)
        standardising = _standardising(table)
        table.warn_of_doubts()
        items = dict(zip(table.coding, table.coding.sizes, strict=True))
        hidden = next(name for n in range(len(items) + 1) if (name := "class" + "_" * n) not in items)

        def fit(count: int) -> ClassFit:
            if count * sum(items.values()) > 2**20:
                raise InputError(f"{count} classes of these items have over 2^20 probabilities. Use fewer.")
            graph = Graph({hidden: count}, items, [(hidden, item) for item in items])
            em = em_on(Likelihood(graph), table, display)
            start, notes = _moment_start(em, count, seed)
            kind: type[ClassFit] = ClassFit
            settings: dict[str, Any] = {"id": kept}
            if standardising and count > 1:
                kind, regression = ClassRegression, RegressionLikelihood.of(graph, *standardising)
                em = em_on(regression, table, display)
                start = None if start is None else _with_zero_slopes(start, graph, regression)
                unnamed = [f"y{number}" for number in range(regression.features)]
                features = table.features or ([y.name] if isinstance(getattr(y, "name", None), str) else unnamed)
                settings |= {"features": list(features), "covariates": table.covariates}
            known = {"graph": graph, **description(table, na, seed, **settings)}
            doubts, remarks = sample_notes(table, kind(**known).size)
            for doubt in doubts:
                warn(doubt)
            notes = [*table.notes, *doubts, *remarks, *notes]
            if isinstance(k, Iterable) and (table.dependence.clusters is not None or table.dependence.lags):
                notes.append("AIC and BIC count the rows as independent, so here they favor too many classes.")
            random_starts = starts if count > 1 else 0
            return polished(kind, em, table, start, random_starts, max_steps, notes, **known)

        return over_k(k, fit)


def _standardising(table: Table) -> tuple[np.ndarray, np.ndarray] | None:
    """The covariates' means and standard deviations, if there are any."""
    if table.y is None:
        return None
    y, weight = table.y.reshape(len(table.y), -1).astype(float), table.counts * table.weights
    if (constant := np.flatnonzero(np.ptp(y, axis=0) == 0)).size:
        name = repr(table.features[constant[0]]) if table.features else f"number {constant[0]}"
        raise InputError(
            f"The covariate {name} is constant, and the model has its own intercept. Leave it out of --features (y=)."
        )
    means = np.average(y, axis=0, weights=weight)
    return means, np.sqrt(np.average((y - means) ** 2, axis=0, weights=weight))


def _with_zero_slopes(theta: np.ndarray, graph: Graph, regression: RegressionLikelihood) -> np.ndarray:
    """The regression that equals these plain classes."""
    tables = Likelihood(graph).layout.tables(theta)
    log_shares = np.log(tables[next(iter(graph.hidden))].clip(1e-3))
    coefficients = np.pad(log_shares[1:, None] - log_shares[0], [(0, 0), (0, regression.features)])
    return np.concatenate([*(tables[item].ravel() for item in regression.layout.keys), coefficients.ravel()])


def _grouped(sizes: Sequence[int], k: int, rng: np.random.Generator) -> list[list[Block]] | None:
    """The items dealt into three views, or None if one of those has fewer than k states.

    A view is one of a few blocks, chosen at random, together with its state. So its table is the blocks' side by side.
    """
    dealt: list[list[int]] = [[], [], []]
    order = rng.permutation(len(sizes))
    for item in sorted(order, key=lambda i: -min(sizes[i], k)):
        min(dealt, key=lambda view: math.prod(sizes[i] for i in view[:64])).append(int(item))
    views = []
    for items in dealt:
        blocks: list[Block] = [()]
        for item in items:
            states = math.prod(sizes[i] for i in blocks[-1])
            if states == 1 or (len(blocks) == 1 and states < k) or states * sizes[item] <= _BLOCK_STATES:
                blocks[-1] += (item,)
            elif len(blocks) < _BLOCKS:
                blocks.append((item,))
        views.append(blocks)
    counts = [[math.prod(sizes[i] for i in block) for block in blocks] for blocks in views]
    return views if min(own[0] for own in counts) >= max(k, 2) and math.prod(map(sum, counts)) <= _MOST_CELLS else None


def _moment_start(em: EM, k: int, seed: int) -> tuple[np.ndarray | None, list[str]]:
    """The best start over several groupings of the items, and what there is to say of it."""
    layout, rng = em.likelihood.layout, np.random.default_rng(seed)
    (hidden,), items, sizes = layout.graph.hidden, list(layout.graph.observed), list(layout.graph.observed.values())
    if k == 1:
        return None, []
    groupings = [views for _ in range(_GROUPINGS) if (views := _grouped(sizes, k, rng))]
    scopes = [a + b + c for views in groupings for a, b, c in product(*views)]
    moments = count_moments(em.host_rows.data, em.host_rows.weight.astype(float), sizes, scopes)
    candidates, least_p = [], 1.0
    for views in groupings:

        def part(*blocks: Block) -> np.ndarray:
            return moments[sum(blocks, ())].table.reshape([math.prod(sizes[i] for i in block) for block in blocks])

        if not all(moments[a + b + c].n for a, b, c in product(*views)):
            continue
        first = [blocks[0] for blocks in views]
        least_p = min(least_p, weakest_pair(part(*first), k, moments[sum(first, ())].n).p)
        joint = np.block([[[part(a, b, c) for c in views[2]] for b in views[1]] for a in views[0]])
        found = decompose(joint, k, seed=seed)
        theta = 1 / np.bincount(layout.block)[layout.block]  # items in no view are left to EM's first step
        theta[layout.index[hidden]] = found.shares
        for blocks, table in zip(views, found.tables, strict=True):
            shapes = [[sizes[i] for i in block] for block in blocks]
            pieces = np.split(table, np.cumsum([math.prod(shape) for shape in shapes])[:-1], axis=1)
            for block, shape, piece in zip(blocks, shapes, pieces, strict=True):
                for axis, item in enumerate(block, 1):
                    own = np.moveaxis(piece.reshape(k, *shape), axis, 1).reshape(k, sizes[item], -1).sum(axis=2)
                    theta[layout.index[items[item]]] = stochastic(own)
        theta = em.evaluate(smoothed(theta, layout.block)).following
        candidates.append((em.evaluate(theta).value, theta))
    if not candidates:
        lack = (
            "too few rows have enough items together"
            if groupings
            else f"the items cannot form three views of {k} states"
        )
        return None, no_start(f"{k} classes", lack)
    return max(candidates, key=lambda pair: pair[0])[1], weak_start(f"{k} classes", least_p)
