"""Map and reduce over the partitions of a large table, either sequentially in this process or on a Dask cluster."""

import os
import pickle
import shutil
import sys
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
lazy from dask.delayed import Delayed, delayed
lazy from distributed import Client, Future

from gapmix.parallel.threads import prefetch_items
from gapmix.utils.arrays import map_arrays
from gapmix.utils.progress import report_progress

_MAX_BYTES_IN_MEMORY = 400 << 20
_BUFFER_ALIGNMENT = 64

type _Combiner[Result] = Callable[[Result, Result], Result]


class Partitions(ABC):
    """A sequence of partitions. Mapped functions must be defined at module level, so that they can be pickled."""

    @abstractmethod
    def map_and_persist(self, function: Callable[..., object], *arguments: object) -> Partitions:
        """Apply ``function(partition, *arguments)`` to each partition, and store each result on its worker."""

    @abstractmethod
    def map_reduce(self, combine: _Combiner[Any], function: Callable[..., object], *arguments: object) -> Any:
        """Apply `function` to each partition, and combine the results in order. Results that are None are skipped."""

    def map_and_cache(self, function: Callable[..., object], *arguments: object) -> Partitions:
        """Return equivalent partitions: cached copies made by `function`, if that avoids reading them again."""
        return self

    def map_sum(self, function: Callable[..., object], *arguments: object) -> Any:
        """Sum the nested tuples of arrays that `function` returns for the partitions."""
        return self.map_reduce(_add_nested, function, *arguments)


def _add_nested[Nested](first: Nested, second: Nested) -> Nested:
    return map_arrays(np.add, first, second)


def _combine_optional[Result](combine: _Combiner[Result], first: Result | None, second: Result | None) -> Result | None:
    if first is None:
        return second
    if second is None:
        return first
    return combine(first, second)


def _reduce_optional[Result](combine: _Combiner[Result], results: Iterable[Result | None]) -> Result | None:
    return reduce(partial(_combine_optional, combine), results, None)


def _apply_unless_none(partition: object, function: Callable[..., object], arguments: Sequence[object]) -> object:
    return None if partition is None else function(partition, *arguments)


class LocalPartitions(Partitions):
    """Partitions that `read_partitions` yields anew for each map. Stored results spill to disk past a memory limit."""

    def __init__(self, read_partitions: Callable[[], Iterable[object]]) -> None:
        self._read_partitions = read_partitions

    def map_reduce(self, combine: _Combiner[Any], function: Callable[..., object], *arguments: object) -> Any:
        return _reduce_optional(combine, self._iter_results(function, arguments))

    def map_and_persist(self, function: Callable[..., object], *arguments: object) -> LocalPartitions:
        return self._store_results(function, arguments, _MAX_BYTES_IN_MEMORY)

    def map_and_cache(self, function: Callable[..., object], *arguments: object) -> LocalPartitions:
        return self._store_results(function, arguments, _MAX_BYTES_IN_MEMORY // 10)

    def _iter_results(self, function: Callable[..., object], arguments: Sequence[object]) -> Iterator[object]:
        for partition in prefetch_items(self._read_partitions()):
            report_progress()
            yield _apply_unless_none(partition, function, arguments)

    def _store_results(
        self, function: Callable[..., object], arguments: Sequence[object], max_bytes: int
    ) -> LocalPartitions:
        spill_directory = tempfile.mkdtemp(prefix="gapmix-")
        results: list[object] = []

        def iter_stored() -> Iterator[object]:
            for result in results:
                yield result.load_object() if isinstance(result, _SpilledObject) else result

        partitions = LocalPartitions(iter_stored)
        weakref.finalize(partitions, shutil.rmtree, spill_directory, ignore_errors=True)
        n_bytes = 0
        for result in self._iter_results(function, arguments):
            buffers: list[pickle.PickleBuffer] = []
            pickled = pickle.dumps(result, protocol=5, buffer_callback=buffers.append)
            n_bytes += len(pickled) + sum(buffer.raw().nbytes for buffer in buffers)
            if n_bytes <= max_bytes:
                results.append(result)
            else:
                results.append(_SpilledObject(os.path.join(spill_directory, str(len(results))), pickled, buffers))
        return partitions


class _SpilledObject:
    """An object that is stored in a private temporary file, and memory-mapped only while it is in use."""

    def __init__(self, path: str, pickled: bytes, buffers: list[pickle.PickleBuffer]) -> None:
        self.path = path
        self.byte_ranges: list[slice] = []
        with open(path, "wb") as file:
            for buffer in [pickle.PickleBuffer(pickled), *buffers]:
                start = file.tell()
                self.byte_ranges.append(slice(start, start + file.write(buffer)))
                file.write(bytes(_BUFFER_ALIGNMENT - file.tell() % _BUFFER_ALIGNMENT))
            file.write(b"\0")

    def load_object(self) -> object:
        memory_map = np.memmap(self.path, mode="c")
        pickled, *buffers = (memory_map[byte_range] for byte_range in self.byte_ranges)
        return pickle.loads(pickled.data, buffers=buffers)


class ClusterPartitions(Partitions):
    """Partitions as Dask tasks or futures. Dask keeps their task graph, so it recomputes those of a lost worker."""

    def __init__(self, client: Client, partitions: Sequence[Delayed | Future]) -> None:
        self._client = client
        self._partitions = partitions

    def map_and_persist(self, function: Callable[..., object], *arguments: object) -> ClusterPartitions:
        return ClusterPartitions(self._client, self._submit_tasks(function, arguments))

    def map_sum(self, function: Callable[..., object], *arguments: object) -> Any:
        return _reduce_optional(_add_nested, self._client.gather(self._submit_tasks(function, arguments)))

    def map_reduce(self, combine: _Combiner[Any], function: Callable[..., object], *arguments: object) -> Any:
        futures = self._submit_tasks(function, arguments)
        while len(futures) > 1:  # results may be large, so the workers combine them pairwise
            pairs = zip(futures[::2], futures[1::2], strict=False)
            unpaired = futures[len(futures) // 2 * 2 :]
            futures = [self._client.submit(_combine_optional, combine, *pair, pure=False) for pair in pairs] + unpaired
        return futures[0].result()

    def _submit_tasks(self, function: Callable[..., object], arguments: Sequence[object]) -> list[Future]:
        task = _PickledTask(function, arguments)
        if isinstance(self._partitions[0], Delayed):
            return list(self._client.compute([delayed(task, pure=False)(partition) for partition in self._partitions]))
        return list(self._client.map(task, self._partitions, pure=False))


class _PickledTask:
    """A function and its arguments, pickled once. This also prevents Dask from traversing the arguments."""

    def __init__(self, function: Callable[..., object], arguments: Sequence[object]) -> None:
        self.__name__ = "gapmix"
        self.payload = pickle.dumps((function, arguments))

    def __call__(self, partition: object) -> object:
        return _apply_unless_none(partition, *pickle.loads(self.payload))


def get_dask_client() -> Client | None:
    """Return the Dask client that the user has started, or None. gapmix never starts a client implicitly."""
    if "distributed" not in sys.modules:
        return None
    try:
        return sys.modules["distributed"].get_client()
    except ValueError:
        return None


def make_partitions_from_tasks(tasks: Sequence[Delayed]) -> Partitions:
    """Return partitions for Dask tasks, which run on the user's cluster if there is one, and otherwise sequentially."""
    client = get_dask_client()
    if client is not None:
        return ClusterPartitions(client, tasks)
    return LocalPartitions(lambda: (task.compute(scheduler="synchronous") for task in tasks))
