"""Ctrl-C while a compiled program is calling back into Python, as it does to fetch streamed rows."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import jax


@contextmanager
def interruptible() -> Iterator[None]:
    """Keep Ctrl-C a KeyboardInterrupt. JAX would log one that comes during a callback, and raise its own error."""

    def is_worth_logging(record: logging.LogRecord) -> bool:
        return not (record.exc_info and record.exc_info[0] is KeyboardInterrupt)

    logger = logging.getLogger(jax.pure_callback.__module__)
    logger.addFilter(is_worth_logging)
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # JAX keeps nothing of the interrupt but its traceback, as text.
        first_line = str(error).partition("\n")[0]
        if "callback" in first_line.lower() and "\nKeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        raise
    finally:
        logger.removeFilter(is_worth_logging)
