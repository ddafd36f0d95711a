"""Prefetching of training steps, in threads or in the worker processes of a `DataLoader`."""

import logging
import multiprocessing
import os
import pickle
import signal
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from threading import Thread, Timer

import torch
from torch.utils.data import DataLoader, Dataset

from aggnn.errors import InputError
from aggnn.runtime.prefetch import prefetch_items
from aggnn.runtime.profiling import record_range

_SIGTERM_GRACE_SECONDS = 1.0


class StepLoader[T]:
    """Loads the items of a dataset that is indexed by step, in order and ahead of their use.

    Threads are the default: `DataLoader` has none, and spawning one of its workers takes 2 to 3 s.

    Args:
        dataset: The items. It must be picklable if `worker_count` is positive.
        thread_count: The number of threads, used if there are no workers or one of them has failed.
        worker_count: The number of worker processes. They start with the first epoch and serve all later ones.
    """

    def __init__(self, dataset: Dataset[T], thread_count: int, worker_count: int) -> None:
        self._dataset, self._thread_count, self._worker_count = dataset, thread_count, worker_count
        self._steps: list[int] = []
        self._loader: DataLoader[T] | None = None
        if worker_count:
            self._loader = DataLoader(
                dataset,
                batch_size=None,
                sampler=self._steps,
                num_workers=worker_count,
                collate_fn=pickle.dumps,  # shared memory is scarce in containers, and takes 2.5x the CPU time
                worker_init_fn=_initialize_worker,
                multiprocessing_context="spawn",  # forking is unsafe once CUDA or OpenMP is initialized
                generator=torch.Generator(),  # preserves the global random state
                persistent_workers=True,
            )

    def load_steps(self, steps: range) -> Iterator[T]:
        """Yield the item of each of `steps`. An `InputError` of the dataset is raised at its step, unchanged."""
        self._steps[:], loaded_count = steps, 0
        if self._loader is not None:
            try:
                # DataLoader adds a traceback to the message. The threads raise the error again, without one.
                with suppress(InputError):
                    items: Iterator[bytes] = iter(self._loader)
                    # A signal can kill a worker that is still starting, so wait for one item from each.
                    items = chain(list(islice(items, self._worker_count)), items)
                    for _ in steps:
                        with record_range("waiting for data"):
                            item = pickle.loads(next(items))
                        yield item
                        loaded_count += 1
            except (OSError, RuntimeError):
                logging.getLogger("aggnn").warning("a data loader worker failed; loading continues in the main process")
                self._loader, items = None, iter(())  # dropping both references shuts down the other workers
        yield from prefetch_items(self._dataset.__getitem__, steps[loaded_count:], self._thread_count)


def _initialize_worker(worker_id: int) -> None:
    """Make a worker outlast SIGINT and SIGTERM, but not its parent.

    A scheduler signals all processes at once. With DataLoader's own handlers the worker is killed by the signal, which
    raises `RuntimeError` in the main process before it has saved a checkpoint.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: Timer(_SIGTERM_GRACE_SECONDS, os._exit, [0]).start())
    Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent does. DataLoader's watchdog notices that too, but then blocks on the full result queue."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)
