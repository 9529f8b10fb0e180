"""A user's function as it was at one moment, whatever later becomes of the variables that it reads."""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cached_property
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

import jax
import numpy as np

from ...errors import InputError
from .calling import Program, is_traced
from .jaxprs import fingerprint, inner_calls, largest_constant
from .python_callbacks import callback_result_types, can_return

Result = TypeVar("Result")
Arguments = list[tuple[Any, ...]]  # the arguments of several calls

# The snapshots that are still in use, so that an unchanged function gets the same one again.
_taken: WeakValueDictionary[Hashable, "Snapshot"] = WeakValueDictionary()


def has_float64() -> bool:
    """Whether the default device computes in float64, which a TPU does not."""
    return jax.default_backend() != "tpu"


def in_clean_thread(work: Callable[[], Result], wants_float64: bool = True) -> Result:
    """Run `work()` on a new thread, and so outside any `jit` or mesh of the caller's, which JAX keeps per thread.

    It runs in the device's widest precision if `wants_float64`, and otherwise in float32. The caller's `limits` hold.
    """
    x64 = wants_float64 and has_float64()
    device = jax.default_device.value

    def run() -> Result:
        with jax.default_device(device), jax.enable_x64(x64), jax.default_matmul_precision("highest"):
            return work()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(copy_context().run, run).result()


def _signature(arguments: tuple[Any, ...]) -> Hashable:
    """All that a trace depends on, besides the function."""
    leaves, structure = jax.tree.flatten(arguments)
    types = tuple(jax.typeof(leaf) if is_traced(leaf) else id(leaf) for leaf in leaves)
    return structure, types, jax.dtypes.canonicalize_dtype(float), jax.sharding.get_abstract_mesh()


def _has_custom_derivatives(program: Program) -> bool:
    """Whether the user wrote a derivative rule. It stays Python code until it is needed, so it can change."""
    return any(kind in ("custom_jvp_call", "custom_vjp_call") for kind in inner_calls(program.jaxpr))


def _reads_tracer(program: Program) -> bool:
    return any(isinstance(constant, jax.core.Tracer) for constant in program.jaxpr.consts)


class _Probe:
    """Detects a change in a function with Python callbacks, by the function's results on some fixed arguments."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments, wants_float64: bool) -> None:
        self._arguments = arguments
        self._wants_float64 = wants_float64
        self._program = in_clean_thread(lambda: Program.of(function, *arguments[0]), wants_float64)
        self.digest = self._digest_now()

    def has_changed(self) -> bool:
        return self._digest_now() != self.digest

    def _digest_now(self) -> str:
        """A digest of the program's results now. They are rounded, to be the same on another machine."""
        results = in_clean_thread(
            lambda: [self._program(*arguments) for arguments in self._arguments], self._wants_float64
        )
        with np.errstate(over="ignore"):
            return fingerprint([np.asarray(leaf).astype(np.float32) for leaf in jax.tree.leaves(results)])


