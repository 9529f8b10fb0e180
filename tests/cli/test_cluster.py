import jax
import pytest

from ebmjax.cli.cluster import join
from ebmjax.errors import InputError


def test_a_distributed_run_turns_the_cache_off_before_it_joins(monkeypatch):
    cache_settings = []

    def initialize(*_):
        cache_settings.append(jax.config.jax_enable_compilation_cache)
        raise ValueError("no cluster")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    before = jax.config.jax_enable_compilation_cache
    try:
        jax.config.update("jax_enable_compilation_cache", True)
        with pytest.raises(InputError):
            join(True)
    finally:
        jax.config.update("jax_enable_compilation_cache", before)
    assert cache_settings == [False]
