"""A fitted hidden Markov model."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ...data.identifiers import identifying_columns
from ...data.sequences import FittedReading, SequenceCells, read_cells
from ...data.spec import TableSpec
from ...errors import plural
from ...fitting.result.prediction import decode
from ...io.files import read_sequences
from ...results.estimates import Section
from ...runtime.host import Seed, on_host
from ...runtime.progress import with_progress
from ...sampling.draws import check_draws
from ...sampling.query import check_counts
from ..em.likelihoods import ChainLikelihood, hidden_states
from ..em.parameters import parameters
from ..graphs.builders import hmm
from ..graphs.distribution import sample
from .classification import Classified

if TYPE_CHECKING:
    import pandas as pd


class HMMFit(Classified):
    """A fitted hidden Markov model, with its states from the most visited to the least.

    Attributes:
        initial, transition, emission: P(first state) [k], P(next | state) [k, k] and P(symbol | state) [k, symbols].
        symbols: the labels, in the order of the emission's columns.
    """

    _kind = "hmm"
    _row_noun = "sequence"
    _state_noun = "state"
    _likelihood = ChainLikelihood

    @cached_property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        states = range(self._k)
        initial = [f"first={state}" for state in states]
        transitions = [f"next={following}|state={state}" for state in states for following in states]
        emissions = [f"symbol={symbol}|state={state}" for state in states for symbol in self.symbols]
        return *initial, *transitions, *emissions

    def _title(self) -> str:
        return f"Hidden Markov model with {plural(len(self.initial), 'state')}"

    initial = property(lambda self: self.tables["h1"])
    transition = property(lambda self: self.tables["h2"])
    emission = property(lambda self: self.tables["x1"])
    symbols = property(lambda self: self.coding["symbol"])

    def transition_table(self, *, se: bool = False) -> "pd.DataFrame":
        """P(next state | state), with a row for each state and a column for each next state.

        With `se`, the table holds the standard errors instead.
        """
        frame = self._frame_at(se, parameters(self.graph).index["h2"], self.titles, self.titles)
        return frame.rename_axis(index="from", columns="to")

    def profile_table(self, *, se: bool = False) -> "pd.DataFrame":
        """P(symbol | state), with a row for each symbol and a column for each state.

        With `se`, the table holds the standard errors instead.
        """
        frame = self._frame_at(se, parameters(self.graph).index["x1"].T, list(self.symbols), self.titles)
        return frame.rename_axis(index="symbol")

    def _sections(self) -> Iterator[Section]:
        index = parameters(self.graph).index
        origins = [f"from {title}" for title in self.titles]
        places = np.vstack([index["h1"], index["h2"]])
        yield Section("The first state and the transitions", places, labels=(["first", *origins], self.titles))
        yield Section("Each state's symbols", index["x1"].T, labels=(list(map(str, self.symbols)), self.titles))

    def posterior_table(self, data: Any) -> "pd.DataFrame":
        """A row for each step: its `state` on the most probable path, the posteriors `p0`, `p1`…, and its id and time.

        A long table, which already has a row for each step, keeps its rows and their order. Other data get the columns
        `sequence` and `step`, which count from 1.
        """
        import pandas as pd

        cells = sequence_cells(self, data)
        path = self.predict(data)
        posteriors = self.posteriors(data)
        labels: dict[str, Any] = {}
        if cells.steps is None:
            sequence, position = np.nonzero(path >= 0)
            rows = sequence
            index = None
            labels = {"sequence": sequence + 1, "step": position + 1}
        else:
            _, rows, sequence, position = cells.steps
            index = rows if cells.sheet.index is None else cells.sheet.index[rows]
        frame = pd.DataFrame(posteriors[sequence, position], index, [f"p{number}" for number in range(self._k)])
        states = path[sequence, position]
        frame.insert(0, "state", pd.array(np.where(states < 0, np.nan, states), "Int64"))
        labels |= {name: np.array(column, object)[rows] for name, column in row_identifiers(cells).items()}
        for name, values in labels.items():
            frame.insert(frame.shape[1], f"{name}_" if name in frame else name, values)
        return frame

    def encode(self, data: Any) -> np.ndarray:
        """Sequences as this fit's symbol numbers, [N, longest], and −1 where missing or ended."""
        return sequence_cells(self, data).states(self.coding)

    @with_progress
    def posteriors(self, data: Any) -> np.ndarray:
        """P(state | the whole sequence), [N, longest, k], and NaN after a sequence's last observed step."""
        x = self.encode(data)
        return np.where(_is_within_sequence(x)[..., None], self._infer(hidden_states, x, maximise=False), np.nan)

    @with_progress
    def predict(self, data: Any) -> np.ndarray:
        """Each sequence's most probable path, [N, longest], and −1 after its last observed step."""
        return decoded_paths(self, self.encode(data))

    @on_host()
    def sample(self, n: int, length: int, *, seed: Seed = 0) -> "pd.DataFrame":
        """n sequences drawn from the fitted model, as labels, one in each row."""
        check_counts(n=n, length=length)
        graph = hmm(len(self.initial), len(self.symbols), length)
        check_draws(int(n), 2 * int(length))
        states = sample(graph, {key: table for key, table in self.tables.items() if key in graph.scopes}, n, seed=seed)
        return decode(dict.fromkeys(states, self.symbols), states.to_numpy())


def decoded_paths(fit: HMMFit, x: np.ndarray) -> np.ndarray:
    """The most probable hidden states of the coded sequences x, and −1 past their ends."""
    indicators = fit._infer(hidden_states, x, maximise=True)
    return np.where(_is_within_sequence(x), indicators.argmax(axis=2), -1)


def _is_within_sequence(x: np.ndarray) -> np.ndarray:
    """True for each step up to its sequence's last observed one."""
    return np.maximum.accumulate(x[:, ::-1] >= 0, axis=1)[:, ::-1]


def sequence_cells(fit: HMMFit, data: Any) -> SequenceCells:
    """New sequences, read with the layout and the missing-value codes of the table that was fitted."""
    layout = (fit._settings.get(name, ()) for name in FittedReading._fields[1:])
    fitted = FittedReading(fit.symbols, *layout)
    return read_cells(read_sequences(data), TableSpec(na=fit._settings["na"]), fitted)


def row_identifiers(cells: SequenceCells) -> dict[str, list[str | None]]:
    """The columns of a table that say which sequence, and in a long table which step, each of its rows is."""
    if cells.steps is not None:
        return identifying_columns(cells.sheet, cells.sheet.names, cells.steps.layout[:2])
    steps = set(cells.sheet.names) - set(cells.reading.get("left_out", ()))
    return identifying_columns(cells.sheet, steps, ())
