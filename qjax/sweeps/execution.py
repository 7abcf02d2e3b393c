"""Runs a sweep's planned batches, shows the progress and saves the work."""

from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress

from qjax.sweeps import schedule
from qjax.sweeps.job import Job
from qjax.sweeps.metric_tables import MetricTables
from qjax.sweeps.run_batches import RunBatch, TaskResult
from qjax.sweeps.storage.directory import SweepDirectory
from qjax.sweeps.storage.saved_runs import SavedRuns
from qjax.sweeps.storage.shard_writer import ShardWriter
from qjax.sweeps.workers import Workers


def execute_batches(
    job: Job,
    batches: list[RunBatch],
    workers: Workers,
    *,
    saved: SavedRuns,
    directory: SweepDirectory | None,
    progress: bool,
) -> MetricTables:
    """Run every batch to the last episode.

    Args:
        job: that of the sweep.
        batches: from `plan_tasks`.
        workers: they run the tasks.
        saved: the runs that were loaded from `directory`.
        directory: where to save work periodically, and also when an exception ends the sweep.
        progress: whether to show a progress bar in a terminal or a notebook.

    Returns:
        The metrics of all runs, the saved ones included.
    """
    tables = MetricTables(job)
    for saved_batch in saved.batches:
        tables.add_metrics(saved_batch.batch, saved_batch.metrics)
    writer = None
    if directory:
        writer = ShardWriter(directory, job, tables, batches=batches, saved=saved)
    console = Console(stderr=True)
    shows_progress = progress and (console.is_terminal or console.is_jupyter)
    try:
        with Progress(console=console, transient=True, disable=not shows_progress) as bar:
            bar_id = bar.add_task(
                f"{job.spec.run_count:,} runs",
                total=job.spec.run_count * job.spec.episodes,
                completed=saved.count_episodes(),
            )
            for task_result in _run_on_each_backend(job, batches, workers):
                tables.add_task_result(task_result)
                if writer:
                    writer.add_batch(task_result.batch)
                bar.advance(bar_id, len(task_result.batch.rows) * task_result.episodes)
    finally:
        if writer:
            writer.save()
    return tables


def _run_on_each_backend(
    job: Job, batches: list[RunBatch], workers: Workers
) -> Iterator[TaskResult]:
    for backend in dict.fromkeys(batch.backend for batch in batches):
        backend_batches = [batch for batch in batches if batch.backend == backend]
        yield from schedule.run_tasks(job, backend_batches, workers, backend)
