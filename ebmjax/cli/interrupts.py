"""Makes Ctrl-C always end the command.

Python drops a KeyboardInterrupt that comes while the garbage collector runs JAX's callback, and a library that is
being imported may swallow one, or turn it into another error.
"""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_INTERRUPTED = 130  # the shell's exit code for Ctrl-C
_SECONDS_BETWEEN_REPEATS = 0.1


def _is_stopping() -> bool:
    """True if a KeyboardInterrupt is being handled, so that the code now running is cleaning up after it."""
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


@contextmanager
def insistent_interrupts() -> Iterator[None]:
    """Repeat a Ctrl-C until it gets through, and then exit with code 130. Enter it in the main thread."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:  # A background job ignores Ctrl-C.
        yield
        return
    pressed = threading.Event()
    repeated = threading.Event()  # set while the signal that is on its way is our own repeat, and not the user's
    finished = threading.Event()
    report_unraisable = sys.unraisablehook

    def repeat() -> None:
        while not finished.wait(_SECONDS_BETWEEN_REPEATS):
            repeated.set()
            _thread.interrupt_main()

    def interrupt(number: int, frame: FrameType | None) -> None:
        if not pressed.is_set():
            pressed.set()
            threading.Thread(target=repeat, daemon=True).start()
        is_repeat = repeated.is_set()
        repeated.clear()
        if not is_repeat or not (finished.is_set() or _is_stopping()):
            raise KeyboardInterrupt

    def report_unless_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is not KeyboardInterrupt:
            report_unraisable(unraisable)

    signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = report_unless_interrupt
    try:
        yield
    finally:
        finished.set()
        if pressed.is_set():
            sys.exit(_INTERRUPTED)
