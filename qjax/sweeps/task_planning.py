"""Selects a back end for each compilation group, and divides the unfinished runs into batches."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qjax.backends.batch_layout import estimate_run_bytes
from qjax.backends.xla.backend import HOST, XLA
from qjax.sweeps.benchmarking import select_for_group
from qjax.sweeps.job import Job
from qjax.sweeps.run_batches import RunBatch, merge_batches
from qjax.sweeps.workers import Workers

# On a CPU, a worker with this many sub-batches to do gets several in each task.
MIN_SUB_BATCHES_PER_WORKER = 8
# A batch of several reads at most this many bytes of tables in all its episodes, which takes about
# a minute. The cost of a task is then negligible, and workers that join later need batches too.
MAX_BATCH_BYTES = 2**44

# The back ends that have run each group, by its name. The most recent one is last.
Engines = Mapping[str, Sequence[str]]


class TaskPlan(NamedTuple):
    """The work that is left.

    Attributes:
        batches: the unfinished runs, with their back ends and layouts.
        engines: the back ends of the saved runs and of `batches`.
        has_gpu: whether the workers have a GPU.
    """

    batches: list[RunBatch]
    engines: Engines
    has_gpu: bool

    def list_engine_names(self, job: Job) -> list[str]:
        """List the back ends behind the result. Without a GPU, "host" is reported as "xla"."""
        names = {name for group in job.groups for name in self.engines.get(group.name, [HOST.name])}
        return [XLA.name] if names == {HOST.name} and not self.has_gpu else sorted(names)


def plan_tasks(
    job: Job,
    workers: Workers,
    *,
    engine: str,
    saved_batches: Sequence[RunBatch],
    saved_engines: Engines,
) -> TaskPlan:
    """Plan the runs that the saved ones leave to do.

    Args:
        job: that of the sweep.
        workers: one of them selects each back end, as it may have a GPU that this machine lacks.
        engine: as in `sweep`.
        saved_batches: the saved runs, finished or not.
        saved_engines: the back ends that ran those.

    Returns:
        The plan.
    """
    is_saved = np.zeros(job.spec.run_count, bool)
    for batch in saved_batches:
        is_saved[batch.rows] = True
    unfinished = [
        batch for batch in saved_batches if batch.completed_episode_count < job.spec.episodes
    ]
    batches = []
    engines = dict(saved_engines)
    has_gpu = job.device_pool.has_gpu
    for group_index, group in enumerate(job.groups):
        rows = group.get_rows(job.spec)
        new_rows = rows[~is_saved[rows]]
        resumed = [batch for batch in unfinished if batch.group == group_index]
        run_count = len(new_rows) + sum(len(batch.rows) for batch in resumed)
        if not run_count:
            continue
        previous_engines = engines.get(group.name, [])
        selected = workers.submit(
            select_for_group,
            group_index=group_index,
            run_count=run_count,
            engine=engine,
            previous_engine=previous_engines[-1] if previous_engines else None,
            capacity=workers.get_capacity(),
        ).result()
        selected.selection.log_fallbacks()
        has_gpu = selected.has_gpu
        other_engines = [name for name in previous_engines if name != selected.stored_name]
        engines[group.name] = [*other_engines, selected.stored_name]
        template = selected.template
        batch_size = template.width
        if selected.stored_name == HOST.name:
            runs_per_worker = math.ceil(run_count / workers.get_capacity().host_batch_count)
            batch_size = _choose_batch_size(job, template, runs_per_worker)
        if batch_size > template.width:
            template = replace(template, sub_batch_count=group.setup_batch_size // template.width)
        batches += _split_saved_batches(resumed, template, batch_size)
        batches += replace(template, rows=new_rows).split(batch_size)
    batches.sort(
        key=lambda batch: job.offline.get_cache_order(batch.rows[0], job.groups[batch.group])
    )
    return TaskPlan(batches=batches, engines=engines, has_gpu=has_gpu)


def _choose_batch_size(job: Job, template: RunBatch, runs_per_worker: int) -> int:
    """Choose the number of runs in a CPU's batches, as a multiple of their layout's width."""
    group, width = job.groups[template.group], template.layout.width
    sub_batch_count = math.ceil(runs_per_worker / width)
    if not template.layout.in_lanes or sub_batch_count < MIN_SUB_BATCHES_PER_WORKER:
        return width
    sub_batch_bytes = width * job.spec.episodes * estimate_run_bytes(group.size, group.traits)
    max_count = min(group.setup_batch_size // width, MAX_BATCH_BYTES // sub_batch_bytes)
    return width * max(1, min(sub_batch_count, max_count))


def _split_saved_batches(
    saved_batches: Sequence[RunBatch], template: RunBatch, batch_size: int
) -> list[RunBatch]:
    """Divide saved runs into batches like `template`. Only those of a partial batch are copied."""
    parts = [part for batch in saved_batches for part in batch.split(batch_size)]
    batches = [part for part in parts if len(part.rows) == batch_size]
    for merged in merge_batches(part for part in parts if len(part.rows) < batch_size):
        batches += merged.split(batch_size)
    return [
        replace(
            template,
            rows=batch.rows,
            completed_episode_count=batch.completed_episode_count,
            run_state=batch.run_state,
        )
        for batch in batches
    ]
