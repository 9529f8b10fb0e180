"""The search along a lasso path for the best penalty. Each block of the problem follows its own path."""

import numpy as np

from ...results.lasso_path import Choice, Path
from .criteria import PathCriterion
from .problem import LassoProblem, mean_of_copies
from .warm_starts import WarmStartedFits

_FEWEST_PENALTIES = 5
# At the first penalty a term is on the verge of entering. This factor keeps rounding errors from letting it in.
_NULL_MODEL_MARGIN = 1.01


def search_path(fits: WarmStartedFits, criterion: PathCriterion, penalties: int, rule: str) -> Choice:
    """Fit and score at most so many `penalties`, falling from the null model's, and choose one for each block.

    `rule` joins the sites of a nodewise fit, for the estimates that the `Path` records.
    """
    lasso = fits.lasso
    null_strength, largest = _null_strength(lasso, fits.current.gradient)
    fractions = _penalty_fractions(lasso, penalties)
    thetas, scores = _follow_path(fits, criterion, null_strength, fractions)
    chosen = criterion.choose(scores)
    steps = chosen[lasso.block]
    strength = null_strength * np.where(steps > 0, fractions[steps, lasso.block], _NULL_MODEL_MARGIN)
    start = thetas[steps, np.arange(len(steps))]
    if len(lasso.problems) > 1:  # a batch of resamples needs no record
        return Choice(strength, start)
    group_share = lasso.penalised / lasso.group_size
    sizes = [np.bincount(lasso.block, group_share * lasso.in_nonzero_group(theta)) for theta in thetas]
    path = Path(
        criterion=criterion.name,
        fractions=fractions[: len(thetas), 0],
        largest=largest,
        scores=scores,
        sizes=np.rint(sizes).astype(int),
        chosen=chosen,
        theta=np.array([mean_of_copies(theta * lasso.selected(theta, rule), lasso.source) for theta in thetas]),
    )
    return Choice(strength, start, path)


def _null_strength(lasso: LassoProblem, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least strengths [P] at which nothing is selected, from the gradient at the null model.

    Each is its parameter's scale times its block's λ. The second result is those λ, [B].
    """
    variance = 1 if lasso.problem.model.definition.regressions is None else lasso.curvature
    scale = lasso.l1 * np.sqrt(lasso.group_size * variance)
    gradient_norm = np.sqrt(lasso.over_groups(gradient.astype(float) ** 2))
    largest = np.zeros(lasso.block_count)
    np.maximum.at(largest, lasso.block, np.divide(gradient_norm, scale, np.zeros(len(scale)), where=scale > 0))
    return scale * largest.clip(1e-6)[lasso.block], largest


def _penalty_fractions(lasso: LassoProblem, penalties: int) -> np.ndarray:
    """The penalties [L, B] as fractions of the largest. As in glmnet, they stop early if rows are fewer than terms."""
    candidates_per_site = np.bincount(lasso.block, lasso.penalised).max()
    if not lasso.is_nodewise:
        candidates_per_site *= 2 / len(lasso.problem.model.sizes)
    rows = lasso.by_block(lambda problem: problem.table.n)
    return np.geomspace(1, np.where(rows < candidates_per_site, 0.01, 1e-4), penalties)


def _follow_path(
    fits: WarmStartedFits, criterion: PathCriterion, null_strength: np.ndarray, fractions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The estimates [L, P] and the scores [L, B] at each penalty. A block's scores are NaN once its path has ended."""
    lasso = fits.lasso
    null_loss = abs(fits.current.loss.astype(float))
    running = np.ones(lasso.block_count, bool)
    thetas = []
    scores: list[np.ndarray] = []
    for step, fraction in enumerate(fractions):
        lasso.loop.progress.update(f"lasso path, penalty {step + 1} of at most {len(fractions)}", step / len(fractions))
        strength = null_strength * fraction[lasso.block]
        previous_loss = fits.current.loss
        if step > 0:
            fits.advance(strength, running, criterion.accuracy(np.array(scores)))
        fit = fits.current
        is_solved = running & ~fit.running if step > 0 else running
        thetas.append(fit.theta.astype(float))
        scores.append(np.where(is_solved, criterion.score(fit, strength, running), np.nan))
        running = is_solved
        if step + 1 >= _FEWEST_PENALTIES:
            # As in glmnet, a path ends once the fit no longer improves, or has explained nearly everything.
            has_levelled_off = previous_loss - fit.loss < np.minimum(1e-5 * null_loss, 0.05)
            is_saturated = abs(fit.loss) < 1e-3 * null_loss
            running = running & ~(has_levelled_off | is_saturated | criterion.is_past_the_best(np.array(scores)))
        if not running.any():
            break
    return np.array(thetas), np.array(scores)
