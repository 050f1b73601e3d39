"""Overlapping the making, the processing and the use of a stream of blocks."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tcompiler.native.host import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

# One thread makes the items and one uses the results, so more workers would only wait.
_MOST_WORKERS = 8


def map_ahead(
    function: Callable[[Item], Result], items: Iterator[Item]
) -> Generator[Result, None, None]:
    """`map`, with a few items in hand on other threads. Results and errors keep their order.

    Neither items nor results may be None. Close the generator to stop the threads.
    """
    workers = min(usable_cores(), _MOST_WORKERS)
    # Starting threads would double the time for a file of one block.
    yield from map(function, itertools.islice(items, 1 if workers > 1 else None))
    if (second := next(items, None)) is None:
        return
    items = itertools.chain([second], items)

    def process(made: Future[Item | None]) -> Result | None:
        item = made.result()
        return None if item is None else function(item)

    with ThreadPoolExecutor(1) as maker, ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Result | None]] = deque()
        while True:
            while len(pending) < workers + 2:
                made = _submitted(maker, lambda: next(items, None))
                pending.append(_submitted(pool, functools.partial(process, made)))
            if (result := pending.popleft().result()) is None:
                return
            yield result


def _submitted(pool: ThreadPoolExecutor, work: Callable[[], Result]) -> Future[Result]:
    """Where no thread may start, as at exit or under a memory cap, this one does the work."""
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    try:
        pool.submit(run)
    except RuntimeError:
        # Earlier work comes first, and a thread that did start may take this too.
        pool.shutdown()
        if not future.done():
            run()
    return future
