import numpy as np
import pytest

import ebmjax as ebm
from ebmjax.sampling.observed import observed_log_sums


def test_a_clamp_that_an_infinite_parameter_forbids_has_no_answer():
    model = ebm.Ising(3)
    theta = [0, 0, 0, -np.inf, 0, 0]  # the first two sites are never both 1
    clamps = np.array([[1, -1, -1], [1, 1, -1]])
    np.testing.assert_allclose(ebm.marginals(model, theta, clamp=clamps[0])[:, 1], [1, 0, 0.5])
    for function in (ebm.marginals, ebm.most_probable, ebm.sample):
        with pytest.raises(ebm.InputError, match="forbids the states of clamp in row 2"):
            function(model, theta, clamp=clamps)
    np.testing.assert_allclose(observed_log_sums(model, theta, clamps, None), [np.log(2), -np.inf])
