"""Run by `test_devices.py`: work that several devices or processes share, printed as JSON."""

import json
import sys

import jax
import numpy as np

import ebmjax as ebm
from ebmjax.cli import cluster
from ebmjax.limits import changed_limits
from tests import oracle


def results(folder, devices):
    x, rows = oracle.draw_ising(4, 1003).astype(np.int8), np.arange(1003)
    np.save(f"{folder}/x{jax.process_index()}.npy", x)
    mapped, weights = ebm.stream(f"{folder}/x{jax.process_index()}.npy"), 1 + rows % 3
    blanks = np.where((rows % 5 == 0)[:, None] & [True, False, False, False], np.nan, x)
    fits = {
        "streamed": ebm.fit("ising", mapped, weights=weights, devices=devices),
        "clustered": ebm.fit("ising", blanks, clusters=rows // 9, missing="marginalize", devices=devices),
        "selected": ebm.fit("ising", x, ebm.Lasso(select="cv", folds=2, penalties=4), tol=1e-9, devices=devices),
        "lbfgs": ebm.fit("ising", x, "nodewise", optimizer="lbfgs", tol=1e-9, devices=devices),
    }
    thetas = np.random.default_rng(0).normal(size=(77, 6))
    swept = ebm.sweep(ebm.ThreeSiteMachine(), ["pl"], thetas, devices=devices, out=f"{folder}/sweep.csv")
    network = ebm.fit("ising", x, ebm.Lasso("nodewise", penalties=6), tol=1e-9, devices=devices)
    reselected = ebm.bootstrap(network, resamples=30)
    study = ebm.simulate(
        ebm.Ising(2), "pl", thetas[:2, :3], 300, datasets=9, devices=devices, out=f"{folder}/study.csv"
    )
    numbers = {name: [*fit.theta, *np.nan_to_num(fit.se)] for name, fit in fits.items()} | {
        "sweep": swept.log_det.ravel().tolist(),
        "study": np.ravel([study.rmse, study.coverage]).tolist(),
        "reselected": reselected.draws.ravel().tolist(),
    }
    return numbers | {"device": fits["streamed"].device, "held": len(fits["streamed"].recipe.problem.table.x)}


if __name__ == "__main__":
    cluster.join(sys.argv[2] == "processes")
    with changed_limits(piece_cells=1000, block_bytes=2000):
        print(json.dumps(results(sys.argv[1], jax.devices())), flush=True)
