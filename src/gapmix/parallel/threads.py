"""Map functions over a shared thread pool, with results that do not depend on the number of threads."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from numbers import Integral

import numpy as np
lazy from joblib import cpu_count
lazy from threadpoolctl import ThreadpoolController

from gapmix.utils.arrays import map_arrays
from gapmix.utils.errors import InputError, make_worker_context

_MAX_POOL_THREADS = 256

_n_threads: ContextVar[int] = ContextVar("n_threads", default=1)
_task_exceptions: ContextVar[Sequence[BaseException]] = ContextVar("task_exceptions", default=())

_is_polars_used = False
_is_forked_after_polars_use = False


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=_MAX_POOL_THREADS, thread_name_prefix="gapmix")


def _submit_to_pool[Result](function: Callable[[], Result]) -> Future[Result]:
    return _get_pool().submit(make_worker_context().run, function)


def _reset_after_fork() -> None:
    """Discard the thread pool in a child process, because threads do not survive a fork."""
    global _is_forked_after_polars_use
    _get_pool.cache_clear()
    _is_forked_after_polars_use = _is_polars_used


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def check_polars_fork_safety() -> None:
    """Raise `RuntimeError` if Polars would deadlock, waiting for the threads of a parent process."""
    global _is_polars_used
    if _is_forked_after_polars_use:
        raise RuntimeError(
            "Polars, which gapmix uses for files and Polars frames, deadlocks in a process that was started by fork "
            "after its parent used Polars. Use multiprocessing.get_context('spawn') or 'forkserver'."
        )
    _is_polars_used = True


@cache
def _count_cores() -> int:
    return int(cpu_count())  # respects affinity masks and container quotas


@contextmanager
def limit_threads(n_jobs: int | None) -> Iterator[None]:
    """Set the number of threads for maps in the block: -1 is all cores, -2 is all but one, and None is one."""
    if n_jobs is None:
        n_jobs = 1
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise InputError(f"n_jobs must be a positive number of threads, or -1 for all cores; got {n_jobs!r}.")
    with _n_threads.set(int(n_jobs) if n_jobs > 0 else max(1, _count_cores() + 1 + int(n_jobs))):
        yield


class _BlasThreadLimiter:
    """Limits BLAS to one thread. It is reference-counted, so the last user to exit restores the original limits."""

    def __init__(self) -> None:
        self.libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        self.lock = threading.Lock()
        self.reference_count = 0
        self.original_limits: list[int] = []

    def __enter__(self) -> None:
        with self.lock:
            if not self.reference_count:
                self.original_limits = [library.get_num_threads() for library in self.libraries]
                for library in self.libraries:
                    library.set_num_threads(1)
            self.reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.reference_count -= 1
            if not self.reference_count:
                for library, limit in zip(self.libraries, self.original_limits, strict=True):
                    library.set_num_threads(limit)


@cache
def limit_blas_threads() -> _BlasThreadLimiter:
    """Return a context manager that limits BLAS to one thread, to avoid oversubscription inside the pool."""
    return _BlasThreadLimiter()


def raise_if_cancelled() -> None:
    """Raise `CancelledError` if another task of the enclosing map has failed or was interrupted."""
    if _task_exceptions.get():
        raise CancelledError


def map_in_threads[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], parallel: bool = True
) -> list[Result]:
    """Return ``[function(task) for task in tasks]``, computed by the calling thread and the pool.

    A nested map runs serially on its task's thread. Pass ``parallel=False`` for tasks that cost less than waking a
    thread.
    """
    n_threads = min(_n_threads.get(), len(tasks))
    if n_threads <= 1 or not parallel:
        return [function(task) for task in tasks]
    results: dict[int, Result] = {}
    exceptions: list[BaseException] = []
    task_indices = itertools.count()
    lock = threading.Lock()

    def process_tasks() -> None:
        _n_threads.set(1)
        _task_exceptions.set(exceptions)
        try:
            while not exceptions:
                with lock:
                    index = next(task_indices)
                if index >= len(tasks):
                    return
                results[index] = function(tasks[index])
        except BaseException as exception:
            exceptions.append(exception)

    futures = [_submit_to_pool(process_tasks) for _ in range(n_threads - 1)]
    try:
        copy_context().run(process_tasks)
        for future in futures:
            if not future.cancel():
                future.result()
    except BaseException as exception:
        exceptions.append(exception)
    if exceptions:
        raise exceptions[0]
    return [results[index] for index in range(len(tasks))]


def sum_in_threads[Task, Result](function: Callable[[Task], Result], tasks: Sequence[Task]) -> Result:
    """Sum the nested tuples of arrays that `function` returns, always in the order of `tasks`."""
    if len(tasks) == 1:
        return function(tasks[0])
    pending_results: dict[int, Result] = {}
    total: Result | None = None
    n_added = 0
    lock = threading.Lock()

    # Each result is added as soon as its predecessors have been, so few results are in memory at a time.
    def accumulate_result(index: int) -> None:
        nonlocal total, n_added
        result = function(tasks[index])
        with lock:
            pending_results[index] = result
            while n_added in pending_results:
                term = pending_results.pop(n_added)
                total = term if total is None else map_arrays(np.add, total, term)
                n_added += 1

    map_in_threads(accumulate_result, range(len(tasks)))
    assert total is not None, "tasks must not be empty"
    return total


def prefetch_items[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Yield `items`. If more than one thread is allowed, a pool thread fetches the next item in the meantime."""
    if _n_threads.get() <= 1:
        yield from items
        return
    iterator = iter(items)

    def fetch_next() -> list[Item]:
        return list(itertools.islice(iterator, 1))

    future = _submit_to_pool(fetch_next)
    while fetched := future.result():
        future = _submit_to_pool(fetch_next)
        yield fetched.pop()  # popping leaves the consumer with the only reference


def make_slices(size: int, step: int) -> list[slice]:
    """Split ``range(size)`` into slices of length `step`. The last slice may be shorter."""
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]
