"""Each row of docs/limits.md is passed in a process whose memory is capped."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import ebmjax as ebm
from ebmjax import latent, theory
from ebmjax.cli import app

ROOT = Path(__file__).parent.parent
CAP = 3 * 10**9


def attempts(folder):
    """By row of the table: words that each refusal must have, and the call."""
    wide = np.random.default_rng(0).integers(0, 2, (200, 200))
    small, long = ebm.fit("ising", wide[:, :2]), np.tile(wide[:, :2], (200, 1))
    with open(folder / "huge.csv", "wb") as file:
        file.truncate(2**31 + 1)

    def unlinked(d, rows=wide):
        return ebm.fit(ebm.Ising(d, graph=[(0, 1)], tied=True), np.tile(rows, 11)[:, :d])

    def at_zero(function, model, *before, **options):
        return function(model, *before, np.zeros(model.size), **options)

    def command(*arguments):
        return app(list(map(str, arguments)), standalone_mode=False)

    chain = ebm.Ising(2000, graph=[(i, i + 1) for i in range(1999)])
    dense, towns = latent.grid(8, 8, 8), [f"town {number % 65}" for number in range(200)]
    return {
        "A file that is read whole": [("2 GiB", lambda: ebm.read_table(folder / "huge.csv"))],
        "Levels of a column": [
            ("64", lambda: ebm.fit("potts", np.arange(4000).reshape(-1, 2) // 2 % 65)),
            ("32,767", lambda: ebm.Potts([2**15, 2])),
        ],
        "Levels of a covariate": [
            ("64", lambda: ebm.fit("crf", {"a": wide[:, 0], "b": wide[:, 1], "c": towns}, y="c"))
        ],
        "Parameters of a built-in model": [
            ("499,999,500,000 parameters. They need", lambda: ebm.Ising(10**6)),
            ("GB of memory", lambda: ebm.Boltzmann(100, 10)),
        ],
        "Parameters with a whole covariance": [("15,000", lambda: ebm.fit("ising", wide, covariance=True))],
        "Memory of a fit, a covariance, chains or draws": [
            ("GB of memory", lambda: ebm.fit("ising", wide[:, :170], covariance=True)),
            ("GB of memory", lambda: ebm.fit("ising", np.tile(wide[:20], 60))),
            ("GB of memory", lambda: ebm.contacts(["MKLVE" * 100] * 3)),
        ],
        "States that `ml`, or any exact sum, enumerates": [
            ("2^24", lambda: ebm.fit("ising", wide, "ml")),
            ("2^24", lambda: at_zero(ebm.asymptotics, ebm.Ising(25), "pl", method="exact")),
            ("2^24", lambda: ebm.log_partition(model := ebm.Ising(25), model.params, method="exact")),
        ],
        "Members of one listed neighborhood": [
            ("65,536", lambda: ebm.fit("ising", wide, ebm.contrastive(ebm.neighborhoods.hamming_ball(5)))),
            ("65,536", lambda: ebm.fit("ising", wide, ebm.composite([range(17)]))),
        ],
        "Joint states of a row's missing cells": [
            ("0 to 16", lambda: ebm.fit("ising", wide, missing="marginalize", max_missing=17))
        ],
        "Lags": [
            ("10,000", lambda: ebm.fit("ising", long, lags=10_001)),
            ("lags", lambda: ebm.fit("ising", wide[:, :2], lags=101)),
        ],
        "`nodewise` and EBIC on a model that is not dense and pairwise": [
            ("2^22", lambda: ebm.fit(chain, np.tile(wide, 10), "nodewise"))
        ],
        "A lasso path": [
            ("1,000", lambda: ebm.Lasso(penalties=1001)),
            ("1,000", lambda: ebm.Lasso(folds=1001)),
            ("2^27", lambda: ebm.fit("ising", np.tile(wide, 3), ebm.Lasso(penalties=1000))),
        ],
        "Resamples or permutations": [
            ("2^28", lambda: ebm.bootstrap(small, resamples=10**8)),
            ("2^28", lambda: ebm.stability(ebm.fit("ising", wide[:, :3]), resamples=10**8)),
            ("2^28", lambda: ebm.compare_groups("ising", wide[:, :2], wide[:, 2], l2=1, permutations=10**8)),
        ],
        "Counted rows that are written out one by one": [
            (
                "10 million",
                lambda: ebm.compare_groups("ising", wide[:, :2], wide[:, 2], test="permutation", counts=[10**5] * 200),
            )
        ],
        "Counted rows in `stability`": [
            ("billion", lambda: ebm.stability(ebm.fit("ising", wide[:, :3], counts=[10**7] * 200)))
        ],
        "Groups": [("50", lambda: ebm.compare_groups("ising", long, np.arange(len(long)) % 51))],
        "Levels of all the columns in `check_fit`, not counting each column's first": [
            ("2,000", lambda: ebm.check_fit(unlinked(2001)))
        ],
        "An HMM's symbols in `check_fit`": [("141", lambda: ebm.check_fit(latent.fit_hmm([list(range(142))] * 3, 1)))],
        "Variables in a network or heat map": [("500", lambda: ebm.plot.heatmap(unlinked(501)))],
        "Rows in a plot of intervals or centrality": [
            ("400", lambda: ebm.plot.intervals(small, most=401)),
            ("400", lambda: ebm.plot.centrality(unlinked(401))),
        ],
        "A plot of profiles": [
            ("400", lambda: ebm.plot.profiles(latent.fit_classes(np.tile(wide, 3)[:, :401], 1, starts=0)))
        ],
        "Positions in a contact map": [
            (
                "5,000",
                lambda: ebm.plot.contact_map(ebm.contacts({"a/1-5002": "A" + "c" * 5000 + "G", "b": "CU"}, focus="a")),
            )
        ],
        "Cells that `sample` draws": [
            ("2^31", lambda: ebm.sample(small.model, small.params, 2**30 + 1)),
            ("2^31", lambda: ebm.check_fit(small, draws=10**11)),
            ("2^31", lambda: latent.sample(graph := latent.mixture(2, 2), latent.random_tables(graph), 2**30)),
        ],
        "`simulate`": [
            ("2^27", lambda: ebm.simulate(small.model, "pl", small.params, 100, datasets=10**8)),
            ("2,000", lambda: at_zero(ebm.simulate, ebm.Ising(64), "pl", n=100)),
        ],
        "`ebmjax sweep` and `ebmjax verify`": [
            ("1,000", lambda: command("verify", "--model", "ising", "--sites", 1001)),
            ("1,000", lambda: command("sweep", "--model", "ising", "--sites", 1001)),
            ("44,739,242", lambda: command("sweep", "--draws", 10**8)),
        ],
        "`check_derivatives` and `influence`": [
            ("2^27", lambda: at_zero(ebm.check_derivatives, ebm.Ising(200), "pl", x=wide)),
            ("too many states", lambda: at_zero(theory.influence, ebm.Ising(20), "pl")),
        ],
        "`theory.well_specified_form`": [("4,096", lambda: at_zero(theory.well_specified_form, ebm.Ising(13), "pl"))],
        "The bounds of the paper's Theorem 5.1": [("24", lambda: at_zero(ebm.bounds, ebm.Ising(25)))],
        "`stochastic_variance`": [("2^22", lambda: at_zero(theory.stochastic_variance, ebm.Ising(16)))],
        "Latent classes, or an HMM's states": [
            ("256", lambda: latent.fit_classes(wide, 257)),
            ("2^20", lambda: latent.fit_classes(np.tile(wide, 11), 256)),
        ],
        "Random starts of EM": [("100,000", lambda: latent.fit_classes(wide, 2, starts=100_001))],
        "An HMM's sequences": [
            ("1,024", lambda: latent.fit_hmm([list(range(1025))] * 3, 2)),
            ("2^26", lambda: latent.fit_hmm([[0] * 10**5] + [[1]] * 10**4, 2)),
        ],
        "Variables of a ready-made latent graph": [
            ("2^18", lambda: latent.hmm(2, 2, 10**9)),
            ("2^18", lambda: latent.grid(10**5, 2, 2)),
            ("2^18", lambda: latent.grid(300, 2, 2)),
            ("2^18", lambda: latent.mixture(2, 2, leaves=10**9)),
            ("2^18", lambda: ebm.load(ROOT / "tests/fixtures/format1/hmm.ebm").sample(1, 10**8)),
        ],
        "One table of a latent graph": [
            ("2^22", lambda: latent.Graph({"h": 3000, "g": 3000}, {"x": 2}, [("h", "g"), ("g", "x")]))
        ],
        'An undirected latent graph\'s supervised likelihood, `estimator="ml"`': [
            ("2^24", lambda: latent.fit_graph(latent.grid(5, 2, 2), wide[:, :50], estimator="ml"))
        ],
        "The covariance of a `hidden_marginal`": [
            (
                "4,096",
                lambda: latent.hidden_marginal(np.ones((65, 65)), [np.eye(65)[:2]] * 2, "pseudoinverse").covariance,
            )
        ],
        "Exact inference on a latent graph": [
            ("2^20", lambda: latent.fit_graph(dense, wide, moments=False)),
            ("2^27", lambda: latent.marginal(dense, latent.random_tables(dense), ["h1_1", "h8_8"])),
        ],
    }


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
@pytest.mark.slow
def test_past_each_stated_limit_the_refusal_needs_little_memory():
    done = subprocess.run([sys.executable, "-m", __name__], cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert not done.returncode, done.stderr
    outcomes = [json.loads(line) for line in done.stdout.splitlines()]
    assert [outcome for outcome in outcomes if outcome[1] not in outcome[2]] == []
    stated = re.findall(r"(?m)^\| (.+?) \|", (ROOT / "docs" / "limits.md").read_text("utf-8"))[1:]
    assert list(dict.fromkeys(outcome[0] for outcome in outcomes)) == stated


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    with tempfile.TemporaryDirectory() as scratch:
        for matter, calls in attempts(Path(scratch)).items():
            for words, call in calls:
                try:
                    call()
                    message = "accepted"
                except ebm.InputError as error:
                    message = str(error)
                print(json.dumps([matter, words, message]), flush=True)
