"""Record what a checkout computes for the zoo of models, and compare two such records.

A redesign should leave every estimate, standard error and status as it was. In a checkout of the earlier commit, run
this file with `record before.json`. In the later one, run it with `compare before.json`. Further arguments are
patterns, such as `'ising/*'`, which choose some of the cases.
"""

import json
import sys
import time
import warnings
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path

import jax
import numpy as np
import optax

import ebmjax as ebm
from ebmjax import latent
from tests import likert, oracle
from tests.zoo import ZOO, Y

TOLERANCE = 1e-5  # relative to the largest entry of an array


def drawn(name, rows=600):
    """Keywords of `fit` for a seeded table from one of the zoo's models."""
    case, rng = ZOO[name], np.random.default_rng(1)
    population = case.population()
    counts = rng.multinomial(rows, population["counts"] / population["counts"].sum())
    table = {"data": np.repeat(population["data"], counts, axis=0)}
    if case.model.conditional:
        table["y"] = np.repeat(population["y"], counts, axis=0) + rng.normal(0, 0.1, (rows, Y.shape[1]))
    return table


def of_fit(fit):
    return {"status": fit.status, "theta": fit.theta, "se": fit.se, "intervals": np.asarray(fit.conf_int())}


def zoo_fit(name, estimator):
    l2 = {"fields": 0.01, "couplings": 1} if name == "full potts" else None
    return of_fit(ebm.fit(ZOO[name].model, estimator=estimator, l2=l2, **drawn(name)))


@cache
def binary():
    return oracle.draw_ising(5, 400, spread=0.7)


def with_missing_cells():
    return np.where(np.random.default_rng(2).random(binary().shape) < 0.1, np.nan, binary())


def ising(estimator="pl", data=binary, **keywords):
    return lambda: of_fit(ebm.fit("ising", data(), estimator, **keywords))


def one_image():
    model = ebm.Ising(100, graph=[(i, i + 1) for i in range(99)], tied=True)
    return of_fit(ebm.fit(model, np.repeat(np.random.default_rng(0).integers(0, 2, (1, 50)), 2, axis=1)))


def solve():
    model = ebm.Ising(5)
    with jax.enable_x64(True):
        solution = ebm.solve(model, "pl", model.unflatten(np.zeros(model.size)), binary())
        return {"status": str(int(solution.status)), "theta": np.asarray(solution.theta)}


def classes():
    graph = latent.mixture(2, 3, leaves=4)
    return latent.fit_classes(latent.sample(graph, latent.random_tables(graph), 1000), 2)


def hmm():
    graph = latent.hmm(2, 3, 8)
    return of_fit(latent.fit_hmm(latent.sample(graph, latent.random_tables(graph), 500).to_numpy(), 2))


def grid():
    graph = latent.grid(2, 2, 3)
    table = latent.sample(graph, latent.random_tables(graph), 5000)
    fit = latent.fit_graph(graph, table, estimator="pl", polish=False)
    return {"status": fit.status, "theta": fit.theta}


def numbers(result):
    return {"table": result.to_frame().select_dtypes("number").to_numpy(float)}


ROWS = np.arange(400)
MODEL, THETA = ebm.Ising(4), np.random.default_rng(0).normal(0, 0.5, (5, 10))
CASES = {f"zoo/{name}/pl": partial(zoo_fit, name, "pl") for name in ZOO}
CASES |= {f"zoo/{name}/{e}": partial(zoo_fit, name, e) for name in ("potts", "rbm", "crf") for e in ("ml", "rm")}
CASES |= {
    "ising/lbfgs": ising(optimizer="lbfgs"),
    "ising/minibatches": ising(optimizer=optax.adam(0.02), dtype="float64", max_steps=2000),
    "ising/ridge and fixed": ising(l2=2, fixed={"x0:x1": 0.5}),
    "ising/survey": ising(weights=1 + ROWS % 3, clusters=ROWS // 8, strata=ROWS // 200),
    "ising/lags": ising(lags=3),
    "ising/missing cells": ising(data=with_missing_cells, missing="marginalize"),
    "ising/separated": ising(data=lambda: binary()[:14]),
    "ising/streamed": ising(data=lambda: ebm.stream(binary())),
    "ising/one image": one_image,
    "ising/solve": solve,
    "ordinal/covariates": lambda: of_fit(ebm.fit("ordinal", likert.table(), y=["age", "region"])),
    "procedures/nodewise": ising("nodewise"),
    "procedures/l1": ising(l1=5),
    "procedures/lasso": ising(ebm.Lasso("nodewise", penalties=10)),
    "procedures/cross-validation": ising(ebm.Lasso("pl", select="cv", penalties=6, folds=3)),
    "procedures/nonlocal": ising("nonlocal"),
    "procedures/sml": ising("sml"),
    "refits/bootstrap": lambda: {"se": ebm.bootstrap(ebm.fit("ising", binary()), resamples=50).se},
    "refits/stability": lambda: numbers(ebm.stability(ebm.fit("ising", binary()), resamples=10)),
    "refits/permutations": lambda: numbers(
        ebm.compare_groups("ising", binary(), ROWS % 2, test="permutation", permutations=40)
    ),
    "refits/simulate": lambda: numbers(ebm.simulate(MODEL, "pl", THETA[0], 300, datasets=50)),
    "refits/latent bootstrap": lambda: {"se": ebm.bootstrap(classes(), resamples=20).se},
    "population/asymptotics": lambda: {e: ebm.asymptotics(MODEL, e, THETA[0]).sigma for e in ("pl", "rm")},
    "population/sweep": lambda: numbers(ebm.sweep(MODEL, ["pl", "rm"], THETA)),
    "latent/classes": lambda: of_fit(classes()),
    "latent/hmm": hmm,
    "latent/grid": grid,
}


def computed(name):
    start = time.perf_counter()
    values = {
        key: value if isinstance(value, str) else np.asarray(value, float).tolist()
        for key, value in CASES[name]().items()
    }
    return {"values": values, "seconds": time.perf_counter() - start}


def difference(now, before):
    """The largest difference over the largest entry. It is infinite if a status, a shape or a NaN differs."""
    if isinstance(before, str):
        return 0.0 if now == before else np.inf
    now, before = np.array(now), np.array(before)
    if now.shape != before.shape or (np.isfinite(now) != np.isfinite(before)).any():
        return np.inf
    known = np.isfinite(before)
    return float(abs(now[known] - before[known]).max(initial=0) / abs(before[known]).max(initial=1e-300))


def main(action, path, *patterns):
    warnings.simplefilter("ignore")
    names = [name for name in CASES if any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])]
    if action == "record":
        Path(path).write_text(json.dumps({name: computed(name) for name in names}), "utf-8")
        return
    recorded, changed = json.loads(Path(path).read_text("utf-8")), []
    for name in names:
        now, before = computed(name), recorded[name]
        differences = {key: difference(now["values"][key], value) for key, value in before["values"].items()}
        key = max(differences, key=differences.get)
        print(
            f"{name}: {key} differs by {differences[key]:.0e}; {now['seconds']:.1f} s against {before['seconds']:.1f} s"
        )
        if differences[key] > TOLERANCE:
            changed.append(name)
    sys.exit(f"These changed: {', '.join(changed)}." if changed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
