"""Labels that are no answer, stray words among scores, and advice on a table's shape."""

import io

import jax.numpy as jnp
import networkx as nx
import numpy as np
import pandas as pd
import pytest

import ebmjax as ebm
from ebmjax.data.labels import means_no_answer
from tests import likert
from tests.tables import build_table


def scale(source, **options):
    return build_table(ebm.read_table(source), most_levels=64, ordered=True, **options)


@pytest.mark.parametrize(
    "label", ["NAP", "Prefer not to say", "(VOL) Don't know", "Don't know / Refused", "[Not asked]", "Does not apply"]
)
def test_labels_that_mean_no_answer(label):
    assert means_no_answer(label, ["Agree", "Disagree", label])


@pytest.mark.parametrize(
    "label", ["Declined", "Never refused", "Neutral / no opinion", "Does not apply at all", "Does not apply", "None"]
)
def test_steps_of_a_scale_that_only_resemble_them(label):
    assert not means_no_answer(label, [label, "Applies fully"])


def test_refused_is_an_answer_beside_accepted_but_not_beside_yes():
    table = build_table(ebm.read_table({"a": ["Accepted", "Refused"] * 3, "b": ["Yes", "Yes", "Refused"] * 2}))
    assert dict(table.coding) == {"a": ("Accepted", "Refused")} and table.n == 6


def test_a_categorical_that_puts_yes_first_is_noted():
    sheet = ebm.read_table(pd.DataFrame({"a": pd.Categorical(["Yes", "No"] * 3, ["Yes", "No"], ordered=True)}))
    assert "levels={'a': ['No', 'Yes']}" in build_table(sheet).notes[0]
    followed = build_table(sheet, levels={"a": ["No", "Yes"]})
    assert followed.x[0, 0] == 1 and not followed.notes


def test_a_stream_reads_no_answers_and_empty_steps_as_memory_does(tmp_path):
    frame = likert.table(200)[list("abc")].replace({"a": {3: 4}}).astype(object)
    frame.loc[[5, 150], "b"] = "Refused"
    frame.to_csv(path := tmp_path / "t.csv", index=False)
    streamed = ebm.fit("ordinal", ebm.stream(path))
    assert streamed.converged and streamed.n == 198 and streamed.coding["a"] == (1, 2, 3, 4)
    np.testing.assert_allclose(streamed.theta, ebm.fit("ordinal", frame.drop([5, 150])).theta, atol=1e-6)


@pytest.mark.parametrize(
    ("cells", "levels"),
    [
        ([1, 2, 4, 5, 6], (1, 2, 3, 4, 5, 6)),
        ([2, 4], (2, 3, 4)),
        ([0.1, 0.2, 0.4], (0.1, 0.2, 0.3, 0.4)),
        ([10, 20, 30], (10, 20, 30)),
        ([-1, 1], (-1, 1)),
        ([1, 2, 5, 20], (1, 2, 5, 20)),
        ([1, 2, 3, 4, 5, 9], (1, 2, 3, 4, 5, 9)),
    ],
)
def test_the_steps_of_a_numeric_scale(cells, levels):
    frame = {"a": np.resize(cells, 60), "b": np.resize([-1, 0, 1, 2, 3, 4], 60)}
    assert scale(frame).coding["a"] == levels


@pytest.mark.parametrize("word", ["oops", "inf", "-inf"])
def test_a_stray_word_among_scores_is_placed(word):
    frame = likert.table(60)[list("abc")].astype(object)
    frame.loc[7, "b"] = word
    text = frame.to_csv(index=False)
    with pytest.raises(ebm.InputError, match=f"'b' holds scores.*'{word}' in 1 row, first at line 9.*na='{word}'"):
        scale(io.StringIO(text))
    assert scale(io.StringIO(text), na=word).n == 59


@pytest.mark.slow
def test_the_advice_on_one_image_works():
    rng = np.random.default_rng(0)
    image = np.kron(rng.integers(0, 2, (5, 20)), np.ones((2, 2), int)) ^ (rng.random((10, 40)) < 0.1)
    options = {"graph": nx.grid_2d_graph(10, 40), "tied": True}
    lattice = ebm.Ising(400, **options)
    for wrong, advice in [(image, "(1, -1)"), (image.ravel(), "(1, -1)"), (image[None], "(len(x), -1)")]:
        with pytest.raises(ebm.InputError) as refusal:
            ebm.fit(lattice, wrong)
        assert f"x.reshape{advice}" in str(refusal.value) and "transpose" not in str(refusal.value)
    with pytest.raises(ebm.InputError, match=r"'tied': True.*own row.$"):
        ebm.fit("ising", image.reshape(1, -1), model_options={"graph": options["graph"]})
    assert ebm.fit("ising", image.reshape(1, -1), model_options=options, covariance=False).converged

    is_observed = np.arange(400) >= 40
    with pytest.raises(ebm.InputError, match=r"on their subgraph, and pass only their cells.$"):
        ebm.fit(ebm.Ising(400, tied=True), np.where(is_observed, image.ravel(), np.nan)[None], missing="marginalize")
    observed = ebm.Ising(360, graph=nx.grid_2d_graph(9, 40), tied=True)
    assert ebm.fit(observed, image.ravel()[None, is_observed], covariance=False).converged


def test_scattered_minus_ones_are_suspected_before_a_rarer_state():
    x = np.random.default_rng(0).choice([-1, 0, 1, 2], (80, 4), p=[0.3, 0.1, 0.3, 0.3])
    with pytest.raises(ebm.InputError, match="If -1 means missing, use na=-1"):
        ebm.fit(ebm.Model(lambda weight, x: weight * x.sum(), 0.0, [3] * 4), x)


@pytest.mark.slow_except("False-3")
@pytest.mark.parametrize("padding", [-1, -100, 3])
@pytest.mark.parametrize("every_state_occurs", [True, False])
def test_the_advice_on_padded_labels_works(padding, every_state_occurs):
    rng = np.random.default_rng(0)
    x = rng.choice(3, (80, 4), p=[0.2, 0.5, 0.3])
    if not every_state_occurs:  # The padding could then pass for a state.
        x[:, 2:] = x[:, 2:].clip(max=1)
    mask = np.arange(4) < rng.integers(2, 5, (80, 1))

    def energy(params, x, mask):
        return -jnp.sum(jnp.append(0, params)[x.astype(int)] * mask)

    model = ebm.Model(energy, np.zeros(2), [3] * 4, conditional=True, derive=False)
    padded = pd.DataFrame(np.where(mask, x, padding))
    if padding != -1:
        with pytest.raises(ebm.InputError, match=f"padded with {padding}.*If it is padding, use na="):
            ebm.fit(model, padded, y=mask)
    counts = np.bincount(x[mask])
    for fit in (
        ebm.fit(model, x * mask, y=mask),
        ebm.fit(model, padded, y=mask, na=None if padding == -1 else padding),
    ):
        np.testing.assert_allclose(fit.theta, np.log(counts[1:] / counts[0]), atol=1e-6)
