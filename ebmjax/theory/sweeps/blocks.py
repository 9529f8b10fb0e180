"""The results of a sweep for a batch of models, and the user's statistics among them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...engine.factor import inverse_by_cholesky, sandwich
from ...errors import InputError, listing
from ...models import Model
from ...runtime.programs import program
from ..covariance.sigma import SigmaStatus

STATUS_NAMES = tuple(status.name.lower() for status in SigmaStatus)


class SweepPoint(NamedTuple):
    """One model of a sweep, as a statistic sees it.

    It has the model's `params`, and each estimator's `H`, `J`, `sigma` and `log_det` under the estimator's label.
    """

    params: Any
    H: dict[str, Array]
    J: dict[str, Array]
    sigma: dict[str, Array]
    log_det: dict[str, Array]


class Block(NamedTuple):
    """The results for B models and E estimators.

    Attributes:
        log_det: log det Σ, [B, E].
        codes: the values of `SigmaStatus`, [B, E].
        errors: the Monte Carlo errors of `log_det`, [B, E]. In an exact sweep they have no columns.
        statistics: the values of each of the user's statistics, [B, …].
    """

    log_det: np.ndarray
    codes: np.ndarray
    errors: np.ndarray
    statistics: list[np.ndarray]

    @classmethod
    def empty(cls, models: int, estimators: int, shapes: Mapping[str, tuple[int, ...]], sampled: bool) -> "Block":
        """A block of zeros, with room for statistics of these shapes."""
        return cls(
            log_det=np.zeros((models, estimators)),
            codes=np.zeros((models, estimators), np.int8),
            errors=np.zeros((models, estimators if sampled else 0)),
            statistics=[np.zeros((models, *shape)) for shape in shapes.values()],
        )

    def arrays(self) -> list[np.ndarray]:
        """Views of the results with two axes each, in the order of the CSV file's columns."""
        return [self.log_det, self.codes, self.errors, *(values.reshape(len(values), -1) for values in self.statistics)]

    def put(self, start: int, part: "Block") -> None:
        """Copy `part` into this block, from the model numbered `start` on."""
        for target, source in zip(self.arrays(), part.arrays(), strict=True):
            target[start : start + len(source)] = source


class Batch(Protocol):
    """The computation of one batch of a sweep. `width` and `serial` are the options that it needs of `map_batches`."""

    width: int
    serial: bool

    def __call__(self, thetas: np.ndarray, numbers: np.ndarray) -> Block:
        """The results for these parameter vectors [width, P], which have these numbers in the sweep."""


class Statistics:
    """The user's functions of a `SweepPoint`, applied to a batch. `shapes` holds the shape of each one's value."""

    def __init__(
        self,
        model: Model,
        labels: list[str],
        functions: Mapping[str, Callable[[SweepPoint], Any]],
        free: np.ndarray,
        dtype: np.dtype,
    ) -> None:
        self._model = model
        self._labels = labels
        self._functions = functions
        self._free = free
        self._dtype = dtype
        # One model at a time, since a statistic may call LAPACK, and on a CPU two batched calls at once can hang.
        self._compiled = program(lambda *batch: lax.map(self._of_one_model, batch))
        matrices = jax.ShapeDtypeStruct((1, len(labels), model.size, model.size), dtype)
        example = (np.zeros((1, model.size), dtype), matrices, matrices, np.zeros((1, len(labels)), dtype))
        values = jax.eval_shape(self._compiled, *example) if functions else []
        self.shapes = {str(name): value.shape[1:] for name, value in zip(functions, values, strict=True)}

    def __call__(self, thetas: np.ndarray, hessians: Any, meats: Any, log_det: np.ndarray) -> list[np.ndarray]:
        """Each statistic's values, from θ [B, P], H and J [B, E, P, P], and log det Σ [B, E]."""
        if not self._functions:
            return []
        values = self._compiled(thetas, *jax.device_get((hessians, meats)), log_det.astype(self._dtype))
        return [np.asarray(value, float) for value in values]

    def _of_one_model(self, arrays: tuple[Array, ...]) -> list[Array]:
        theta, hessians, meats, log_det = arrays
        sigmas = [
            jnp.where(jnp.isinf(value), jnp.nan, sandwich(inverse_by_cholesky(-hessian, self._free), meat))
            for hessian, meat, value in zip(hessians, meats, log_det, strict=True)
        ]
        by_label = (dict(zip(self._labels, each, strict=True)) for each in (hessians, meats, sigmas, log_det))
        point = SweepPoint(self._model.unflatten(theta), *by_label)
        try:
            values = [function(point) for function in self._functions.values()]
        except (KeyError, jax.errors.JAXTypeError) as error:
            raise InputError(
                f"A statistic failed with {type(error).__name__}: {str(error).splitlines()[0]}. Write it with "
                f"jax.numpy, and use the labels {listing(self._labels)}."
            ) from error
        if any(value is None or isinstance(value, Mapping | str) for value in values):
            raise InputError('A statistic must return a number or an array, such as m.sigma["pl"].')
        return [jnp.asarray(value) for value in values]
