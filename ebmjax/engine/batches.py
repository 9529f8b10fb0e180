"""The one driver for many independent computations: refits, simulated tables, a sweep's models and EM's starts.

`map_batches` cuts the items into batches of one shape, so that one compiled program serves them all, and yields each
batch's results. `concatenated` joins those results, `itemwise` adapts a function of one item, and `counter` reports
the progress.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import jax
import numpy as np

from ..runtime.progress import Progress
from ..runtime.threads import in_parallel

# A pytree of arrays. In the results of a batch, the first axis of every array runs over the items.
Results = TypeVar("Results")


def map_batches(
    function: Callable[[Any], Results],
    items: Iterable[Any],
    *,
    width: int = 1,
    pad: bool = True,
    serial: bool = False,
    report: Callable[[int], None] | None = None,
) -> Iterator[Results]:
    """Apply `function` to `width` items at a time, and yield each batch's results in order, as NumPy arrays.

    The batches run on several threads, with the caller's JAX settings. Only a few are held at a time, so the items may
    come from a generator of any length. The generator runs in the caller's thread, so its draws keep their order.

    Args:
        function: maps a batch to a pytree of arrays whose first axis runs over the batch's items. A batch is a NumPy
            array if `items` is an array or a range, and otherwise a list.
        pad: whether to fill a short last batch by repeating its items. The repeats' results are dropped.
        serial: run one batch at a time, in the caller's thread. Use it if `function` makes batched LAPACK calls,
            since two at once can hang a CPU. Use it too if `function` shares each batch among several devices
            (see `batch_split`), since they must exchange their results in one order.
        report: called with the number of items done so far, once the caller has taken each batch's results.

    >>> [squares.tolist() for squares in map_batches(np.square, range(5), width=2)]
    [[0, 1], [4, 9], [16]]
    """

    def run(batch: Any) -> tuple[int, Results]:
        count = len(batch)
        results = jax.device_get(function(_padded(batch, width) if pad else batch))
        return count, jax.tree.map(lambda array: array[:count], results)

    done = 0
    for count, results in in_parallel(run, _batches(items, width), serial=serial):
        yield results
        done += count
        if report is not None:
            report(done)


def concatenated(batches: Iterable[Results], total: int) -> Results:
    """Join the results of batches that hold `total` items in all. Each batch is copied as it arrives, to save memory.

    All batches must give arrays of the same dtypes.

    >>> concatenated(map_batches(np.square, range(5), width=2), 5).tolist()
    [0, 1, 4, 9, 16]
    """
    joined: Any = None
    done = 0
    for results in batches:
        if joined is None:
            joined = jax.tree.map(lambda array: np.empty((total, *array.shape[1:]), array.dtype), results)
        parts = jax.tree.leaves(results)
        count = len(parts[0])
        for whole, part in zip(jax.tree.leaves(joined), parts, strict=True):
            whole[done : done + count] = part
        done += count
    assert done == total, "the batches must fill the arrays"
    return joined


def itemwise(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The function of a batch that calls `function` on each item in turn, and stacks the results.

    >>> concatenated(map_batches(itemwise(len), ["a", "bcd"]), 2).tolist()
    [1, 3]
    """

    def on_batch(batch: Any) -> Any:
        return jax.tree.map(lambda *values: np.stack(values), *map(function, batch))

    return on_batch


def counter(progress: Progress, template: str, total: int) -> Callable[[int], None]:
    """A `report` for `map_batches`. It shows the template, with `{}` replaced by a count such as "20 of 1,000"."""

    def report(done: int) -> None:
        progress.update(template.format(f"{done:,} of {total:,}"), done / total)

    return report


def _batches(items: Iterable[Any], width: int) -> Iterator[Any]:
    if isinstance(items, np.ndarray | range):
        for first in range(0, len(items), width):
            part = items[first : first + width]
            yield np.arange(part.start, part.stop, part.step) if isinstance(part, range) else part
        return
    remaining = iter(items)
    while batch := list(islice(remaining, width)):
        yield batch


def _padded(batch: Any, width: int) -> Any:
    if len(batch) == width:
        return batch
    places = np.arange(width) % len(batch)
    return batch[places] if isinstance(batch, np.ndarray) else [batch[place] for place in places]
