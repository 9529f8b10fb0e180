"""The programs lower for accelerators, and call nothing on the host."""

import jax
import numpy as np
import pytest

import ebmjax as ebm
from ebmjax.engine import driver
from ebmjax.engine.solvers.smooth import LBFGS, Newton
from ebmjax.estimators.estimator import NAMED
from ebmjax.runtime.precision import precision
from ebmjax.theory import sweep_batch
from tests import oracle


@pytest.mark.parametrize(("platform", "dtype"), [("cuda", "float64"), ("cuda", "float32"), ("tpu", "float32")])
def test_lowering(platform, dtype):
    x = oracle.draw_ising(3, 200)
    problem = ebm.fit("ising", x, dtype=dtype)._recipe.problem
    with precision(problem.dtype):
        model, theta = problem.model, problem.cast(problem.theta)
        objective = problem.objective(NAMED["pl"])
        limits = (problem.cast(1e-3), problem.scale, problem.cast(1e-3))
        batch = (
            (objective.m,),
            objective.rows.data._replace(x=oracle.states([2] * 3)),
            np.ones((1, 8), dtype),
            np.arange(len(theta)),
            theta[None],
        )
        programs = [
            (lambda t, x: ebm.criterion(model, "rm", model.unflatten(t), x), (theta, x)),
            (lambda t, x: ebm.sandwich(model, "pl", model.unflatten(t), x), (theta, x)),
            *(
                (driver._advance, (s, objective, s.init(theta), 5))
                for s in (Newton(*limits), LBFGS(*limits, problem.basis(theta)))
            ),
            (sweep_batch._evaluate, batch),
            (sweep_batch._unrolled, batch),
        ]
        for function, arguments in programs:
            leaves, tree = jax.tree.flatten(arguments)
            flat = jax.jit(lambda *leaves, f=function, tree=tree: jax.tree.leaves(f(*tree.unflatten(leaves))))
            text = jax.export.export(flat, platforms=[platform])(*leaves).mlir_module()
            assert ("f64" in text) == (dtype == "float64")
            assert "callback" not in text
            assert all("HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line)
