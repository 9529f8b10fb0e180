"""Work in other threads has the caller's settings, and changes none of the process's."""

import io
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import matplotlib
import pytest

import ebmjax as ebm
from ebmjax.errors import collected_warnings, warn
from ebmjax.plot.canvas import canvas, save
from ebmjax.runtime.threads import in_parallel


def test_workers_have_the_callers_jax_settings():
    def settings(_):
        names = ["default_device", "enable_x64", "default_matmul_precision", "numpy_rank_promotion", "disable_jit"]
        return [jax.config.values[f"jax_{name}"] for name in names]

    device = jax.devices()[-1]
    with (
        jax.default_device(device),
        jax.enable_x64(True),
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("raise"),
        jax.disable_jit(),
    ):
        assert list(in_parallel(settings, range(4))) == [[device, True, "highest", "raise", True]] * 4


def test_the_caller_collects_its_workers_warnings():
    with collected_warnings() as collected:
        list(in_parallel(warn, "abcd"))
    assert sorted(collected) == list("abcd")


def test_threads_that_overlap_in_collecting_do_not_mute_warnings():
    """The first to enter is the first to leave, which is the order that `catch_warnings` cannot undo."""
    first_entered, second_entered, first_left = (threading.Event() for _ in range(3))

    def first():
        with collected_warnings() as collected:
            first_entered.set()
            assert second_entered.wait(60)
            warn("first")
        first_left.set()
        return collected

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(first)
        assert first_entered.wait(60)
        with pytest.raises(ebm.FitWarning, match="meanwhile"):
            warn("meanwhile")
        with collected_warnings() as collected:
            second_entered.set()
            assert first_left.wait(60)
            warn("second")
    assert (other.result(), collected) == (["first"], ["second"])
    with pytest.raises(ebm.FitWarning, match="afterwards"):
        warn("afterwards")


def test_saving_figures_swaps_no_filters_and_leaves_matplotlib_as_it_was():
    filters, size = warnings.filters, matplotlib.rcParams["font.size"]

    def draw(_):
        swapped = []
        with canvas(1, 1, None) as figure:
            figure.text(0, 0, "漢")  # the font lacks it, and that warning would be an error here
        figure.canvas.mpl_connect("draw_event", lambda event: swapped.append(warnings.filters is not filters))
        save(figure, io.BytesIO(), "png")
        return set(swapped)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(draw, range(8))) == [{False}] * 8
    assert matplotlib.rcParams["font.size"] == size
