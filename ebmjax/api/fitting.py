"""`fit`: from a model and a table to a result."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..data.spec import TableSpec
from ..errors import warn
from ..estimators import Estimator
from ..fitting.checkpoint import host_loop
from ..fitting.checks.not_finite import refuse_faulty_energy
from ..fitting.options import Options
from ..fitting.problem import build_problem
from ..fitting.procedure import Procedure
from ..fitting.result.fit import Fit
from ..io.writing import PathLike
from ..models import Model
from ..procedures.registry import as_procedure, with_kernel
from ..runtime.devices import Processes, find_mesh
from ..runtime.host import Seed, on_host
from ..runtime.memory import release_programs
from ..runtime.precision import working_dtype
from ..sampling.kernels import Kernel
from .preparing import (
    build_recipe,
    check_minibatch_keywords,
    check_neighborhood,
    check_sizes,
    mesh_for_rows,
    split_for_validation,
    table_for_procedure,
    with_training_defaults,
)
from .resolve_model import model_and_table


@on_host(pure="solve")
def fit(
    model: Model | str,
    data: Any,
    estimator: Estimator | Procedure | str = "pl",
    *,
    model_options: Mapping[str, Any] | None = None,
    y: Any = None,
    counts: Any = None,
    weights: Any = None,
    clusters: Any = None,
    strata: Any = None,
    lags: int | str | None = None,
    small_sample: bool = False,
    columns: Any = None,
    ignore: Any = None,
    na: Any = None,
    levels: Any = None,
    missing: str = "auto",
    max_missing: int | None = None,
    l2: Any = None,
    l1: Any = None,
    fixed: Any = None,
    init: Any = None,
    optimizer: Any = None,
    batch_size: int | None = None,
    components: int | None = None,
    validation: Any = None,
    callback: Callable[[int, Any, dict[str, float]], Any] | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    covariance: bool | None = None,
    kernel: Kernel | None = None,
    dtype: Any = None,
    seed: Seed = 0,
    devices: Any = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> Fit:
    """Fit a model to a table by maximising an estimator's criterion, with sandwich standard errors.

    A fit that ends without a trustworthy optimum is still returned, with its `status` and a `FitWarning`. A
    minibatch fit of a neural network, or with `validation`, seeks no optimum and raises no such warning.

    Args:
        model: a `Model`, or a built-in one's name, which takes its sizes and labels from the table.
        data: a DataFrame, an array, a mapping of columns, a path, or anything else that `read_table` takes. A
            `stream`, or a memory-mapped array of over 2^24 cells, is never in memory whole. One row, such as an image,
            will do for a model whose sites share their parameters.
        estimator: `pl`, `ml`, `rm`, `gsm`, `mpf`, `composite` or an `Estimator`; or the procedure `nodewise`,
            `nonlocal` or `sml`, or a `NonLocal` or `SML` with other settings; or a `Lasso`, which selects a graph.
        model_options: for a model given by name, its constructor's other arguments, such as `{"hidden": 8}`.
        y: what a conditional model is conditioned on: an array with a row per row, or column names. With `ordinal` or
            `potts` these are covariates. A column of text, or one that has `levels`, becomes indicators. For your own
            energy, it may also be a dict, a tuple or another pytree of such arrays.
        counts: how often each row occurs, possibly fractional: numbers or a column name.
        weights: sampling weights, as numbers or a column name. They are rescaled to mean 1.
        clusters: a label per row, or a column name. Rows with the same label may depend on each other.
        strata: the strata within which the rows or clusters were sampled, given as `clusters` is.
        lags: for rows in time order, the lags that Newey and West's errors span, or `auto`.
        small_sample: multiply J by G/(G−1)·(n−1)/(n−k), for G clusters or rows and k parameters a variable.
        columns: the columns to model, in order. By default all that have no other role.
        ignore: columns to leave out.
        na: more values that mean missing: a list, or a mapping from column to list.
        levels: labels in the order of their states: a list for all columns, or a mapping from column to list.
            A `crf` then keeps a label that is constant in these rows.
        missing: `drop` leaves out incomplete rows, and counts them. `marginalize` sums out their missing cells.
            `skip` uses the sites whose neighbors are all observed. One row gets that unasked, but for a likelihood.
            `ignore`, for `pl` on a Potts model in the full gauge, takes them as neither targets nor predictors.
            `auto` is `marginalize` for padded sequences and for `ml` on a large narrow graph, and otherwise `drop`.
        max_missing: with `marginalize`, rows that lack more cells are dropped. By default 8 for binary columns, and any
            number on a narrow graph.
        l2: adds l2·‖θ‖² to −Σ_rows Σ_components g. A number covers all parameters but a built-in model's fields; a
            mapping gives a strength per name, of a parameter or of a whole leaf.
        l1: adds l1·Σ|θ|, and is given like `l2`. It gives exact zeros. A Potts edge's table counts by its norm.
        fixed: parameters to hold: a mapping from name to value, or names or a boolean mask to hold at their start.
            A value of −inf forbids the states that raise the parameter's statistic, and +inf forces them.
        init: the start: a pytree, a flat vector, a mapping by name or an earlier `Fit`.
        optimizer: `newton` or `lbfgs`. By default Newton where the Hessian is cheap, and otherwise L-BFGS, finished by
            Newton where the Hessian is affordable. Or any optax optimiser, which takes minibatches.
        batch_size: the rows in a minibatch, by default 128.
        components: how many of each row's components a minibatch takes, by default all.
        validation: for a minibatch fit, held-out rows with the table's columns; or the pair `(rows, y)`; or the share
            of the rows to hold out, in whole clusters if there are any. The fit stops once their score ceases to rise,
            and returns the best running average of its iterates, with no standard errors.
        callback: for a minibatch fit, `callback(step, params, scores)` is called at each step of `Fit.history`, with
            the running average and a dict of its `training` and any `validation` score. It returns True to stop.
        tol: the Newton decrement at which to stop: about the distance from the optimum, in standard errors. By default
            1e-7, or 0.01 for a large model; in float32, at least what rounding allows.
        max_steps: by default 200 for Newton, 2,000 for L-BFGS, 10,000 for optax and up to 51,100 for `sml`.
        covariance: True forms the Hessian now, whatever it costs, so that `status` covers singularity. False leaves a
            costly one until standard errors are asked for.
        kernel: one of `ebmjax.kernels`, to move the chains of `sml`, or those behind one row's errors from draws.
        dtype: `float64` or `float32`. The default is `float64`, except on a TPU, with an optax optimiser, and for
            `sml` on a neural network or with `validation`.
        seed: the seed of minibatches, chains, searches and an RBM's start.
        devices: the devices that share the rows: a list, or a count of local ones. By default all, if each would get
            1,024 rows. After `jax.distributed.initialize`, that is every process's, and each must make the same call.
        checkpoint: a file that keeps the solver's state. If it exists, the fit goes on from there.
        progress: whether to show progress on standard error. By default, once a fit has taken a few seconds.

    >>> import ebmjax as ebm
    >>> result = ebm.fit("ising", {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}, counts=[40, 10, 10, 40])
    >>> result.status, result.names, result.theta.round(4).tolist()
    ('converged', ('a', 'b', 'a:b'), [-1.3863, -1.3863, 2.7726])
    """
    spec = TableSpec.from_keywords(locals())
    procedure = with_kernel(as_procedure(estimator), kernel)
    options = Options(optimizer, tol, max_steps, covariance, batch_size, components, seed, callback, kernel=kernel)
    check_minibatch_keywords(procedure, options, validation)
    is_dtype_given = dtype is not None
    dtype = working_dtype(np.float32 if dtype is None and options.stochastic else dtype)
    check_neighborhood(model, procedure)
    mesh = find_mesh(devices)
    release_programs()

    processes = Processes.of(mesh)
    with processes.watched():
        frozen, table = model_and_table(model, model_options, data, spec, processes, procedure.traits.estimator)
    check_sizes(frozen, procedure, options, dtype, has_l1=l1 is not None)
    table, held_out = split_for_validation(frozen, table, validation, spec, seed)

    if hasattr(init, "consensus"):  # A protein's `Contacts` holds the fit to start from.
        init = getattr(init, "fit", init)
    problem = build_problem(
        frozen,
        table_for_procedure(table, frozen, procedure),
        validation=held_out,
        dtype=dtype,
        init=init,
        fixed=fixed,
        l2=l2,
        l1=l1,
        seed=seed,
        mesh=mesh_for_rows(mesh, table, procedure, options, is_users_choice=devices is not None),
        is_made_for_table=isinstance(model, str),
    )
    if procedure.traits.takes_minibatches and not options.stochastic:
        problem = with_training_defaults(problem, options, spec, is_dtype_given)
    recipe = build_recipe(problem, procedure, options, spec)
    with host_loop(recipe, checkpoint, progress) as loop:
        if recipe.procedure.traits.selects:  # A lasso would not fail on a NaN gradient, but leave every term out.
            refuse_faulty_energy(recipe.problem, recipe.procedure.traits.estimator)
        result, warnings = recipe.run(loop)
    for message in warnings:
        warn(message)
    return result
