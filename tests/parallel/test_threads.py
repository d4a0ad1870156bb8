import multiprocessing
import threading
import time
from concurrent.futures import CancelledError

import numpy as np
import pytest

from gapmix.parallel.threads import limit_threads, map_in_threads, raise_if_cancelled, sum_in_threads


def compute_sum(n_jobs):
    numbers = np.random.default_rng(0).normal(size=(200, 3)) * np.geomspace(1, 1e12, 200)[:, None]
    with limit_threads(n_jobs):
        return sum_in_threads(lambda index: (numbers[index],), range(200))[0].tolist()


def test_sum_in_threads_is_bit_identical_for_any_thread_count():
    assert compute_sum(1) == compute_sum(2) == compute_sum(7)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")
def test_sum_in_threads_works_after_fork():
    expected = compute_sum(3)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(compute_sum, (3,)).get(timeout=60) == expected


def test_map_in_threads_cancels_other_tasks_on_interrupt():
    barrier = threading.Barrier(2, timeout=60)
    cancelled_tasks = []

    def run_task(index):
        barrier.wait()
        if index == 1:
            raise KeyboardInterrupt
        try:
            for _ in range(3000):
                raise_if_cancelled()
                time.sleep(0.01)
        except CancelledError:
            cancelled_tasks.append(index)
            raise

    with limit_threads(2), pytest.raises(KeyboardInterrupt):
        map_in_threads(run_task, range(4))
    assert cancelled_tasks == [0]
