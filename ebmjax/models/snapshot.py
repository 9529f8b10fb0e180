"""A user's function as it was at one moment, whatever later becomes of the variables that it reads."""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

import jax

from ..errors import InputError
from .calling import Program, is_traced
from .jaxprs import fingerprint, inner_calls

Result = TypeVar("Result")

_taken: WeakValueDictionary[Hashable, "Snapshot"] = WeakValueDictionary()


def has_float64() -> bool:
    return jax.default_backend() != "tpu"


def in_clean_thread(work: Callable[[], Result]) -> Result:
    """`work()` in the widest precision, outside any `jit` or mesh of the caller's. JAX keeps those per thread."""

    device = jax.default_device.value

    def run() -> Result:
        with jax.default_device(device), jax.enable_x64(has_float64()), jax.default_matmul_precision("highest"):
            return work()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def _signature(arguments: tuple[Any, ...]) -> Hashable:
    """All that a trace depends on, besides the function."""
    leaves, structure = jax.tree.flatten(arguments)
    types = tuple(jax.typeof(leaf) if is_traced(leaf) else id(leaf) for leaf in leaves)
    return structure, types, jax.dtypes.canonicalize_dtype(float), jax.sharding.get_abstract_mesh()


def _has_own_derivatives(program: Program) -> bool:
    """Whether the user wrote a derivative rule. It stays Python code until it is needed, so no program holds it."""
    return any(kind in ("custom_jvp_call", "custom_vjp_call") for kind in inner_calls(program.jaxpr))


class Snapshot:
    """Calls go to the program that the function gave when the snapshot was taken.

    Arguments of other types need another trace, and the user's own derivative rules need their code. Both are refused
    if the function has changed in the meantime.
    """

    def __init__(self, function: Callable[..., Any], example: tuple[Any, ...], role: str, digest: str) -> None:
        self.function = function
        self.digest = digest
        self._example = example
        self._role = role
        self._jax_version = jax.__version__
        self._programs: dict[Hashable, Program] = {}

    @classmethod
    def of(cls, function: Callable[..., Any], example: tuple[Any, ...], role: str) -> "Snapshot":
        """Trace the function on these arguments. `role` names it in messages.

        An unchanged function gives the same object again, so that programs compiled for it are used again.
        """
        if isinstance(function, Snapshot):
            return function

        def take() -> Snapshot:
            program = Program.of(function, *example)
            digest = fingerprint(program.jaxpr)
            snapshot = _taken.setdefault((id(function), role, digest), cls(function, example, role, digest))
            snapshot._programs.setdefault(_signature(example), program)
            return snapshot

        return in_clean_thread(take)

    def __call__(self, *arguments: Any) -> Any:
        return self.program(*arguments)(*arguments)

    def program(self, *arguments: Any) -> Program:
        """The trace for arguments of these types."""
        signature = _signature(arguments)
        program = self._programs.get(signature)
        if program is None or _has_own_derivatives(program):
            self._check_unchanged()
        if program is None:
            with jax.default_matmul_precision("highest"):
                program = self._programs[signature] = Program.of(self.function, *arguments)
        return program

    @property
    def reads_tracer(self) -> bool:
        """Whether the function captured a variable of the caller's own `jit`, `vmap` or `grad`."""
        constants = (constant for program in self._programs.values() for constant in program.jaxpr.consts)
        return any(isinstance(constant, jax.core.Tracer) for constant in constants)

    def _check_unchanged(self) -> None:
        if self._jax_version != jax.__version__:  # it was pickled, and digests do not compare across versions
            return
        if in_clean_thread(lambda: fingerprint(Program.of(self.function, *self._example).jaxpr)) != self.digest:
            raise InputError(
                f"The {self._role} has changed since the fit began: it reads a variable or an array that now has "
                "another value, or it draws random numbers. Restore the value, or fit again. To give each function "
                "its own value, bind it with functools.partial."
            )

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A program cannot be pickled, so the copy traces the function again, and checks that it is the same."""
        return vars(self) | {"_programs": {}}
