"""Compiles a sweep's programs on spare cores. A worker would compile them one after another."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from qjax.backends import devices
from qjax.sweeps.job import Job
from qjax.sweeps.run_batches import RunBatch, compile_task
from qjax.sweeps.run_setup import compile_setup
from qjax.utils import limits

MAX_THREAD_COUNT = 3  # each takes memory, and tracing holds the interpreter's lock


@contextmanager
def compile_in_background(job: Job, batches: Sequence[RunBatch]) -> Iterator[None]:
    """Fill JAX's caches with the programs that `batches` need after their logs are drawn.

    An error is ignored here: the worker that calls the program raises it.
    """

    def compile_on_host(compile_program: Callable[[], None]) -> None:
        with devices.use_device(job.device_pool.host):
            compile_program()

    thread_count = min(MAX_THREAD_COUNT, limits.get_core_count() - 1)
    batch_by_group = {batch.group: batch for batch in batches} if thread_count else {}
    threads = ThreadPoolExecutor(max(1, thread_count))
    for group_index, batch in batch_by_group.items():
        group = job.groups[group_index]
        # In the reverse of a worker's order, so that neither waits for the other until they meet.
        if not job.device_pool.has_gpu:
            threads.submit(compile_on_host, partial(compile_task, job, batch))
        threads.submit(compile_on_host, partial(compile_setup, job.offline, group))
        threads.submit(compile_on_host, partial(job.offline.compile_fit, group))
    try:
        yield
    finally:
        threads.shutdown(cancel_futures=True)
