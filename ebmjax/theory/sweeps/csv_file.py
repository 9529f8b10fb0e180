"""A sweep's CSV file, which grows as the sweep goes and from which it resumes."""

import io
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ...io.growing_file import GrowingFile
from ..covariance.sigma import SigmaStatus
from .blocks import STATUS_NAMES, Block

_LINES_PER_READ = 2**14
_RECOMPUTED_MODELS = 4  # of an exact sweep, to check that a file belongs to it
# A sampled result agrees with a file's if they differ by at most this many Monte Carlo errors, and if those errors are
# within this ratio of each other.
_MAX_DIFFERENCE = 6
_MAX_ERROR_RATIO = 2.5


def headings(
    names: Sequence[str], labels: Sequence[str], shapes: Mapping[str, tuple[int, ...]], sampled: bool
) -> list[str]:
    """The file's columns: the parameters, each estimator's results, and each entry of statistics of these shapes."""
    columns = list(names)
    for kind in ("log_det", "status", "log_det_error") if sampled else ("log_det", "status"):
        columns += [f"{kind}[{label}]" for label in labels]
    for name, shape in shapes.items():
        columns += [f"{name}[{','.join(map(str, index))}]" if index else name for index in np.ndindex(shape)]
    return columns


def _models_to_recompute(saved: Block, done: int) -> list[int]:
    """The models by which to check a file that holds `done` of them.

    They are a few evenly spaced models of an exact sweep. Of a sampled sweep, which is slow, they are the first that
    has a Σ and the first whose chains did not mix.
    """
    if not done:
        return []
    if not saved.errors.size:
        return np.unique(np.linspace(0, done - 1, _RECOMPUTED_MODELS).astype(int)).tolist()
    masks = [(saved.codes[:done] == status).any(axis=1) for status in (SigmaStatus.OK, SigmaStatus.UNMIXED)]
    return [int(mask.argmax()) for mask in masks if mask.any()]


def _agrees(recomputed: Block, saved: Block, number: int) -> bool:
    """Whether one recomputed model has the saved results of the model with this number."""
    pairs = zip(recomputed.arrays(), saved.arrays(), strict=True)
    matches = [np.allclose(new, old[number], rtol=1e-5, atol=1e-9, equal_nan=True) for new, old in pairs]
    same_log_det, same_statuses = matches[:2]
    if not saved.errors.size or same_log_det or not same_statuses:
        return all(matches)
    # Another machine's rounding leads to other draws, so sampled results need only agree within their errors.
    is_ok = recomputed.codes[0] == SigmaStatus.OK
    new_errors = recomputed.errors[0, is_ok]
    old_errors = saved.errors[number, is_ok]
    differences = abs(recomputed.log_det[0, is_ok] - saved.log_det[number, is_ok])
    values_agree = differences <= _MAX_DIFFERENCE * np.hypot(new_errors, old_errors)
    errors_agree = (new_errors < _MAX_ERROR_RATIO * old_errors) & (old_errors < _MAX_ERROR_RATIO * new_errors)
    return bool(np.all(values_agree & errors_agree))


class SweepFile(GrowingFile):
    """The file of `sweep`, with a line for each model.

    Numbers are written in full, so a resumed sweep ends with the same values as an unbroken one.
    """

    def resume(self, thetas: np.ndarray, results: Block, recompute: Callable[[int], Block]) -> int:
        """Read the finished models into `results`, and return their count. A last line that was cut short is dropped.

        `recompute` gives the results of the one model that has a given number.
        """
        done = 0
        kept_bytes = 0
        for lines in self.saved_lines(_LINES_PER_READ):
            self._read(lines, done, thetas, results)
            done += len(lines)
            kept_bytes += sum(map(len, lines))
        # The same names and parameters could still belong to another energy, transfer or statistic.
        for number in _models_to_recompute(results, done):
            if not _agrees(recompute(number), results, number):
                raise self.not_this_sweep(f"line {number + 2} has other results")
        self.keep(kept_bytes)
        return done

    def _read(self, lines: list[bytes], start: int, thetas: np.ndarray, results: Block) -> None:
        """Parse the lines of the models from number `start` on into `results`, after checking their parameters."""
        text = b"".join(lines)
        for code, status in enumerate(STATUS_NAMES):
            text = text.replace(status.encode(), b"%d" % code)
        widths = [thetas.shape[1], *(array.shape[1] for array in results.arrays())]
        try:
            table = np.loadtxt(io.BytesIO(text), delimiter=",", ndmin=2).reshape(len(lines), sum(widths))
        except ValueError:
            raise self.not_this_sweep(f"a line from {start + 2} to {start + len(lines) + 1} is damaged") from None
        saved_thetas, *parts = np.split(table, np.cumsum(widths)[:-1], axis=1)
        if not np.array_equal(saved_thetas, thetas[start : start + len(lines)]):
            raise self.not_this_sweep("it has other parameters, or more of them")
        for target, source in zip(results.arrays(), parts, strict=True):
            target[start : start + len(lines)] = source

    def append(self, thetas: np.ndarray, block: Block) -> None:
        """Write a line for each of these models."""
        log_det, codes, *others = block.arrays()
        cells = np.hstack([thetas.astype(float), log_det, np.array(STATUS_NAMES, object)[codes], *others]).tolist()
        self.write("".join(",".join(map(str, row)) + "\n" for row in cells).encode())
