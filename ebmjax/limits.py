"""The sizes at which the library changes from one method to another.

Each method suits problems on one side of its limit, but must be right on both sides. A test therefore moves a limit
with `changed_limits`, and runs the method for large problems on a small problem whose answer is known.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Limits:
    """The limits and their usual values."""

    # A Hessian with at most this work, in nanoseconds on a CPU, costs less than compiling a second solver.
    cheap_hessian_work: float = 2e8
    # The most steps that Newton's method takes, unless the user gives `max_steps`.
    newton_steps: int = 200
    # The most parameters of a Hessian that is formed without being asked for.
    affordable_hessian_parameters: int = 2_000
    # The most work, in nanoseconds on a CPU, of a Hessian that is formed without being asked for.
    affordable_hessian_work: float = 2e10
    # The most parameters of a full covariance. A matrix then takes 1.8 GB, and the sandwich holds up to seven.
    covariance_parameters: int = 15_000
    # About how long a solver runs before it returns to Python, which can show its progress, save it or stop it.
    visit_seconds: float = 0.1
    # The most parameters in one site's regression for which a nodewise lasso takes proximal Newton steps. With more,
    # gradient steps are about as fast or faster.
    regression_parameters: int = 64
    # A factor on the tolerance of the fits along a lasso path. At 0, they are as exact as the final fit.
    lasso_path_tolerance: float = 1
    # How many checks of `sml` by fresh chains may fail because the chains did not mix.
    sml_checks: int = 3
    # From this many parameters, an accelerator also computes the start and the preconditioner.
    large_model_parameters: int = 100_000
    # On a CPU, a compiled program computes them from this many. NumPy would index every weight, in much more memory.
    compiled_start_parameters: int = 2**21
    # From this many parameters, L-BFGS in float32 keeps its history in bfloat16.
    packed_history_parameters: int = 2**22
    # From this many parameters, a GPU inverts the Hessian. Below it, LAPACK finishes before a program could compile.
    device_inverse_parameters: int = 1000
    # The cells of an array that are read at a time.
    piece_cells: int = 2**23
    # The most bytes of a file that are read into memory. A longer table must be streamed.
    file_bytes: int = 2**31
    # The bytes of a text file that are read at a time.
    piece_bytes: int = 2**23
    # A memory-mapped array with more cells than this is streamed.
    streamed_cells: int = 2**24
    # How many rows of a streamed table are kept in memory, to set the start and the scales.
    sampled_rows: int = 4096
    # More rows than `sampled_rows` are kept while they hold at most this many cells.
    sampled_cells: int = 2**21
    # The bytes of a streamed table that a CPU fetches at a time.
    block_bytes: int = 2**22
    # The most rows in a chunk of a sum. The memory that a chunk takes usually sets a lower bound.
    chunk_rows: int = 2**30
    # A row's components are taken in chunks of at most this many numbers. The device usually sets a lower bound.
    row_numbers: int = 2**30
    # The most changes of a linear energy's statistics that are tabulated: rows × neighbors × parameters.
    tabulated_numbers: int = 2**25
    # Those changes are tabulated only if that saves this much work, in nanoseconds on a CPU. It takes a compilation.
    tabulation_saving: float = 1e9
    # The most work, in nanoseconds on a CPU, of the draws behind one row's errors, unless they are asked for.
    affordable_draws_work: float = 3e11
    # The most work, in nanoseconds on a CPU, of the longest annealing run for log Z, unless the user gives `steps`.
    annealing_work: float = 3e11
    # The steps of the first such run, if that work allows them.
    first_annealing_steps: int = 500
    # Compiled programs are dropped once this share of the memory maps that Linux allows a process is in use.
    memory_map_share: float = 0.5
    # A shortcut computes the energy's change at a row's neighbors without evaluating the whole energy at each. With
    # fewer neighbors than this, compiling one takes longer than it saves.
    shortcut_neighbors: int = 20
    # A derived shortcut is taken only if it promises to be this many times as fast as whole energies.
    shortcut_gain: float = 1.3
    # A Gibbs sweep by dense matrix products takes about as long as one over a colouring of the graph when each site
    # has D·q/`product_advantage` neighbors, for D sites with q states.
    product_advantage: int = 80
    # The energies of all of a row's single-site changes count as cheap if they cost at most this many whole energies.
    cheap_changes: int = 4
    # The default kernel is Gibbs, without any costs being estimated, if the sites have at most this many states in all.
    gibbs_states: int = 48
    # It is also Gibbs if a sweep of one chain has at most this work, in nanoseconds on a CPU.
    cheap_sweep_work: float = 5e4
    # Otherwise it is Langevin if a sweep of that is this many times as fast.
    langevin_gain: float = 2
    # If the default Langevin chains do not mix, Gibbs chains take their place if they have at most this work.
    affordable_gibbs_work: float = 1e11
    # The most cells in the tables of one pass of variable elimination. A 10 × 10 binary lattice has about 2**18.
    elimination_cells: int = 2**24
    # To be worth compiling, a further loop of an elimination must save more cells than this.
    stage_cells: int = 2**17
    # A likelihood's log Z is enumerated without seeking a narrow graph if the model has at most this many states.
    enumerated_states: int = 2**14
    # A row's missing cells are summed out without seeking a narrow graph if they have at most this many joint states.
    listed_completions: int = 2**8
    # Draws, marginals and the like are enumerated without seeking a narrow graph if the states to be listed have at
    # most this many cells in all. Listing them takes about as long as compiling an elimination.
    listed_cells: int = 2**25
    # The most models that one device takes at a time in an exact sweep. Its memory usually allows fewer.
    sweep_batch_models: int = 2**20
    # Sequences of another length get their own compiled program if that saves this many steps of padding in each pass.
    padding_steps: int = 2**14
    # The most response patterns over which the expected information is summed exactly.
    information_patterns: int = 4096
    # The most work (rows × a row's work × parameters) of a latent Hessian that is formed without being asked for.
    latent_hessian_work: float = 2e8
    # The most numbers in a pass of EM for which `fit_graph` runs EM without being asked.
    em_work: float = 2e8
    # The most parameters that a Wald test of groups tests jointly.
    joint_test_parameters: int = 8_000
    # The most parameters that the summary of a pairwise model lists without being asked.
    listed_parameters: int = 2_000_000
    # The most parameters for which the command computes standard errors without being asked.
    printed_error_parameters: int = 6_000


_current = ContextVar("limits", default=Limits())  # noqa: B039 (immutable)


def limits() -> Limits:
    """The limits that hold now."""
    return _current.get()


@contextmanager
def changed_limits(**changes: Any) -> Iterator[None]:
    """Give some limits other values within a scope. A program that is already compiled keeps the values that it read.

    >>> with changed_limits(newton_steps=3):
    ...     limits().newton_steps
    3
    """
    token = _current.set(replace(limits(), **changes))
    try:
        yield
    finally:
        _current.reset(token)
