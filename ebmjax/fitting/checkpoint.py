"""Checkpoints. A fit is a fixed sequence of loops, and the file holds the state that each has reached.

Run again, the fit passes through its finished loops at once and goes on in the last, so it ends at the same numbers.
"""

import hashlib
import os
import re
import time
from contextlib import suppress
from typing import Any, Self

import jax
import numpy as np

from ..engine.objective import total
from ..engine.rows import Rows
from ..errors import InputError
from ..estimators.estimator import NAMED
from ..estimators.row_function import Criterion
from ..io.container import damage_reported, read_container, write_container
from ..io.writing import PathLike, check_writable
from ..runtime.devices import Processes
from ..runtime.precision import precision
from ..runtime.programs import program
from ..version import __version__
from .recipe import Recipe

_INTERVAL = 1.0  # seconds between saves, at least
_PATIENCE = 20  # and at least this many times as long as the last one took

_total = program(total)


def data_digest(recipe: Recipe) -> str:
    """Of this process's rows, and of every setting that changes the solver's path."""
    problem, options, digest = recipe.problem, recipe.options, hashlib.sha256()
    table, solver = problem.table, _traced(options.optimizer) if options.stochastic else options.optimizer
    method = (
        recipe.method.traits.settings,
        {k: v for k, v in vars(recipe.method).items() if isinstance(v, int | float | str)},
    )
    settings = (solver, options.tol, options.covariance, options.batch_size, options.components, options.seed)
    digest.update(repr((__version__, method, settings, problem.dtype, problem.model.sizes, table.ignoring)).encode())
    design = (table.dependence.clusters, table.dependence.strata, table.dependence.lags)  # which shape the folds
    rows = (table.x, table.y, table.counts, table.weights, *design)
    for array in map(
        np.atleast_1d, (a for a in (*rows, problem.theta, problem.free, problem.ridge, problem.l1) if a is not None)
    ):
        for start in range(0, len(array), step := max(2**22 // array[:1].size, 1)):
            digest.update(np.ascontiguousarray(array[start : start + step]).data)
    return digest.hexdigest()


def _traced(optimizer: Any) -> str:
    """An optax optimiser's program, which holds its rates and schedules."""
    import optax

    def update(x: Any) -> Any:
        extras = {"value": x, "grad": x, "value_fn": lambda x: x}
        return optax.with_extra_args_support(optimizer).update(x, optimizer.init(x), x, **extras)

    program = jax.make_jaxpr(update)(np.float32(1))
    return re.sub(r"0x[0-9a-f]+", "", f"{program}{program.consts}")


def _criterion(recipe: Recipe) -> float:
    """On a few rows at random parameters, which tells one energy or transfer from another."""
    problem = recipe.problem
    rows: Rows = jax.tree.map(lambda a: a[:16], problem.rows.sample)
    theta = problem.cast(problem.theta + np.random.default_rng(0).normal(0, 0.1, problem.model.size))
    with precision(problem.dtype):
        return float(_total(Criterion(problem.model, recipe.method.traits.estimator or NAMED["pl"]), theta, rows))


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


class CheckpointFile:
    """A `Checkpoint` that is saved now and then, and on leaving its `with` block.

    Among several processes, all read the file and the first writes it.
    """

    def __init__(self, path: PathLike, recipe: Recipe) -> None:
        self._path, self._team = path, Processes.of(recipe.problem.mesh)
        self._digest, self._value = self._team.gather(data_digest(recipe)), _criterion(recipe)
        self._loops: list[list[Any]] = []
        self._current, self._next_save, self._unsaved = -1, 0.0, False
        if len(set(self._team.each(self._read))) > 1:
            raise InputError(f"The processes see different files at {str(path)!r}. Put it where all can read it.")
        self.was_resumed = bool(self._loops)

    def _read(self) -> float | None:
        check_writable(self._path)
        if not os.path.exists(path := os.path.expanduser(self._path)) or not os.path.getsize(path):
            return None
        remedy = "It was left as it is. Delete it, or choose another path."
        try:
            saved = read_container(path, kinds=["checkpoint"])
        except InputError:
            raise InputError(f"{path!r} exists, and is no whole checkpoint. {remedy}") from None
        with damage_reported(path):
            if saved.meta["digest"] != self._digest or not np.isclose(
                saved.arrays["value"], self._value, 1e-5, equal_nan=True
            ):
                raise InputError(
                    f"{path!r} is the checkpoint of another fit: the table, model, settings, release or processes "
                    f"differ. {remedy}"
                )
            self._loops = [[saved.arrays[f"{i}_{k}"] for k in range(n)] for i, n in enumerate(saved.meta["leaves"])]
            return float(saved.meta["time"])

    def resumed(self, state: Any) -> Any:
        self._current += 1
        leaves, treedef = jax.tree.flatten(state)
        if self._current == len(self._loops):
            self._loops.append([])
        if len(kept := self._loops[self._current]) != len(leaves):
            return state
        pairs = zip(kept, leaves, strict=True)
        return jax.tree.unflatten(
            treedef,
            (
                jax.random.wrap_key_data(a) if _is_key(like) else a.item() if type(like) is int and not a.ndim else a
                for a, like in pairs
            ),
        )

    def keep(self, state: Any) -> None:
        # Later loops began from an earlier state of this one, as when max_steps has been raised.
        self._loops[self._current :] = [[jax.random.key_data(a) if _is_key(a) else a for a in jax.tree.leaves(state)]]
        self._unsaved = self._team.rank == 0
        if time.monotonic() >= self._next_save:
            self._save()

    def _save(self) -> None:
        if self._unsaved:
            loops, start = jax.block_until_ready(self._loops), time.monotonic()
            # Copies, since a view would keep the solver from reusing its arrays.
            arrays = {f"{i}_{k}": np.array(a) for i, leaves in enumerate(loops) for k, a in enumerate(leaves)}
            meta = {"digest": self._digest, "leaves": [len(leaves) for leaves in loops], "time": time.time()}
            write_container(self._path, "checkpoint", meta, {"value": np.array(self._value), **arrays})
            self._unsaved, self._next_save = False, start + max(_INTERVAL, _PATIENCE * (time.monotonic() - start))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(InputError, RuntimeError, ValueError):  # after a failed step or a full disk, the last save stands
            self._save()
