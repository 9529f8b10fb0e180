"""Run each benchmark in a process of its own, so that memory and compilation are counted separately."""

import importlib
import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version

BENCHMARKS = {
    "fit": "speed",
    "multilinear": "speed",
    "errors": "speed",
    "process": "speed",
    **dict.fromkeys(["mapped", "implicit", "component_weights"], "pure"),
    "coverage": "coverage",
    "calibration": "calibration",
    "baseline": "baseline",
    **dict.fromkeys(["crf", "lattice", "spikes", "non_local", "rbm", "neural"], "models"),
    **dict.fromkeys(["designs", "groups", "selection", "bootstrap", "reselection"], "study"),
    **dict.fromkeys(["likert", "likert_study", "partial_rows"], "questionnaire"),
    **dict.fromkeys(["protein", "plmc", "dhfr", "contrast", "streaming"], "scale"),
    **dict.fromkeys(["columns300", "columns500", "reweighting"], "scale"),
    **dict.fromkeys(["rna", "chorismate", "mutants", "adabmdca", "sweeps"], "generative"),
    "device": "accelerator",
    **dict.fromkeys(["image_coverage", "masked_coverage", "network_coverage", "large_image"], "images"),
    **dict.fromkeys(["karate", "likelihood_coverage"], "one_network"),
    **dict.fromkeys(["structure", "own_ising", "blocks"], "structure"),
    **dict.fromkeys(["perceptron", "wide_perceptron", "convolution", "sampled_components"], "changes"),
    **dict.fromkeys(["sparse_map", "large_sparse_map"], "sparse_maps"),
    **dict.fromkeys(["large_network", "long_row"], "long_rows"),
    **dict.fromkeys(["density", "sml_step"], "density"),
    "elimination": "elimination",
    "kernels": "kernels",
    **dict.fromkeys(["bounds_coverage", "neural_annealing"], "bounds"),
    **dict.fromkeys(["sweep", "simulate", "many_models", "simulated_procedures", "exact"], "laboratory"),
    **dict.fromkeys(["viterbi", "exact_lattice"], "queries"),
    **dict.fromkeys(["chain_crf", "large_chain_crf"], "chain_crf"),
    **dict.fromkeys(["grid", "hmm", "classes", "starts", "ragged"], "latent_speed"),
    **dict.fromkeys(["moments", "restarts", "rank", "composite"], "latent_accuracy"),
}

names = sys.argv[1:] or list(BENCHMARKS)
if unknown := set(names) - set(BENCHMARKS):
    sys.exit(f"Unknown benchmarks {sorted(unknown)}. The choices are: {', '.join(BENCHMARKS)}.")
if len(names) == 1:
    getattr(importlib.import_module(f"benchmarks.{BENCHMARKS[names[0]]}"), names[0])()
else:
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, JAX {version('jax')}")
    failed = []
    for name in names:
        print(f"\n{name}", flush=True)
        start = time.perf_counter()
        if subprocess.run([sys.executable, "-m", "benchmarks", name]).returncode:
            failed.append(name)
        print(f"       ({time.perf_counter() - start:.0f} s)", flush=True)
    sys.exit(f"These did not run to their end: {', '.join(failed)}." if failed else 0)
