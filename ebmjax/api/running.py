"""The last step of `fit`: running a recipe with its progress display, its checkpoint and its warnings."""

from contextlib import nullcontext

import numpy as np

from ..engine.loops import HostLoop, NoCheckpoint
from ..errors import InputError, warn
from ..fitting.checkpoint import CheckpointFile, data_digest
from ..fitting.not_finite import refuse_faulty_energy
from ..fitting.recipe import Recipe
from ..fitting.result import Fit
from ..io.writing import PathLike
from ..keywords import Keyword
from ..procedures.lasso.penalised import Penalised
from ..runtime.devices import Processes
from ..runtime.progress import Progress


def run_recipe(recipe: Recipe, checkpoint: PathLike | None, progress: bool | None) -> Fit:
    """Run the fit, and raise its warnings. If it fails because the energy is NaN somewhere, the error says where."""
    estimator = recipe.method.traits.estimator
    # Searching the energy for a NaN takes a compilation, so it waits until a fit has failed. A lasso cannot wait, since
    # it would take a NaN gradient as a reason to leave every term out.
    searches_first = isinstance(recipe.method, Penalised)
    with Processes.of(recipe.problem.mesh).watched():
        if searches_first:
            refuse_faulty_energy(recipe.problem, estimator)
        try:
            result, warnings = _run_on_every_process(recipe, checkpoint, progress)
        except (InputError, np.linalg.LinAlgError):
            if not searches_first:
                refuse_faulty_energy(recipe.problem, estimator)
            raise
        if result.status == "stalled" and not searches_first:
            refuse_faulty_energy(recipe.problem, estimator)
    for message in warnings:
        warn(message)
    return result


def _run_on_every_process(recipe: Recipe, checkpoint: PathLike | None, progress: bool | None) -> tuple[Fit, list[str]]:
    """The result and its warnings. Only the first process shows progress."""
    processes = Processes.of(recipe.problem.mesh)
    _check_same_recipe(recipe, processes)
    file = None if checkpoint is None else CheckpointFile(checkpoint, recipe)
    with file or nullcontext(), Progress(progress if processes.rank == 0 else False) as display:
        result, warnings = recipe.run(HostLoop(display, file or NoCheckpoint()))
    if processes.size > 1 and result.errors.ready:
        result.errors.arrays()  # Every process must take part, so the covariance cannot wait until one reads it.
    if file and file.was_resumed:
        result = Fit(**vars(result) | {"notes": (*result.notes, "Resumed from a checkpoint.")})
    return result, warnings


def _check_same_recipe(recipe: Recipe, processes: Processes) -> None:
    """Refuse processes that were given different fits. Only of a streamed table may each have its own rows."""
    if processes.size == 1 or recipe.problem.is_bulk:
        return
    if len(set(processes.gather(data_digest(recipe)))) > 1:
        raise InputError(
            "The processes have different tables or settings. If each has its own rows, pass stream(rows, own=True). "
            f"For a separate fit in each, pass {Keyword('devices', 1)}."
        )