class Snapshot:
    """A function that is frozen as the program that it gave when the snapshot was taken.

    Arguments of other types need another trace, and the user's derivative rules and callbacks need their Python code.
    Each of those uses raises `InputError` if the function has changed in the meantime.

    Attributes:
        digest: a hash of the program, of its constants and of its callbacks' results.
        analyses: what `analysis_of` has found in the function's programs.
    """

    refutes_shortcut = False  # whether the shortcut derived from this energy was found to be wrong
    refutes_graph = False  # the same, for its factor graph

    def __init__(
        self, function: Callable[..., Any], example: tuple[Any, ...], role: str, probes: Callable[[], Arguments]
    ) -> None:
        """Trace the function. This must run inside `in_clean_thread`, so use `Snapshot.of`."""
        program = Program.of(function, *example)
        self.function = function
        self.digest = fingerprint(program.jaxpr)
        self.analyses: dict[Hashable, Any] = {}
        self._example = example
        self._role = role
        self._jax_version = jax.__version__
        self._programs: dict[Hashable, Program] = {_signature(example): program}
        self._callback_types = frozenset(callback_result_types(program.jaxpr))
        self._probe_arguments = probes() if self._callback_types and not _reads_tracer(program) else []
        self._probe = _Probe(function, self._probe_arguments, self.runs_in_float64) if self._probe_arguments else None
        if self._probe:
            self.digest += self._probe.digest

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        example: tuple[Any, ...],
        role: str,
        probes: Callable[[], Arguments] | None = None,
    ) -> "Snapshot":
        """Trace the function on these arguments. `role` names it in messages.

        `probes` gives arguments of the same types, on which a change inside a callback would show. An unchanged
        function gives the same object again, so that programs compiled for it are used again.
        """
        if isinstance(function, Snapshot):
            return function
        latest = in_clean_thread(lambda: cls(function, example, role, probes or (lambda: [example])))
        key = (id(function), role, latest.digest)
        earlier = _taken.get(key)
        if earlier is None or (earlier._probe and earlier._probe.has_changed()):
            _taken[key] = latest
            return latest
        for signature, program in latest._programs.items():
            earlier._programs.setdefault(signature, program)
        return earlier

    @property
    def example(self) -> tuple[Any, ...]:
        """The arguments on which the function was first traced."""
        return self._example

    @property
    def runs_in_float64(self) -> bool:
        """False if a callback would then return a type that JAX cannot take from it."""
        return can_return(self._callback_types)

    def __call__(self, *arguments: Any) -> Any:
        if jax.enable_x64.value and not self.runs_in_float64:
            raise InputError(
                f"A callback in the {self._role} returns a 64-bit type here, where x is float64. JAX allows that only "
                'if your program begins with jax.config.update("jax_enable_x64", True). Add that line, or have the '
                "callback return float32."
            )
        return self.program(*arguments)(*arguments)

    def program(self, *arguments: Any) -> Program:
        """The trace for arguments of these types."""
        signature = _signature(arguments)
        program = self._programs.get(signature)
        if program is None or _has_custom_derivatives(program):
            self._check_unchanged()
        if program is None:
            with jax.default_matmul_precision("highest"):
                program = self._programs[signature] = Program.of(self.function, *arguments)
        return program

    @property
    def reads_tracer(self) -> bool:
        """Whether the function captured a variable of the caller's own `jit`, `vmap` or `grad`."""
        return any(map(_reads_tracer, self._programs.values()))

    @property
    def largest_constant(self) -> int:
        """The number of entries in the largest array that the function captured."""
        return max((largest_constant(program.jaxpr) for program in list(self._programs.values())), default=0)

    @cached_property
    def refuted(self) -> "Snapshot":
        """A copy that marks the derived shortcut as wrong. It is another key for compiled programs."""
        return self._marked(refutes_shortcut=True)

    @cached_property
    def with_refuted_graph(self) -> "Snapshot":
        """A copy that marks the derived factor graph as wrong."""
        return self._marked(refutes_graph=True)

    def _marked(self, **marks: bool) -> "Snapshot":
        duplicate = object.__new__(Snapshot)
        vars(duplicate).update(vars(self), **marks)
        for cached_copy in ("refuted", "with_refuted_graph"):
            vars(duplicate).pop(cached_copy, None)
        return duplicate

    def check_callbacks(self) -> None:
        """Raise `InputError` if a callback now gives other results, since compiled programs call its current code."""
        if self._probe is None and self._probe_arguments:  # the snapshot was pickled
            self._check_unchanged()
        elif self._probe is not None and self._probe.has_changed():
            raise self._changed()

    def _check_unchanged(self) -> None:
        if self._jax_version != jax.__version__:  # a pickled digest from another JAX cannot be compared
            return
        latest = in_clean_thread(lambda: Snapshot(self.function, self._example, self._role, self._probe_arguments.copy))
        if latest.digest != self.digest:
            raise self._changed()

    def _changed(self) -> InputError:
        return InputError(
            f"The {self._role} has changed since the fit began: it reads a variable or an array that now has another "
            "value, or it draws random numbers. Restore the value, or fit again. To give each function its own value, "
            "bind it with functools.partial."
        )

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A program cannot be pickled, so the copy traces the function again, and checks that it is the same."""
        return vars(self) | {"_programs": {}, "_probe": None, "analyses": {}}
