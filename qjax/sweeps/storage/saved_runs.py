"""Loads the runs that a sweep can reuse from its directory's shards."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qjax.backends.batch_layout import BatchLayout
from qjax.sweeps.job import Job
from qjax.sweeps.run_batches import Metrics, RunBatch
from qjax.sweeps.storage import format_1, shard_files
from qjax.sweeps.storage.directory import SweepDirectory
from qjax.sweeps.storage.shard_files import Shard

NOT_REQUESTED = -1  # the index or row of a saved run that is not in the sweep


class SavedBatch(NamedTuple):
    batch: RunBatch  # it has a `run_state` if it is unfinished
    metrics: Metrics
    is_superseded: bool = False  # whether its shard is deleted after the next save


class SavedRuns(NamedTuple):
    """What a sweep reuses.

    Attributes:
        batches: they hold each run at most once, at its largest saved episode count.
        superseded_paths: shards to delete after the next save: the damaged ones, and the partial
            ones whose runs this sweep continues.
    """

    batches: Sequence[SavedBatch] = ()
    superseded_paths: Sequence[Path] = ()

    def count_episodes(self) -> int:
        """Count the completed episodes, summed over all runs."""
        return sum(len(batch.rows) * batch.completed_episode_count for batch, *_ in self.batches)


def load_saved_runs(directory: SweepDirectory, job: Job) -> SavedRuns:
    """Load the runs of `job` that `directory` holds. It changes no file."""
    spec = job.spec
    identity = directory.identity
    index_by_case = {case: index for index, case in enumerate(identity.encoded_cases)}
    seed_order = np.argsort(spec.seeds)
    format_1_experiments = format_1.list_experiments(spec, identity)

    def find_rows(shard: Shard) -> np.ndarray | None:
        """Find the row of each run in a shard, or return None if it is of another sweep."""
        experiment = str(shard["experiment"])
        if settings := format_1_experiments.get(experiment):
            case_indices = format_1.find_case_indices(shard["runs"], settings, spec, identity)
            seeds = shard["runs"]["seed"]
        # An abandoned extension may have left shards with other checkpoints.
        elif experiment == identity.experiment and shard_files.is_prefix(
            shard, job.checkpoint_episodes
        ):
            distinct_indices = [index_by_case.get(case, NOT_REQUESTED) for case in shard["cases"]]
            case_indices = np.array(distinct_indices)[shard["case"]]
            seeds = shard["seed"]
        else:
            return None
        ranks = np.searchsorted(spec.seeds, seeds, sorter=seed_order)
        seed_indices = seed_order[ranks.clip(max=spec.seed_count - 1)]
        is_requested = (case_indices != NOT_REQUESTED) & (spec.seeds[seed_indices] == seeds)
        return np.where(is_requested, case_indices * spec.seed_count + seed_indices, NOT_REQUESTED)

    batches = []
    superseded_paths = []
    is_loaded = np.zeros(spec.run_count, bool)
    for path, shard in shard_files.read_shards(directory.shard_directory):
        if shard is None:
            warnings.warn(f"{path} is damaged; its runs will be computed again", stacklevel=1)
            superseded_paths.append(path)
        elif (rows := find_rows(shard)) is not None:
            is_unfinished = shard_files.get_episode_count(shard) < spec.episodes
            is_superseded = (
                shard_files.is_partial(path) and is_unfinished and NOT_REQUESTED not in rows
            )
            if is_superseded:
                superseded_paths.append(path)
            new_rows = np.where(is_loaded[rows], NOT_REQUESTED, rows)
            for saved_batch in _extract_batches(shard, new_rows, job):
                is_loaded[saved_batch.batch.rows] = True
                batches.append(saved_batch._replace(is_superseded=is_superseded))
    return SavedRuns(batches=batches, superseded_paths=superseded_paths)


def _extract_batches(shard: Shard, rows: np.ndarray, job: Job) -> Iterator[SavedBatch]:
    """Yield a shard's requested runs by group, except unfinished ones that cannot be resumed."""
    episode_count = shard_files.get_episode_count(shard)
    rows, lanes = np.unique(rows, return_index=True)
    case_indices = np.where(rows == NOT_REQUESTED, NOT_REQUESTED, rows // job.spec.seed_count)
    for group_index, group in enumerate(job.groups):
        is_in_group = np.isin(case_indices, group.case_indices)
        group_lanes = lanes[is_in_group]
        if not len(group_lanes):
            continue
        run_state = None
        if episode_count < job.spec.episodes:
            run_state = shard_files.extract_run_state(shard, group_lanes, job, group_index)
            if run_state is None:
                continue
        batch = RunBatch(
            group=group_index,
            rows=rows[is_in_group],
            layout=BatchLayout(width=len(group_lanes), in_lanes=False),
            completed_episode_count=episode_count,
            run_state=run_state,
        )
        yield SavedBatch(batch, shard_files.extract_metrics(shard, group_lanes))
