"""A bounded cache that the threads of a worker share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

from qjax.utils import memory

CACHE_BYTES = 2**27


class ArrayCache:
    """Keeps the most recently used pytrees of arrays, up to `CACHE_BYTES` in all."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._futures: dict[Hashable, Future[Any]] = {}
        self._byte_counts = OrderedDict[Hashable, int]()  # of the finished futures, oldest first
        self._total_bytes = 0

    def __reduce__(self) -> tuple[type["ArrayCache"], tuple[()]]:
        return ArrayCache, ()  # each worker fills its own

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the value of `key`. If another thread is computing it, wait for that thread."""
        created = Future[T]()
        with self._lock:
            future = self._futures.setdefault(key, created)
            if key in self._byte_counts:
                self._byte_counts.move_to_end(key)
        if future is created:
            try:
                future.set_result(compute())
            except BaseException as error:
                future.set_exception(error)
                del self._futures[key]
            else:
                self._add_entry(key, memory.count_bytes(future.result()))
        return future.result()

    def _add_entry(self, key: Hashable, byte_count: int) -> None:
        with self._lock:
            self._byte_counts[key] = byte_count
            self._total_bytes += byte_count
            while self._total_bytes > CACHE_BYTES:
                oldest, oldest_bytes = self._byte_counts.popitem(last=False)
                self._total_bytes -= oldest_bytes
                del self._futures[oldest]
