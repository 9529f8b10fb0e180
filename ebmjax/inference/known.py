"""`StandardErrors`, the interface to any result's errors, and `Known`, errors that are stored as plain arrays."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ..engine.factor import sandwich
from ..engine.sizes import check_covariance_size
from ..errors import InputError
from .reference import Reference


class StandardErrors(ABC):
    """The errors of a result's K estimates. Those that cannot be trusted are NaN.

    `Known` holds arrays. A fit's errors join a `Sandwich` with the fit's diagnosis, and are computed on first use.
    """

    @property
    @abstractmethod
    def ready(self) -> bool:
        """Whether the errors are known already, or are cheap."""

    @property
    @abstractmethod
    def cov(self) -> np.ndarray:
        """The covariance, [K, K]."""

    @property
    def variances(self) -> np.ndarray:
        """The diagonal of the covariance, [K]."""
        return self.cov.diagonal()

    @property
    @abstractmethod
    def reference(self) -> Reference:
        """The distribution of each estimate over its standard error."""

    @property
    def working(self) -> np.ndarray:
        """The working covariance, which weighs the terms of a joint test where `cov` is too noisy to invert.

        Only its shape matters, and not its size. It is H⁻¹ if that is known, and otherwise diagonal.
        """
        return np.diag(np.nan_to_num(self.variances))

    @property
    def is_debiased(self) -> bool:
        """True after a lasso, whose errors are those of the result's estimates plus the `shift`."""
        return False

    @property
    def shift(self) -> Any:
        """The debiased estimates less the result's own, [K]. It is 0 without a lasso."""
        return 0.0

    def hessian_or_meat(self, name: str) -> np.ndarray | None:
        """The mean Hessian `H` or the mean squared score `J`, by name. A linear map of other estimates gives None."""
        return None

    def of_parameters(self, places: np.ndarray) -> "Known":
        """The errors of the estimates at these indices."""
        block = np.ix_(places, places)
        reference = Reference(*(values[places] for values in self.reference))
        shift = self.shift[places] if self.is_debiased else None
        return Known(self.cov[block], self.working[block], reference, shift)

    def of_contrasts(self, matrix: np.ndarray) -> "Known":
        """The errors of `matrix` times the estimates. A row that involves an estimate without an error gets NaN."""
        used = np.flatnonzero(matrix.any(axis=0))
        matrix = matrix[:, used]
        terms = self.of_parameters(used)
        unknown = matrix[:, np.isnan(terms.variances)].any(axis=1)
        return Known(
            blanked(sandwich(matrix, np.nan_to_num(terms.cov)), unknown),
            sandwich(matrix, terms.working),
            terms.reference.of_combinations(matrix, terms.variances),
            matrix @ terms.shift if self.is_debiased else None,
        )

    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays that a saved file keeps. The working covariance is left out where it follows from H."""
        arrays = {"cov": self.cov}
        for name in ("H", "J"):
            matrix = self.hessian_or_meat(name)
            if matrix is not None:
                arrays[name] = matrix
        if "H" not in arrays or self.is_debiased:
            arrays["working"] = self.working
        if self.is_debiased:
            arrays["shift"] = self.shift
        return arrays | self.reference._asdict()

    def __reduce__(self) -> Any:
        """A copy holds only the arrays, since the rows on the device would not keep their precision."""
        return Known.from_arrays, (self.arrays() if self.ready else {},)


class Known(StandardErrors):
    """Errors that are only arrays: those of a saved file, of some contrasts, or of a bootstrap.

    With neither `cov` nor `root`, they stand for a file that was saved without its covariance.

    Args:
        reference: the normal distribution by default.
        shift: given only for debiased estimates.
        root: [B, K], in place of a `cov` that is rootᵀ·root and might be too large to form.

    >>> Known(np.diag([4.0, 9.0])).of_contrasts(np.array([[1.0, -1.0]])).variances.tolist()
    [13.0]
    """

    def __init__(
        self,
        cov: np.ndarray | None = None,
        working: np.ndarray | None = None,
        reference: Reference | None = None,
        shift: np.ndarray | None = None,
        *,
        H: np.ndarray | None = None,
        J: np.ndarray | None = None,
        root: np.ndarray | None = None,
    ) -> None:
        self._cov = cov
        self._working = working
        self._reference = reference
        self._shift = shift
        self._matrices = {"H": H, "J": J}
        self._root = root

    __reduce__ = object.__reduce__

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Known":
        """The errors whose `arrays` are among these."""
        if "withheld" in arrays:
            return Withheld(arrays["withheld"].astype(bool))
        if "cov" not in arrays:
            return cls()
        reference = Reference(*(arrays[name] for name in Reference._fields))
        working = arrays.get("working")
        return cls(arrays["cov"], working, reference, arrays.get("shift"), H=arrays.get("H"), J=arrays.get("J"))

    @classmethod
    def withheld(cls, unknown: np.ndarray) -> "Known":
        """No error for the estimates of this mask, and an error of 0 for the others, which were held fixed."""
        return cls(root=np.where(unknown, np.nan, 0)[None])

    @property
    def ready(self) -> bool:
        return self._cov is not None or self._root is not None

    @cached_property
    def cov(self) -> np.ndarray:
        self._check_saved()
        return self._root.T @ self._root if self._root is not None else np.asarray(self._cov)

    @property
    def variances(self) -> np.ndarray:
        return super().variances if self._root is None else np.einsum("bk,bk->k", self._root, self._root)

    @property
    def reference(self) -> Reference:
        return self._reference or Reference.normal(len(self.variances))

    @cached_property
    def working(self) -> np.ndarray:
        if self._working is not None:
            return self._working
        hessian = self._matrices["H"]
        if hessian is None:
            return super().working
        estimated = np.ix_(self.variances > 0, self.variances > 0)
        inverse = np.zeros(hessian.shape)
        inverse[estimated] = np.linalg.inv(-hessian[estimated])
        return inverse

    @property
    def is_debiased(self) -> bool:
        return self._shift is not None

    @property
    def shift(self) -> Any:
        return 0.0 if self._shift is None else self._shift

    def hessian_or_meat(self, name: str) -> np.ndarray | None:
        self._check_saved()
        return self._matrices[name]

    def without(self, unknown: np.ndarray) -> "Known":
        """These errors, with none for the estimates of this mask."""
        return Known(blanked(self.cov, unknown), self.working, self.reference, self._shift)

    def shifted(self, shift: np.ndarray) -> "Known":
        """These errors, for debiased estimates that lie this far from the result's own."""
        return Known(self.cov, self.working, self.reference, shift)

    def _check_saved(self) -> None:
        if not self.ready:
            raise InputError("This fit was saved without its covariance. Refit, and use save(path, covariance=True).")


class Withheld(Known):
    """No error for any estimate of this mask, since the fit sought no optimum. A file keeps only the mask."""

    def __init__(self, unknown: np.ndarray) -> None:
        super().__init__(root=np.where(unknown, np.nan, 0)[None])
        self._unknown = unknown

    @cached_property
    def cov(self) -> np.ndarray:
        check_covariance_size(len(self._unknown))
        return blanked(np.zeros((len(self._unknown),) * 2), self._unknown)

    def of_parameters(self, places: np.ndarray) -> Known:
        return Withheld(self._unknown[places])

    def hessian_or_meat(self, name: str) -> np.ndarray | None:
        raise InputError(f"This fit sought no optimum, so it has no {name} and no standard errors. See its notes.")

    def arrays(self) -> dict[str, np.ndarray]:
        return {"withheld": self._unknown}


def blanked(cov: np.ndarray, unknown: Any) -> np.ndarray:
    """The covariance with NaN in the rows and columns of this mask."""
    return np.where(unknown | unknown[:, None], np.nan, cov) if unknown.any() else cov
