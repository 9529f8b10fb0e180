from contextlib import contextmanager

import jax


@contextmanager
def compilations():
    """A list that gains an entry each time JAX compiles a program."""
    compiled = []

    def listener(event, seconds, **_):
        if "backend_compile" in event:
            compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
