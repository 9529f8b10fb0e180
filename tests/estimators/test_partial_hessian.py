import jax
import numpy as np
import pytest

import ebmjax as ebm
from ebmjax.engine.objective import autodiff_hessian, total_hessian
from tests import likert


def with_gaps(rows):
    table = likert.table(rows).assign(b=lambda own: own.b.clip(upper=3), d=np.arange(rows) % 2)
    items = table[list("abcd")]
    return table.assign(**items.mask(np.random.default_rng(0).random(items.shape) < 0.15))


@pytest.mark.parametrize(("model", "y"), [("ordinal", ["age"]), pytest.param("potts", None, marks=pytest.mark.slow)])
def test_site_blocks_give_the_hessian_of_rows_that_lack_cells(model, y, x64):
    fit = ebm.fit(model, with_gaps(60), columns=list("abcd"), y=y, missing="marginalize", l2=1)
    objective, theta = fit.errors.sandwich.fitted.objective, np.random.default_rng(0).normal(size=len(fit.theta))
    ours, plain = (jax.jit(own)(objective.m, theta, objective.rows) for own in (total_hessian, autodiff_hessian))
    np.testing.assert_allclose(ours, plain, atol=1e-10)


@pytest.mark.slow
def test_a_start_from_the_filled_table_leads_to_newtons_estimate(set_limits):
    options = {"columns": list("abcd"), "missing": "marginalize", "fixed": {"a:d": 0.1}}
    newton = ebm.fit("ordinal", with_gaps(300), **options)
    set_limits(cheap_hessian_work=0)
    quick = ebm.fit("ordinal", with_gaps(300), **options)
    assert (newton.settings["optimizer"], quick.settings["optimizer"]) == ("newton", "lbfgs") and quick.steps < 20
    np.testing.assert_allclose([quick.theta, quick.se], [newton.theta, newton.se], atol=1e-6)
