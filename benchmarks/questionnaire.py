"""A study of bfi's Likert items, in new processes."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from .common import interleaved, report, shared_data

CHECKOUT = Path(__file__).parent.parent


def measured(code, *arguments):
    """The arrays that the code saves, when it is run on bfi in a new process."""
    with tempfile.TemporaryDirectory() as folder:
        out, table = Path(folder, "out.npz"), shared_data("bfi.csv").resolve()
        command = [sys.executable, "-c", _READING + code, table, out, *map(str, arguments)]
        subprocess.run(command, check=True, cwd=CHECKOUT)
        with np.load(out) as saved:
            return dict(saved)


_READING = """
import sys, time
import numpy as np, pandas as pd
import ebmjax as ebm
from benchmarks.common import peak_gb

table = pd.read_csv(sys.argv[1])
items, clock = table.iloc[:, :25], [time.perf_counter()]

def timed(result):
    clock.append(time.perf_counter())
    return result
"""

_RESAMPLES = """
for _ in range(2):
    fit = timed(ebm.fit("ordinal", items.dropna(), ebm.Lasso("nodewise"), progress=False))
draws = timed(ebm.bootstrap(fit, resamples=int(sys.argv[3]), progress=False)).draws
first, warm, resampling = np.diff(clock)
np.savez(sys.argv[2], first=first, warm=warm, each=resampling / len(draws))
"""

_STUDY = """
resamples, subsamples, permutations = map(int, sys.argv[3:])
lasso, quiet = ebm.Lasso("nodewise"), {"progress": False}
fit = timed(ebm.fit("ordinal", items, lasso, **quiet))
draws = timed(ebm.bootstrap(fit, resamples=resamples, **quiet))
stability = timed(ebm.stability(fit, resamples=subsamples, **quiet))
timed(ebm.compare_groups("ordinal", items, table["gender"], estimator=lasso, permutations=permutations, **quiet))
np.savez(sys.argv[2], seconds=np.diff(clock), peak=peak_gb(), failed=draws.failed)
"""

_PARTIAL = """
for _ in range(4):
    timed(ebm.fit("ordinal", items, missing=sys.argv[3], progress=False))
np.savez(sys.argv[2], seconds=np.diff(clock))
"""


def likert(resamples=9):
    """A network of the items by a nodewise lasso, and a few resamples of it, in a new process."""
    ours = measured(_RESAMPLES, resamples)
    report("the fit with compilation, seconds", ours["first"])
    report("the fit, warm, seconds", ours["warm"])
    report("a resample, seconds", ours["each"])


def likert_study():
    """A selected network, 1,000 resamples, 800 subsamples and 1,000 permutations of gender, in one new process."""
    ours = measured(_STUDY, 1000, 100, 1000)
    parts = zip(["fit", "bootstrap", "stability", "comparison"], ours["seconds"], strict=True)
    detail = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in parts) + f"; {ours['failed']} resamples failed"
    report("the whole study, minutes", ours["seconds"].sum() / 60, most=30, detail=detail)
    report("its peak memory, GB", ours["peak"], most=3)


def partial_rows():
    dropping, summing = (measured(_PARTIAL, missing)["seconds"] for missing in ("drop", "marginalize"))
    for name, pick in [("first call", lambda seconds: seconds[0]), ("warm", lambda seconds: np.median(seconds[1:]))]:
        detail = f"{pick(summing):.1f} s against {pick(dropping):.1f} s"
        report(f"marginalize over drop, {name}", pick(summing) / pick(dropping), most=4, detail=detail)

    command = [sys.executable, "-m", "ebmjax", "fit", shared_data("bfi.csv"), "--model=ordinal", "--columns=A1..O5"]
    options = {"check": True, "capture_output": True, "env": os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}}
    dropping, summing = interleaved(
        1,
        lambda: subprocess.run(command, **options),
        lambda: subprocess.run([*command, "--missing=marginalize"], **options),
    )
    detail = f"{summing:.1f} s against {dropping:.1f} s"
    report("the same as whole commands, with their errors and no cache", summing / dropping, most=4, detail=detail)
