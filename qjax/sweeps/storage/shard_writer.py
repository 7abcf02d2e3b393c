"""Saves a sweep's runs periodically while it executes."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from qjax.sweeps.job import Job
from qjax.sweeps.metric_tables import MetricTables
from qjax.sweeps.run_batches import RunBatch, merge_batches
from qjax.sweeps.storage import shard_files
from qjax.sweeps.storage.directory import SweepDirectory
from qjax.sweeps.storage.saved_runs import SavedRuns
from qjax.utils import memory

SAVE_INTERVAL_SECONDS = 10.0
MAX_UNSAVED_BYTES = 2**26  # of the states of finished runs


class ShardWriter:
    """Buffers batches, and writes them with their metrics.

    Args:
        directory: where to write.
        job: that of the sweep.
        tables: they hold a batch's metrics by the time that it is added.
        batches: the planned batches.
        saved: the runs that were loaded. Its superseded shards are deleted after the first save,
            so the batches that resume their runs are part of every save.
    """

    def __init__(
        self,
        directory: SweepDirectory,
        job: Job,
        tables: MetricTables,
        *,
        batches: Iterable[RunBatch],
        saved: SavedRuns,
    ) -> None:
        self._directory = directory
        self._job = job
        self._tables = tables
        self._superseded_paths = list(saved.superseded_paths)
        self._unsaved_by_group: dict[int, list[RunBatch]] = defaultdict(list)  # finished batches
        self._unsaved_bytes = 0
        is_superseded = np.zeros(job.spec.run_count, bool)
        for saved_batch in saved.batches:
            is_superseded[saved_batch.batch.rows] = saved_batch.is_superseded
        self._unfinished_by_first_row = {
            batch.rows[0]: batch for batch in batches if is_superseded[batch.rows].any()
        }
        self._last_save_time = time.monotonic()

    def add_batch(self, batch: RunBatch) -> None:
        """Buffer a batch after a task, and save after an interval or if the buffer is full."""
        if batch.completed_episode_count < self._job.spec.episodes:
            self._unfinished_by_first_row[batch.rows[0]] = batch
        else:
            if not self._job.groups[batch.group].is_anytime:
                batch = replace(batch, run_state=None)
            self._unsaved_by_group[batch.group].append(batch.select_runs())
            self._unsaved_bytes += memory.count_bytes(batch.run_state)
            self._unfinished_by_first_row.pop(batch.rows[0], None)
        is_due = time.monotonic() - self._last_save_time >= SAVE_INTERVAL_SECONDS
        if is_due or self._unsaved_bytes >= MAX_UNSAVED_BYTES:
            self.save()

    def save(self) -> None:
        """Write all buffered batches, and then delete the shards that they supersede."""
        for group_index in list(self._unsaved_by_group):
            (merged,) = merge_batches(self._unsaved_by_group[group_index])
            self._write_batch(merged)
            del self._unsaved_by_group[group_index]
        self._unsaved_bytes = 0
        partial_paths = [
            self._write_batch(batch.select_runs())
            for batch in self._unfinished_by_first_row.values()
        ]
        for path in self._superseded_paths:
            path.unlink(missing_ok=True)
        self._superseded_paths = partial_paths
        self._last_save_time = time.monotonic()

    def _write_batch(self, batch: RunBatch) -> Path:
        return shard_files.write_shard(
            directory=self._directory.shard_directory,
            job=self._job,
            identity=self._directory.identity,
            batch=batch,
            metrics=self._tables.get_metrics(batch),
        )
