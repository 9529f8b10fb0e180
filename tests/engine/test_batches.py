"""The batch driver keeps the items' order and one shape, and holds few items at a time."""

import threading
from itertools import count, islice

import numpy as np
import pytest

from ebmjax.engine.batches import concatenated, itemwise, map_batches


@pytest.mark.parametrize("items", [range(3, 10), np.arange(3, 10), list(range(3, 10))], ids=type)
@pytest.mark.parametrize("pad", [True, False])
def test_results_are_in_order_and_hold_no_padding(items, pad):
    widths = []
    reports = []

    def powers(batch):
        widths.append(len(batch))
        return {"squares": np.square(batch), "pairs": np.outer(batch, [1, -1])}

    results = concatenated(map_batches(powers, items, width=3, pad=pad, report=reports.append), 7)
    assert results["squares"].tolist() == [k**2 for k in range(3, 10)]
    assert results["pairs"].tolist() == [[k, -k] for k in range(3, 10)]
    assert sorted(widths) == ([3, 3, 3] if pad else [1, 3, 3])
    assert reports == [3, 6, 7]


def test_a_generator_is_read_only_a_little_ahead():
    items = count()
    assert len(list(islice(map_batches(np.array, items, width=2), 3))) == 3
    assert next(items) < 30


def test_serial_batches_run_in_the_callers_thread():
    threads = map_batches(itemwise(lambda _: threading.get_ident()), range(5), serial=True)
    assert set(concatenated(threads, 5).tolist()) == {threading.get_ident()}
