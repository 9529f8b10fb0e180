"""Checkpoints. A fit is a fixed sequence of loops, and its file holds the state that each loop has reached.

When the fit is run again, it passes through its finished loops at once and continues in the last one. So it ends at the
same numbers as an uninterrupted fit.
"""

import hashlib
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

import jax
import numpy as np

from ..engine.loops import HostLoop
from ..engine.objective import total
from ..engine.rows import Rows
from ..errors import InputError
from ..estimators.estimator import NAMED
from ..estimators.row_function import Criterion
from ..io.container import damage_reported, read_container, write_container
from ..io.writing import PathLike, check_writable
from ..keywords import Keyword
from ..runtime.devices import Processes
from ..runtime.precision import precision
from ..runtime.programs import program
from ..runtime.progress import Progress
from ..version import __version__
from .recipe import Recipe

# Saves are at least this many seconds apart, and at least this many times as far apart as the last save took.
_SAVE_INTERVAL = 1.0
_INTERVAL_PER_SAVE_TIME = 20
_HASHED_CELLS = 2**22  # the cells of an array that are hashed at a time, since it may be memory-mapped
_PROBED_ROWS = 16
# Raise this whenever the arrays in a solver's state change, so that an older checkpoint is refused and not misread.
_STATE_LAYOUT = 4

_total = program(total)


@contextmanager
def host_loop(recipe: Recipe, checkpoint: PathLike | None, progress: bool | None) -> Iterator[HostLoop]:
    """The loop for a call of `fit`, with its `checkpoint` file and its display of `progress`.

    Among several processes, this checks that all have the same fit, and only the first shows progress.
    """
    processes = Processes.of(recipe.problem.mesh)
    with processes.watched(), ExitStack() as stack:
        must_agree = processes.size > 1 and not recipe.problem.is_streamed
        if must_agree and len(set(processes.gather(_digest(recipe)))) > 1:
            raise InputError(
                "The processes have different tables or settings. If each has its own rows, pass "
                f"stream(rows, own=True). For a separate fit in each, pass {Keyword('devices', 1)}."
            )
        file = None if checkpoint is None else stack.enter_context(CheckpointFile(checkpoint, recipe))
        display = stack.enter_context(Progress(progress if processes.rank == 0 else False))
        yield HostLoop(display) if file is None else HostLoop(display, file)


