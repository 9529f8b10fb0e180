"""`compare_groups`, by Wald tests and by permutations."""

from functools import partial

import numpy as np

import ebmjax as ebm
from ebmjax.notes import Topic, about

from .populations import Chains, Clusters, categories, rejected


def _scored(result, kind, fields_differ=False):
    """A comparison counts as withheld if it says that a penalty makes the groups differ."""
    warned = bool(about(result.notes, Topic.UNEQUAL_SHRINKAGE))
    found = {f"{kind} each edge": result.p[result.is_edge]}
    for name, test in result.overall.items():
        found[f"{'power' if name == 'all' and fields_differ else kind} {name}"] = test.p
    return {label: rejected(p) + (np.nan if warned else 0) for label, p in found.items()}


def _compared(model, x, group, rng, **options):
    return ebm.compare_groups(
        model, x, group, permutations=19, seed=int(rng.integers(2**31)), progress=False, **options
    )


def rows(populations, sizes, rng, **options):
    d = populations[0].d
    x = np.vstack([own.rows(rng.random((n, d))) for own, n in zip(populations, sizes, strict=True)])
    result = _compared(ebm.Ising(d), x, np.repeat(np.arange(len(sizes)), sizes), rng, levels=[0, 1], **options)
    kind = "alarm" if len({own.coupling for own in populations}) == 1 else "power"
    return _scored(result, kind, len(set(populations)) > 1)


def clusters(design, share, rng, *, paired=False, **options):
    """Equal groups. The second has this `share` of the clusters, or if `paired` of each cluster's rows."""
    uniforms, keywords = design.draw(rng, 5)
    of_cluster = rng.permutation(design.count) < share * design.count
    group = rng.random(design.n) < share if paired else of_cluster[keywords["clusters"]]
    return _scored(_compared(ebm.Ising(5), Chains(5, 0.4).rows(uniforms), group, rng, **keywords, **options), "alarm")


def potts(rng, **options):
    """Independent columns, with other shares in the smaller group."""
    parts = [categories(rng, 1000, 5, (0.4, 0.3, 0.3)), categories(rng, 200, 5, (0.75, 0.15, 0.1))]
    result = _compared(ebm.Potts([3] * 4), np.vstack(parts)[:, 1:], np.repeat([0, 1], [1000, 200]), rng, **options)
    return _scored(result, "alarm", True)


def _cells():
    for test, replicates in [("wald", 200), ("permutation", 100)]:
        for d, shares, sizes in [
            (6, (0.5, 0.5), (1000, 200)),
            (6, (0.5, 0.2), (1000, 200)),
            (6, (0.1, 0.5), (1000, 200)),
            (12, (0.3, 0.3), (700, 700)),
            (5, (0.5, 0.3, 0.2), (600, 200, 300)),
        ]:
            trial = partial(rows, [Chains(d, share) for share in shares], sizes, test=test)
            yield f"groups: {test}, {d} variables, {shares} yes in {sizes} rows", trial, replicates
        trial = partial(rows, [Chains(6, 0.4, 0.3), Chains(6, 0.4, 1.3)], (1000, 200), test=test)
        yield f"groups: {test}, couplings 0.3 and 1.3 in (1000, 200) rows", trial, replicates // 2
        stratified = Clusters(3000, 100, 0.5, alike=0.6, strata=25)
        for name, trial in {
            "15 and 45 unequal clusters": partial(clusters, Clusters(2000, 60), 0.25),
            "whole clusters in 25 shared strata": partial(clusters, stratified, 0.5),
            "paired in 30 unequal clusters": partial(clusters, Clusters(1500, 30), 0.3, paired=True),
            "potts with other shares": potts,
        }.items():
            yield f"groups: {test}, {name}", partial(trial, test=test), replicates
    for shares in [(0.3, 0.04), (0.04, 0.3)]:
        for name, options in {"defaults": {}, "l2 0.1": {"l2": 0.1}, "wald, l2 1": {"l2": 1, "test": "wald"}}.items():
            trial = partial(rows, [Chains(8, share) for share in shares], (1000, 200), **options)
            yield f"groups: {name}, 8 variables, {shares} yes in (1000, 200) rows", trial, 80
    for shares in [(0.4, 0.4), (0.5, 0.3), (0.5, 0.1)]:
        trial = partial(rows, [Chains(6, share) for share in shares], (1000, 200), l1=3)
        yield f"groups: l1 3, 6 variables, {shares} yes in (1000, 200) rows", trial, 60


CELLS = list(_cells())
