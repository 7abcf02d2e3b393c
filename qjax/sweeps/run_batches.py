"""Batches of runs, and the task of one worker: to advance a batch by some episodes."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.backends.base import Backend
from qjax.backends.batch_layout import BatchLayout
from qjax.backends.execution import advance
from qjax.backends.state import CheckpointMetrics, Run, RunState
from qjax.backends.xla.backend import XLA
from qjax.backends.xla.compiling import jit_with_options
from qjax.backends.xla.environment_tables import EnvironmentTables
from qjax.sweeps.bound_program import BoundProgram
from qjax.sweeps.job import TRUST_METRIC, Job, flatten_records
from qjax.sweeps.run_setup import BatchInputs, set_up_batch
from qjax.utils import memory

# Every task is padded to the same number of checkpoints, so one program serves any number of them.
MAX_TASK_CHECKPOINTS = 128
MAX_TASK_RECORD_BYTES = 2**25

# Batches hold the leaves of pytrees, whose structure may hold code that cannot be pickled.
Leaves = Sequence[np.ndarray | Array]
Metrics = dict[str, np.ndarray]  # "regret" and any records, each `[run, checkpoint, ...]`


@dataclass(frozen=True, kw_only=True)
class RunBatch:
    """Runs of one compilation group that are simulated together.

    Attributes:
        group: the index of that group.
        rows: the runs, `[run]`. A task takes at most `width`.
        layout: how the back end vectorises them.
        backend: the back end that runs them.
        sub_batch_count: how many sets of `layout.width` runs a task simulates, one after another.
        completed_episode_count: the same for all of them.
        run_state: the leaves of their `RunState`, whose last axis has at least a lane for each
            run. It is None before the first episode.
        constants: the other leaves of their `BatchInputs`, or None if they need to be set up.
        device: the name of the device that ran the last task.
    """

    group: int
    rows: np.ndarray
    layout: BatchLayout
    backend: Backend = XLA
    sub_batch_count: int = 1
    completed_episode_count: int = 0
    run_state: Leaves | None = None
    constants: Leaves | None = None
    device: str | None = None

    @property
    def width(self) -> int:
        """The number of lanes in the arrays of a task."""
        return self.layout.width * self.sub_batch_count

    @property
    def simulated_lane_count(self) -> int:
        """The lanes of the sub-batches that hold a run. A task skips the others."""
        return len(self.rows) + -len(self.rows) % self.layout.width

    def select_runs(self, selection: slice = slice(None)) -> "RunBatch":
        """View the state of some runs, or all, on the host without padding or `constants`."""
        lanes = slice(*selection.indices(len(self.rows)))
        run_state = self.run_state and [np.asarray(leaf)[..., lanes] for leaf in self.run_state]
        return replace(self, rows=self.rows[lanes], run_state=run_state, constants=None)

    def split(self, run_count: int | None = None) -> list["RunBatch"]:
        """Split it into batches of at most `run_count` runs, or by default `width`."""
        run_count = run_count or self.width
        firsts = range(0, len(self.rows), run_count)
        return [self.select_runs(slice(first, first + run_count)) for first in firsts]


class TaskResult(NamedTuple):
    batch: RunBatch  # after the task
    episodes: int  # that each run simulated in it
    metrics: Metrics  # at the checkpoints among those episodes
    seconds: float


def merge_batches(batches: Iterable[RunBatch]) -> list[RunBatch]:
    """Concatenate the unpadded batches of one group that have the same episode count."""
    by_episode_count: dict[int, list[RunBatch]] = {}
    for batch in batches:
        by_episode_count.setdefault(batch.completed_episode_count, []).append(batch)
    merged = []
    for _, parts in sorted(by_episode_count.items()):
        rows = np.concatenate([part.rows for part in parts])
        leaf_parts = zip(*(part.run_state or [] for part in parts), strict=True)
        run_state = [np.concatenate(leaves, -1) for leaves in leaf_parts]
        merged.append(replace(parts[0], rows=rows, run_state=run_state))
    return merged


def run_task(job: Job, batch: RunBatch, episodes: int) -> TaskResult:
    """Advance a batch on the least busy device.

    Args:
        job: that of the sweep.
        batch: at most `batch.width` runs.
        episodes: the maximum to simulate. The task also ends at its last checkpoint.

    Returns:
        The batch afterwards, and its metrics.
    """
    checkpoint_episodes = _get_task_checkpoints(job, batch, episodes)
    last_episode = int(checkpoint_episodes[-1])
    is_last_task = last_episode == job.spec.episodes
    with job.device_pool.acquire(batch.backend, preferred=batch.device) as device:
        inputs = _restore_inputs(job, batch)
        if batch.constants is None and not is_last_task:
            inputs = jax.device_put(inputs)  # once for all its tasks
        start_time = time.perf_counter()
        run_state, outputs = _bind_task(job, batch, inputs, checkpoint_episodes)()
    first_checkpoint = job.count_checkpoints(batch.completed_episode_count)
    checkpoint_count = job.count_checkpoints(last_episode) - first_checkpoint
    padded_metrics = flatten_records(
        {"regret": outputs.regret, TRUST_METRIC: outputs.trusts_envelope}
    ) | flatten_records(outputs.recorded)
    metrics = {
        name: np.moveaxis(np.asarray(table)[:checkpoint_count, ..., : len(batch.rows)], -1, 0)
        for name, table in padded_metrics.items()
    }
    advanced = replace(
        batch,
        completed_episode_count=last_episode,
        run_state=jax.tree.leaves(run_state),
        constants=None if is_last_task else jax.tree.leaves(_replace_run_state(inputs, None)),
        device=str(device.handle),
    )
    return TaskResult(
        batch=advanced,
        episodes=last_episode - batch.completed_episode_count,
        metrics=metrics,
        seconds=time.perf_counter() - start_time,
    )


def compile_task(job: Job, batch: RunBatch) -> None:
    """Compile the program that `run_task` calls for this batch, on the current device."""

    def add_lanes[T](tree: T, width: int) -> T:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*x.shape, width), x.dtype), tree)

    shapes = job.get_run_shapes(batch.group)
    inputs = BatchInputs(
        environment=add_lanes(shapes.environment, batch.width if len(job.spec.models) > 1 else 1),
        run=add_lanes(shapes.run, batch.width),
    )
    _bind_task(job, batch, inputs, _get_task_checkpoints(job, batch, episodes=1)).compile()


def _bind_task(
    job: Job, batch: RunBatch, inputs: BatchInputs, checkpoint_episodes: np.ndarray
) -> BoundProgram:
    static_arguments = {
        "backend": batch.backend,
        "layout": batch.layout,
        "start": job.spec.start,
        "record": job.spec.record,
        "code_version": job.groups[batch.group].key.algorithm + job.records[batch.group].digest,
    }
    arguments = *inputs, np.int32(batch.completed_episode_count), checkpoint_episodes
    if batch.sub_batch_count == 1:
        program = jit_with_options(advance, *static_arguments)
        return BoundProgram(program, *arguments, **static_arguments)
    program = jit_with_options(_advance_sub_batches, *static_arguments)
    return BoundProgram(program, *arguments, np.uint32(len(batch.rows)), **static_arguments)


def _advance_sub_batches(
    environment: EnvironmentTables,
    run: Run,
    completed_episode_count: Array,
    checkpoint_episodes: Array,
    run_count: Array,
    layout: BatchLayout,
    **static_arguments: Any,
) -> tuple[RunState, CheckpointMetrics]:
    """Call `advance` for each `layout.width` lanes, until `run_count` lanes are done."""
    width = len(run.run_state.regret)

    @jax.jit  # traced once for its shapes and for the loop
    def advance_lanes(first: Array) -> tuple[RunState, CheckpointMetrics]:
        def select_lanes(leaf: Array) -> Array:
            is_shared = leaf.shape[-1] == 1
            return leaf if is_shared else lax.dynamic_slice_in_dim(leaf, first, layout.width, -1)

        inputs = jax.tree.map(select_lanes, BatchInputs(environment, run))
        return advance(
            inputs.environment,
            inputs.run,
            completed_episode_count,
            checkpoint_episodes,
            layout=layout,
            **static_arguments,
        )

    def advance_sub_batch[T](index: Array, outputs: T) -> T:
        first = index * layout.width
        write_lanes = partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=-1)
        return jax.tree.map(write_lanes, outputs, advance_lanes(first))

    outputs = jax.tree.map(
        lambda leaf: jnp.zeros((*leaf.shape[:-1], width), leaf.dtype),
        advance_lanes.eval_shape(run_count),
    )
    sub_batch_count = (run_count + layout.width - 1) // layout.width
    return lax.fori_loop(np.uint32(0), sub_batch_count, advance_sub_batch, outputs)


def _get_task_checkpoints(job: Job, batch: RunBatch, episodes: int) -> np.ndarray:
    """Return the checkpoints of a task, padded by repeating its last episode."""
    record_bytes = batch.width * memory.count_bytes(job.records[batch.group].shapes)
    count = min(MAX_TASK_CHECKPOINTS, 1 + MAX_TASK_RECORD_BYTES // max(record_bytes, 1))
    if batch.sub_batch_count > 1:  # the padding would cost more than a program of its own
        count = min(count, 2 ** (len(job.checkpoint_episodes) - 1).bit_length())
    first = job.count_checkpoints(batch.completed_episode_count)
    upcoming = job.checkpoint_episodes[first : first + count]
    last_episode = min(batch.completed_episode_count + episodes, int(upcoming[-1]))
    return np.pad(upcoming, (0, count - len(upcoming)), "edge").clip(max=last_episode)


def _restore_inputs(job: Job, batch: RunBatch) -> BatchInputs:
    """Unflatten a batch's leaves, and set it up if it has no `constants`."""
    if batch.constants is not None and batch.run_state is not None:
        shapes = job.get_run_shapes(batch.group)
        inputs = unflatten_like(_replace_run_state(shapes, None), batch.constants)
        return _replace_run_state(inputs, unflatten_like(shapes.run.run_state, batch.run_state))
    width, group = batch.width, job.groups[batch.group]
    inputs = set_up_batch(job.offline, batch.rows, group, width=width, host=job.device_pool.host)
    if batch.run_state is None:
        return inputs
    lanes = np.arange(width) % len(batch.rows)
    leaves = [np.take(leaf, lanes, -1) for leaf in batch.run_state]
    return _replace_run_state(inputs, unflatten_like(inputs.run.run_state, leaves))


def _replace_run_state(inputs: BatchInputs, run_state: Any) -> BatchInputs:
    return inputs._replace(run=inputs.run._replace(run_state=run_state))


def unflatten_like[Tree](tree: Tree, leaves: Leaves) -> Tree:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)