def _digest(recipe: Recipe) -> str:
    """A hash of this process's rows, and of every setting that changes the solver's path."""
    problem = recipe.problem
    options = recipe.options
    table = problem.table
    fields = vars(recipe.procedure)
    scalar_fields = {name: value for name, value in fields.items() if isinstance(value, int | float | str)}
    procedure = (recipe.procedure.traits.settings, scalar_fields)
    optimizer = options.optimizer
    if options.stochastic:  # An optimiser with a mask or labels takes only the model's own pytree.
        params = problem.model.definition.layout.unflatten(np.zeros(problem.model.size, np.float32), static=False)
        optimizer = optimizer_text(optimizer, params)
    solver = (optimizer, options.tol, options.covariance, options.batch_size, options.components, options.seed)
    digest = hashlib.sha256()
    release = (__version__, _STATE_LAYOUT)
    digest.update(repr((release, procedure, solver, problem.dtype, problem.model.sizes, table.ignoring)).encode())

    tables = [table] if problem.validation is None else [table, problem.validation]
    rows = [values for each in tables for values in (each.x, each.y, each.counts, each.weights)]
    # The design decides a lasso's folds.
    design = (table.dependence.clusters, table.dependence.strata, table.dependence.lags)
    parameters = (problem.theta, problem.free, *problem.l2, problem.l1)
    for values in (*rows, *design, *parameters):
        if values is None:
            continue
        array = np.atleast_1d(values)
        length = max(_HASHED_CELLS // array[:1].size, 1)
        for start in range(0, len(array), length):
            digest.update(np.ascontiguousarray(array[start : start + length]).data)
    return digest.hexdigest()


def optimizer_text(optimizer: Any, params: Any = 1.0) -> str:
    """The traced program of an optax optimiser, as text. It holds the rates and schedules, so it tells two apart."""
    import optax

    def update(x: Any) -> Any:
        extras = {"value": np.float32(1), "grad": x, "value_fn": lambda x: jax.tree.leaves(x)[0].sum()}
        return optax.with_extra_args_support(optimizer).update(x, optimizer.init(x), x, **extras)

    traced = jax.make_jaxpr(update)(params)
    return re.sub(r"0x[0-9a-f]+", "", f"{traced}{traced.consts}")  # Memory addresses differ from run to run.


def _probe_value(recipe: Recipe) -> float:
    """The criterion of a few rows at seeded random parameters, which tells one energy or transfer from another."""
    problem = recipe.problem
    rows: Rows = jax.tree.map(lambda array: array[:_PROBED_ROWS], problem.rows.sample)
    theta = problem.cast(problem.theta + np.random.default_rng(0).normal(0, 0.1, problem.model.size))
    with precision(problem.dtype):
        estimator = recipe.procedure.traits.estimator or NAMED["pl"]
        return float(_total(Criterion(problem.model, estimator), theta, rows))


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _restored(saved: Any, like: Any) -> Any:
    """A saved array as the kind of leaf that it was: a random key, a Python integer or an array."""
    if _is_key(like):
        return jax.random.wrap_key_data(saved)
    return saved.item() if type(like) is int and not saved.ndim else saved


class CheckpointFile:
    """A `Checkpoint` that is saved from time to time, and on leaving its `with` block.

    Among several processes, all read the file and the first writes it.

    Attributes:
        was_resumed: whether the file held the states of an earlier run.
    """

    def __init__(self, path: PathLike, recipe: Recipe) -> None:
        self._path = path
        self._processes = Processes.of(recipe.problem.mesh)
        self._digests = self._processes.gather(_digest(recipe))
        self._probe_value = _probe_value(recipe)
        self._loops: list[list[Any]] = []  # the leaves of each loop's state
        self._current_loop = -1
        self._next_save = 0.0
        self._has_unsaved_state = False
        if len(set(self._processes.each(self._read))) > 1:
            raise InputError(f"The processes see different files at {str(path)!r}. Put it where all can read it.")
        self.was_resumed = bool(self._loops)

    def _read(self) -> float | None:
        """Load the file's states. Gives the time at which it was saved, or None if there is no file."""
        check_writable(self._path)
        path = os.path.expanduser(self._path)
        if not os.path.exists(path) or not os.path.getsize(path):
            return None
        remedy = "It was left as it is. Delete it, or choose another path."
        try:
            saved = read_container(path, kinds=["checkpoint"])
        except InputError:
            raise InputError(f"{path!r} exists, and is not a complete checkpoint. {remedy}") from None
        with damage_reported(path):
            has_same_criterion = np.isclose(saved.arrays["value"], self._probe_value, 1e-5, equal_nan=True)
            if saved.meta["digest"] != self._digests or not has_same_criterion:
                raise InputError(
                    f"{path!r} is the checkpoint of another fit: the table, model, settings, release or processes "
                    f"differ. {remedy}"
                )
            self._loops = [
                [saved.arrays[f"{loop}_{leaf}"] for leaf in range(leaf_count)]
                for loop, leaf_count in enumerate(saved.meta["leaves"])
            ]
            return float(saved.meta["time"])

    def resumed(self, state: Any) -> Any:
        self._current_loop += 1
        if self._current_loop == len(self._loops):
            self._loops.append([])
        saved = self._loops[self._current_loop]
        leaves, structure = jax.tree.flatten(state)
        if len(saved) != len(leaves):
            return state
        return jax.tree.unflatten(structure, map(_restored, saved, leaves))

    def keep(self, state: Any) -> None:
        leaves = [jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in jax.tree.leaves(state)]
        # Any later loops began from an earlier state of this one, as when max_steps has been raised. They are dropped.
        self._loops[self._current_loop :] = [leaves]
        self._has_unsaved_state = self._processes.rank == 0
        if time.monotonic() >= self._next_save:
            self._save()

    def _save(self) -> None:
        if not self._has_unsaved_state:
            return
        loops = jax.block_until_ready(self._loops)
        began = time.monotonic()
        arrays = {"value": np.array(self._probe_value)}
        for loop, leaves in enumerate(loops):
            # These are copies, since a view would keep the solver from reusing its arrays.
            arrays |= {f"{loop}_{place}": np.array(leaf) for place, leaf in enumerate(leaves)}
        meta = {"digest": self._digests, "leaves": [len(leaves) for leaves in loops], "time": time.time()}
        write_container(self._path, "checkpoint", meta, arrays)
        self._has_unsaved_state = False
        self._next_save = began + max(_SAVE_INTERVAL, _INTERVAL_PER_SAVE_TIME * (time.monotonic() - began))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # After a failed step or a full disk, the file keeps its last saved state.
        with suppress(InputError, RuntimeError, ValueError):
            self._save()
