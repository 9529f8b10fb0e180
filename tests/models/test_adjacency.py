"""`graph=` reads an adjacency matrix as the same graph as its list of edges."""

import jax.numpy as jnp
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from jax.experimental.sparse import BCOO, BCSR
from scipy import sparse

import ebmjax as ebm

NAMES = list("abcd")
EDGES = [[0, 1], [1, 3]]
A = nx.to_numpy_array(nx.Graph({0: [1], 1: [3], 2: []}), nodelist=range(4))
FRAME = pd.DataFrame(A, NAMES, NAMES)


def edges_of(sites, graph):
    return ebm.Ising(sites, graph=graph).definition.places.graph.tolist()


MATRICES = {
    "floats": lambda: A,
    "booleans": lambda: A > 0,
    "lists": lambda: A.astype(int).tolist(),
    "JAX": lambda: jnp.asarray(A),
    "csr_array": lambda: sparse.csr_array(A),
    "lil_matrix": lambda: sparse.lil_matrix(A),
    "stored zeros": lambda: sparse.coo_array((A.ravel(), tuple(np.indices(A.shape).reshape(2, -1)))),
    "padded BCOO": lambda: BCOO.fromdense(A, nse=6),
    "BCSR": lambda: BCSR.fromdense(A),
    "shuffled labels": lambda: FRAME.loc[list("dbca"), list("cabd")],
    "named columns only": lambda: FRAME.loc[list("cabd"), list("cabd")].reset_index(drop=True),
    "no labels": lambda: pd.DataFrame(A),
}


@pytest.mark.parametrize("matrix", MATRICES)
def test_every_kind_of_matrix_gives_its_edges(matrix):
    assert edges_of(NAMES, MATRICES[matrix]()) == EDGES


def test_everything_that_takes_a_graph_takes_a_matrix():
    for make in (
        lambda graph: ebm.Potts([3] * 4, graph=graph),
        lambda graph: ebm.Ordinal([3] * 4, graph=graph),
        lambda graph: ebm.CRF(4, 2, graph=graph),
    ):
        assert make(sparse.csr_array(A)).names == make(EDGES).names
    assert ebm.neighborhoods.pairs(A) == ebm.neighborhoods.pairs(FRAME, NAMES) == ebm.neighborhoods.pairs(EDGES)


def test_an_array_goes_by_position_and_a_frame_by_label():
    assert edges_of(list("3210"), A) == EDGES
    assert edges_of(NAMES[::-1], FRAME) == [[0, 2], [2, 3]]
    grid = nx.grid_2d_graph(2, 3)
    assert edges_of(6, nx.to_pandas_adjacency(grid)) == edges_of(6, grid)


def test_two_columns_are_pairs_unless_they_are_the_matrix_of_two_sites():
    assert edges_of(3, np.array([[0, 1], [1, 2]])) == [[0, 1], [1, 2]]
    assert edges_of(3, np.array([[0, 2], [2, 0]])) == [[0, 2]]
    assert edges_of(3, np.array([[0, 1], [1, 0]])) == edges_of(2, np.array([[0, 1], [1, 0]])) == [[0, 1]]
    assert edges_of(2, np.array([[0, 0.5], [0.5, 0]])) == edges_of(2, ~np.eye(2, dtype=bool)) == [[0, 1]]
    assert edges_of(2, np.zeros((2, 2), int)) == []
    assert edges_of(NAMES, pd.DataFrame({"from": ["a", "b"], "to": ["b", "d"]})) == EDGES


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.triu(A), r"not symmetric: it has an edge at \[0, 1\], and 0 at \[1, 0\]"),
        (FRAME.where(np.tri(4) > 0, 0), r"edge at \['b', 'a'\]"),
        (sparse.csr_array(A + np.eye(4)), "joins 0 to itself"),
        (A[:3, :3], "is 3 × 3, but there are 4 sites"),
        (np.array([[0, 1, 2], [1, 2, 3]]), r"shape \(2, 3\)"),
        (np.where(A, 1, np.nan), r"has nan at \[0, 0\]"),
        (FRAME.set_axis(list("abcz")), "Label both"),
        (pd.DataFrame(A, list("abcz"), list("abcz")), "nodes 'z' are not sites"),
        (np.where(A, "yes", "no"), "must hold numbers"),
    ],
)
def test_a_matrix_that_is_no_undirected_graph_of_the_sites_is_refused(matrix, message):
    with pytest.raises(ebm.InputError, match=message):
        ebm.Ising(NAMES, graph=matrix)


def test_the_remedy_for_a_directed_matrix_works_and_weights_are_not_dropped_silently():
    for directed in (np.triu(A), sparse.csr_array(np.triu(A)), FRAME.where(np.tri(4) > 0, 0)):
        assert edges_of(NAMES, (directed != 0) + (directed != 0).T) == EDGES
    with pytest.warns(ebm.FitWarning, match="weights, which are ignored"):
        assert edges_of(4, A * np.arange(1, 5)) == EDGES


def test_a_fit_by_name_follows_the_labels_and_is_saved_with_its_graph(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (200, 4)), columns=list("dcba"))
    fit = ebm.fit("ising", table, model_options={"graph": FRAME})
    fit.save(tmp_path / "fit.npz")
    loaded = ebm.load(tmp_path / "fit.npz")
    assert loaded.names == fit.names == ("d", "c", "b", "a", "d:b", "b:a")
    np.testing.assert_array_equal(loaded.theta, fit.theta)
