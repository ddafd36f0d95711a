"""Iteration utilities: batching, prefetching in threads, and a progress bar."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from aggnn.runtime import distributed
from aggnn.runtime.profiling import record_range

stderr_console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


def iterate_batches[T](items: Iterable[T], batch_size: int) -> Iterator[list[T]]:
    """Yield `items` in lists of `batch_size`. The last list may be shorter."""
    return map(list, batched(items, batch_size))


def prefetch_items[T, U](
    load: Callable[[T], U], items: Iterable[T], thread_count: int, min_depth: int = 0
) -> Iterator[U]:
    """Yield `load(item)` for each of `items` in order, computed in advance by `thread_count` threads.

    The prefetch depth is two items for each thread, and at least `min_depth`. Threads suffice, since Pillow decodes and
    resizes without the GIL.
    """
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(load, item))
            if len(pending) > max(2 * thread_count, min_depth):
                yield _wait_for_result(pending.popleft())
        while pending:
            yield _wait_for_result(pending.popleft())
    finally:
        pool.shutdown(cancel_futures=True)


@record_range("waiting for data")
def _wait_for_result[U](future: Future[U]) -> U:
    return future.result()


def track_progress[T](items: Iterable[T], title: str, total: int | None) -> Iterator[T]:
    """Yield `items`. If stderr is a terminal, rank 0 shows a progress bar with `title`, out of `total` if known."""
    if not stderr_console.is_terminal or distributed.get_rank():
        yield from items
        return
    columns = TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=stderr_console, transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, total)
