"""The programs lower for accelerators, and call nothing on the host."""

from functools import partial

import jax
import numpy as np
import pytest

import ebmjax as ebm
from ebmjax.engine.minimise import Stage, minimise
from ebmjax.engine.solvers import NAMED_SOLVERS
from ebmjax.estimators.estimator import NAMED
from ebmjax.runtime.precision import precision
from ebmjax.theory.sweeps.exact import ExactProgram
from tests import oracle


def minimum_by(name, objective, theta, scale, basis):
    return minimise(objective, theta, (Stage(NAMED_SOLVERS[name](1e-3, scale), 5),), lambda _: basis).theta


@pytest.mark.slow_except("tpu-float32")
@pytest.mark.parametrize(("platform", "dtype"), [("cuda", "float64"), ("cuda", "float32"), ("tpu", "float32")])
def test_lowering(platform, dtype):
    x = oracle.draw_ising(3, 200)
    problem = ebm.fit("ising", x, dtype=dtype).recipe.problem
    with precision(problem.dtype):
        model, theta = problem.model, problem.cast(problem.theta)
        objective = problem.objective(NAMED["pl"])
        batch = (
            (objective.m,),
            objective.rows.data._replace(x=oracle.states([2] * 3)),
            np.ones(1, dtype),
            np.arange(len(theta)),
            theta[None],
        )
        programs = [
            (lambda t, x: ebm.criterion(model, "rm", model.unflatten(t), x), (theta, x)),
            (lambda t, x: ebm.sandwich(model, "pl", model.unflatten(t), x), (theta, x)),
            *(
                (partial(minimum_by, name), (objective, theta, problem.scale, problem.basis(theta)))
                for name in NAMED_SOLVERS
            ),
            (ExactProgram(keep_matrices=True), batch),
        ]
        for function, arguments in programs:
            leaves, tree = jax.tree.flatten(arguments)
            flat = jax.jit(lambda *leaves, f=function, tree=tree: jax.tree.leaves(f(*tree.unflatten(leaves))))
            text = jax.export.export(flat, platforms=[platform])(*leaves).mlir_module()
            assert ("f64" in text) == (dtype == "float64")
            assert "callback" not in text
            assert all("HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line)
