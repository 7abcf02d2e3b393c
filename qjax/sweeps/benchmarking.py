"""Validates and times the back ends for one compilation group, on a worker."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from qjax.backends import benchmark_cache, devices, validation
from qjax.backends.base import Backend
from qjax.backends.benchmark_cache import BenchmarkResult
from qjax.backends.selection import SWEEP_CANDIDATES, Selection, select_backend
from qjax.backends.state import RunState
from qjax.backends.xla.arrays import lanes
from qjax.backends.xla.backend import HOST, XLA
from qjax.sweeps import run_batches
from qjax.sweeps.job import Job
from qjax.sweeps.run_batches import RunBatch
from qjax.sweeps.run_setup import set_up_batch
from qjax.sweeps.workers import WorkerCapacity

TYPICAL_EPOCH_COUNT = 10_000
# Timed tasks grow by a factor from the first length, until one takes `MIN_TIMED_SECONDS`.
FIRST_TIMED_EPISODES = 16
TIMED_EPISODES_GROWTH = 8
MIN_TIMED_SECONDS = 0.05
# Sweeps with at least 10 to this power of episodes share a cached timing.
MAX_EPISODES_MAGNITUDE = 5


class GroupSelection(NamedTuple):
    selection: Selection
    template: RunBatch  # has the back end and the layout, and no rows
    has_gpu: bool

    @property
    def stored_name(self) -> str:
        """The back end's name in a saved sweep. XLA on a CPU is "host", so it resumes on a CPU."""
        backend = self.template.backend
        return HOST.name if backend == XLA and not self.has_gpu else backend.name


def select_for_group(
    job: Job,
    *,
    group_index: int,
    run_count: int,
    engine: str,
    previous_engine: str | None,
    capacity: WorkerCapacity,
) -> GroupSelection:
    """Select the back end and the batch layout of a group.

    Args:
        job: that of the sweep.
        group_index: an index of `job.groups`.
        run_count: the number of its runs that are not finished.
        engine: as in `sweep`.
        previous_engine: the `stored_name` of the back end that ran its saved runs, if any.
        capacity: that of the workers.

    Returns:
        The selection for this worker's devices.
    """
    group = job.groups[group_index]
    pool = job.device_pool
    plan_count = job.spec.episodes
    if group.traits.uses_epochs:
        plan_count = min(plan_count, TYPICAL_EPOCH_COUNT)

    def make_template(backend: Backend) -> RunBatch:
        runs_per_worker = math.ceil(run_count / capacity.get_batch_count(backend))
        if not group.traits.is_fusible:  # such code may round differently in another layout
            runs_per_worker = lanes.NARROW * math.ceil(runs_per_worker / lanes.NARROW)
        with devices.use_device(pool.get_default(backend)):
            layout = backend.choose_layout(
                group.size, runs_per_worker, group.traits, capacity.workers_per_device
            )
        backend = XLA if backend == HOST and not pool.has_gpu else backend
        return RunBatch(group=group_index, rows=np.zeros(0, int), layout=layout, backend=backend)

    def benchmark_backend(backend: Backend) -> BenchmarkResult:
        template = make_template(backend)
        result = _benchmark_batch(job, template, host_template=make_template(HOST))
        round_count = run_count / template.layout.width / capacity.get_batch_count(backend)
        return result._replace(seconds=result.seconds * plan_count * math.ceil(round_count))

    with devices.use_device(pool.devices[0]):
        selection = select_backend(
            engine, group.mdp, group.traits, SWEEP_CANDIDATES, benchmark_backend, previous_engine
        )
    return GroupSelection(selection, make_template(selection.backend), has_gpu=pool.has_gpu)


def _benchmark_batch(job: Job, template: RunBatch, *, host_template: RunBatch) -> BenchmarkResult:
    """Validate a back end and measure its seconds per plan, with the sweep's programs."""
    group = job.groups[template.group]
    backend = template.backend
    rows = group.get_rows(job.spec)
    rows = rows[np.linspace(0, len(rows) - 1, validation.get_run_count(group.size)).astype(int)]

    def measure_backend() -> BenchmarkResult:
        if not backend.uses_host and (
            message := _find_validation_error(job, rows, template, host_template=host_template)
        ):
            return BenchmarkResult(error_message=message)
        batch = replace(template, rows=rows[: template.layout.width])
        compiled_batch = run_batches.run_task(job, batch, 1).batch
        return BenchmarkResult(seconds=measure_seconds_per_plan(job, compiled_batch))

    cache_key = {
        "shapes": job.get_run_shapes(template.group),
        "start": job.spec.start,
        "backend": backend.name,
        "layout": str(template.layout),
        "has_several_models": len(job.spec.models) > 1,
        # A short sweep's time is mostly overhead, and does not predict a long sweep's.
        "magnitude": min(round(math.log10(job.spec.episodes)), MAX_EPISODES_MAGNITUDE),
    }
    with devices.use_device(job.device_pool.get_default(backend)):
        return benchmark_cache.get_or_measure(cache_key, measure_backend)


def _find_validation_error(
    job: Job, rows: np.ndarray, template: RunBatch, *, host_template: RunBatch
) -> str | None:
    group = job.groups[template.group]
    inputs = set_up_batch(job.offline, rows, group, width=len(rows), host=job.device_pool.host)
    # Trajectories have the distribution of sampled counts, but other values.
    host_layout = host_template.layout._replace(
        samples_trajectories=template.layout.samples_trajectories
    )
    simulate_on_device = partial(_simulate_runs, job, replace(template, rows=rows))
    simulate_on_host = partial(
        _simulate_runs, job, replace(host_template, rows=rows, layout=host_layout)
    )
    return validation.find_validation_error(
        inputs.run, group.size, simulate_on_device, simulate_on_host
    )


def _simulate_runs(job: Job, runs: RunBatch, run_state: RunState, episodes: int) -> RunState:
    """Advance any number of runs from `run_state`, one batch at a time."""
    finished = []
    for batch in replace(runs, run_state=jax.tree.leaves(run_state)).split():
        while batch.completed_episode_count < min(episodes, job.spec.episodes):
            batch = run_batches.run_task(job, batch, episodes - batch.completed_episode_count).batch
        finished.append(batch.select_runs())
    (merged,) = run_batches.merge_batches(finished)
    return run_batches.unflatten_like(run_state, merged.run_state or [])


def measure_seconds_per_plan(job: Job, batch: RunBatch) -> float:
    """Time a batch that has run one task, so that its program is compiled."""
    seconds_per_plan = 0.0
    episodes = FIRST_TIMED_EPISODES
    while batch.completed_episode_count < job.spec.episodes:
        result = run_batches.run_task(job, batch, episodes)
        plan_count = _count_plans(job, result.batch) - _count_plans(job, batch)
        seconds_per_plan = result.seconds / max(plan_count, 1)
        if result.seconds > MIN_TIMED_SECONDS or result.episodes < episodes:
            break
        batch = result.batch
        episodes *= TIMED_EPISODES_GROWTH
    return seconds_per_plan


def _count_plans(job: Job, batch: RunBatch) -> int:
    if not job.groups[batch.group].traits.uses_epochs:
        return batch.completed_episode_count
    shapes = job.get_run_shapes(batch.group).run.run_state
    epoch = run_batches.unflatten_like(shapes, batch.run_state or []).epoch
    assert epoch is not None
    return int(np.max(epoch.plan_count))
