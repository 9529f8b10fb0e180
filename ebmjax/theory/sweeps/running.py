"""`sweep`: it validates the arguments, resumes from a file if there is one, and runs the batches."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from ...engine.batches import counter, map_batches
from ...engine.sizes import check_covariance_size
from ...errors import InputError
from ...estimators.estimator import is_likelihood
from ...fitting.parameters import start_and_free
from ...io.writing import PathLike
from ...models.model import Model
from ...results.estimates import read_only
from ...runtime.devices import Processes, device_name, find_mesh
from ...runtime.host import Seed, on_host
from ...runtime.memory import release_programs
from ...runtime.progress import Progress
from ...sampling.enumeration import MAX_ENUMERATED
from ...sampling.kernels import Kernel
from ...sampling.query import check_counts, method_with, query
from ..arguments import gives_values, labelled_estimators, theta_matrix
from ..populations.building import is_sampled
from ..populations.draws import independent_sampler
from .blocks import Batch, Block, Statistics, SweepPoint
from .csv_file import SweepFile, headings
from .exact import ExactBatch
from .result import Sweep
from .sampled import SampledBatch


@on_host(pure="population_covariance")
def sweep(
    model: Model,
    estimators: Any,
    thetas: Any,
    *,
    y: Any = None,
    statistics: Mapping[str, Callable[[SweepPoint], Any]] | None = None,
    out: PathLike | None = None,
    devices: Any = None,
    progress: bool | None = None,
    fixed: Any = None,
    method: str = "exact",
    draws: int = 2**14,
    sweeps: int = 2000,
    seed: Seed = 0,
    kernel: Kernel | None = None,
) -> Sweep:
    """log det Σ for each estimator at each of M true parameter vectors, a batch at a time.

    Args:
        estimators: a list, or a mapping from label to estimator.
        thetas: [M, P] in flat order, or the model's pytree with a leading axis on every leaf.
        y: for a conditional model, rows of y, each equally likely.
        statistics: JAX functions of one `SweepPoint`, by name. Each returns a number or an array.
        out: a CSV file, written as the sweep goes. If it holds the start of this same sweep, the sweep resumes.
        devices: those that share each batch, as for `fit`. Among several processes, the first writes the file.
        progress: whether to show progress on standard error. By default, once the sweep has taken a few seconds.
        fixed: names or a mask of the parameters that are known, at their values in `thetas`.
        method: `exact` enumerates up to 2^24 states, and `gibbs` draws from tempered chains. `auto` enumerates if it
            can, and otherwise takes independent draws if the graph is narrow.
        draws, sweeps, seed: the number of draws from each model, the burn-in and the seed.
        kernel: moves the tempered chains, as for `sample`.

    >>> import ebmjax as ebm
    >>> result = ebm.sweep(ebm.ThreeSiteMachine(), ["ml", "pl", "rm"], [[2, 2, 2, -2, -2, -2]])
    >>> result.log_det.round(4).tolist(), result.best.tolist()
    ([[21.7184, 22.1267, 22.3612]], ['ml'])
    """
    thetas = theta_matrix(model, thetas)
    chosen = labelled_estimators(estimators)
    functions = statistics or {}
    if not isinstance(functions, Mapping) or not all(map(callable, functions.values())):
        raise InputError('statistics must map names to functions, as in {"trace": lambda m: m.sigma["pl"].trace()}.')
    if gives_values(fixed):
        raise InputError("In a sweep, fixed takes names or a mask. Put the values in thetas.")
    free = start_and_free(model, None, fixed)[2]
    check_counts(draws=draws, sweeps=sweeps, seed=seed)
    method = method_with(kernel, method)
    check_covariance_size(model.size)
    release_programs()
    count = len(thetas)
    mesh = find_mesh(devices)
    processes = Processes.of(mesh)
    with ExitStack() as scopes:
        source = scopes.enter_context(query(model, thetas[0], y, None, kernel=kernel))
        sampled = is_sampled(source, method, MAX_ENUMERATED)
        user_statistics = Statistics(source.model, list(chosen), functions, free, source.theta.dtype)
        batch_type: Callable[..., Batch] = ExactBatch
        if sampled:
            batch_type = partial(
                SampledBatch, sampler=independent_sampler(source, method, sweeps), draws=draws, sweeps=sweeps, seed=seed
            )
        make_batch = partial(batch_type, source, chosen.values(), user_statistics, free)
        batch = make_batch(count, mesh)
        report = counter(scopes.enter_context(Progress(progress)), "sweep: {} models", count)
        scopes.enter_context(processes.watched())
        results = Block.empty(count, len(chosen), user_statistics.shapes, sampled)
        file = None

        def blocks(batch: Batch, numbers: range) -> Iterator[Block]:
            def run(numbers: np.ndarray) -> Block:
                return batch(thetas[numbers].astype(source.theta.dtype), numbers)

            return map_batches(run, numbers, width=batch.width, serial=batch.serial)

        def resume() -> tuple[int, Block] | None:
            """On the first process, open the file and read the models that it holds into the results."""
            nonlocal file
            if out is None or processes.rank:
                return None
            columns = headings(model.names, list(chosen), user_statistics.shapes, sampled)
            file = scopes.enter_context(SweepFile(out, columns))
            local = batch if processes.size == 1 else make_batch(1, None)  # the other processes take no part in this
            return file.resume(thetas, results, lambda number: next(blocks(local, range(number, number + 1)))), results

        resumed, results = processes.each(resume)[0] or (0, results)
        done = resumed
        for block in blocks(batch, range(resumed, count)):
            if file:
                file.append(thetas[done : done + len(block.codes)], block)
            results.put(done, block)
            done += len(block.codes)
            report(done)
    return Sweep(
        labels=tuple(chosen),
        names=model.names,
        theta=thetas,
        log_det=results.log_det,
        log_det_error=results.errors if sampled else np.broadcast_to(0.0, results.log_det.shape),
        exact=not sampled,
        statistics=dict(zip(user_statistics.shapes, map(read_only, results.statistics), strict=True)),
        resumed=resumed,
        device=device_name(mesh),
        _codes=results.codes,
        _is_likelihood=np.array([is_likelihood(estimator) for estimator in chosen.values()]),
    )
