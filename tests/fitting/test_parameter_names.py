import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax.results.parameter_names import carried_over, places
from tests import oracle

FRAME = pd.DataFrame(oracle.draw_ising(4, 400, spread=1), columns=["t:1", "t:2", "u:1", "u:2"])
REORDERED = FRAME[["u:2", "t:2", "u:1", "t:1"]]


@pytest.mark.parametrize(("model", "options"), [("ising", None), ("potts", None), ("boltzmann", {"order": 3})])
def test_an_earlier_fit_is_matched_by_sites(model, options):
    earlier = ebm.fit(model, FRAME, model_options=options, l2=1)
    later = ebm.fit(model, REORDERED, model_options=options, l2=1)
    assert carried_over(later.model, earlier) == pytest.approx(later.theta, abs=1e-6)
    held = ebm.fit(model, REORDERED, model_options=options, l2=1, init=earlier, fixed=later.names[1:])
    assert held.theta == pytest.approx(later.theta, abs=1e-6)


def test_a_pair_may_be_named_in_either_order():
    model = ebm.Ising(list(FRAME))
    assert model.names[places(model, "u:2:t:1", "fixed")] == ("t:1:u:2",)
    with pytest.raises(ebm.InputError, match="no parameter"):
        places(model, "2:u:1:t", "fixed")


def test_a_name_that_two_parameters_have_is_refused():
    with pytest.raises(ebm.InputError, match="'a:b:c' is ambiguous"):
        places(ebm.Ising(["a:b", "c", "a:b:c"]), "a:b:c", "fixed")


def test_a_column_named_fields(cli, tmp_path):
    frame = FRAME.set_axis(["a", "fields", "c", "d"], axis=1)
    with pytest.raises(ebm.InputError, match=r"ambiguous.*'\(fields\)'.*'fields\.\*'"):
        ebm.fit("ising", frame, fixed={"fields": 0.5})
    assert np.flatnonzero(ebm.fit("ising", frame, fixed={"(fields)": 0.5}).fixed).tolist() == [1]
    assert np.flatnonzero(ebm.fit("ising", frame, fixed={"fields.*": 0.5}).fixed).tolist() == [0, 1, 2, 3]

    fit = ebm.fit("ising", frame)
    with pytest.raises(ebm.InputError, match="ambiguous"):
        ebm.wald(fit, "fields")
    assert ebm.contrasts(fit, "(fields)").theta == pytest.approx(fit.theta[1:2])
    assert ebm.contrasts(fit, "fields.*").theta == pytest.approx(fit.theta[:4])
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert "l2 = 2 on all 4 fields" in cli("fit", tmp_path / "t.csv", "--l2-fields", 2).err
