"""`sweep`: agents × settings × seeds, on all cores."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from qjax.agents.base import Agent
from qjax.backends import selection
from qjax.backends.recording import Record
from qjax.model.mdp import MDP
from qjax.offline.envelope import Envelope
from qjax.online.checkpoints import DEFAULT, Checkpoints, resolve_checkpoints
from qjax.rules.base import C1, C2, Rule
from qjax.sweeps import resource_checks
from qjax.sweeps.agent_specs import Builder
from qjax.sweeps.compilation_groups import build_groups
from qjax.sweeps.execution import execute_batches
from qjax.sweeps.job import build_job
from qjax.sweeps.metric_tables import get_metric_dtypes
from qjax.sweeps.precompiling import compile_in_background
from qjax.sweeps.result import build_input_dataset, build_result, validate_metric_names
from qjax.sweeps.spec_parsing import Behavior, LoggedModel, Settings, parse_spec
from qjax.sweeps.storage.directory import lock_directory
from qjax.sweeps.storage.saved_runs import SavedRuns, load_saved_runs
from qjax.sweeps.sweep_spec import SweepSpec
from qjax.sweeps.task_planning import plan_tasks
from qjax.sweeps.unread_axes import require_axes_are_read
from qjax.sweeps.workers import connect_cluster, get_local_capacity, start_threads
from qjax.utils import checks

if TYPE_CHECKING:
    from distributed import Client


def sweep(
    mdp: MDP | Sequence[MDP] | Mapping[Any, MDP],
    agents: str | Sequence[str] | Mapping[str, str | Agent | Builder] = ("ucbvi", "q_shaping"),
    K: int | Sequence[int] | None = None,
    *,
    seeds: int | Sequence[int] = 10,
    episodes: int,
    rule: str | Rule | Sequence[str | Rule] | None = None,
    delta: float | Sequence[float] | None = None,
    bonus_scale: float | Sequence[float] = 1.0,
    stationary: bool | Sequence[bool] = False,
    split: bool | Sequence[bool] = True,
    privacy: float | Sequence[float | None] | None = None,
    replan: float | Sequence[float] = 0.0,
    behavior: Behavior | Mapping[Any, Behavior] = None,
    logged_in: LoggedModel | Mapping[Any, LoggedModel] = None,
    settings: Settings | None = None,
    envelope: Envelope | Sequence[Envelope] | Mapping[Any, Envelope] | None = None,
    checkpoints: Checkpoints = DEFAULT,
    start: str = "average",
    record: Record | None = None,
    c1: float = C1,
    c2: float = C2,
    out: str | Path | None = None,
    engine: str = "auto",
    workers: int | None = None,
    client: "Client | str | None" = None,
    progress: bool = True,
) -> xr.Dataset:
    """Run every agent for every K and seed. `.regret` has dims (agent, K, seed, episode).

    A setting that is given several values adds a leading dim of its own name. An agent runs once
    along a dim that it does not read, and a dim that no agent reads is refused. Seed i uses
    `jax.random.split(jax.random.key(i))` for its offline and online phase in every cell, so
    comparisons are paired.

    Args:
        mdp: the environment, or several of any shapes.
        agents: names from `qjax.agents`. A dictionary labels them, and may also hold agents, or
            functions that build one from an `Offline`; see docs/agents.md.
        K: the numbers of offline episodes.
        seeds: a count, or a list of seeds.
        episodes: T, the number of online episodes.
        rule: `"paper"` by default, or the envelope's.
        delta: the failure probability of each phase: 0.05 by default, or the envelope's.
        bonus_scale: multiplies `c1` and `c2`, or a baseline's `scale`.
        stationary: whether all stages share their counts, in the fit and in every agent that plans
            on counts.
        split: see `fit_envelope`.
        privacy: ε of a simulated private fit, under `"sharp"`. None is the exact fit, labelled ∞.
        behavior: the behaviour policy (see `collect`), or a function that makes it for an MDP.
            Several go in a dictionary, where None is uniform.
        logged_in: the model that the logs come from, or a function that makes it from the MDP.
            Several go in a dictionary, where None is the MDP itself.
        settings: values for the settings of one agent, such as `{"psrl": {"prior": [0.1, 1]}}`.
        envelope: fitted envelopes, which replace K and its dim.
        checkpoints, start, replan: see `run`.
        record: see `run`. Each key of what it returns becomes a variable of the result.
        c1, c2: the constants of the online bonus.
        out: a directory to save work in as it is done, and then `result.nc`. The same call resumes
            from the saved work, and so does one with more seeds, values or episodes.
        engine: see `run`, or `"host"` for the CPU. On a machine with a GPU, `"auto"` times them.
        workers: the number of threads; by default one per core, or one per GPU.
        client: a Dask client or a scheduler's address, to run on a cluster instead.
        progress: whether to show a progress bar.

    Returns:
        A data set with `regret`, any recorded variables, and the settings as coordinates.
    """
    spec = parse_spec(
        axis_arguments={
            "mdp": mdp,
            "logged_in": logged_in,
            "behavior": behavior,
            "rule": rule,
            "stationary": stationary,
            "split": split,
            "privacy": privacy,
            "replan": replan,
            "delta": delta,
            "bonus_scale": bonus_scale,
            "agent": agents,
            "K": K,
            "envelope": envelope,
            "seed": seeds,
        },
        settings=settings,
        checkpoint_episodes=resolve_checkpoints(episodes, checkpoints),
        start=start,
        c1=c1,
        c2=c2,
        record=record,
    )
    selection.validate_engine(engine, allows_host=True)
    return _run_sweep(
        spec,
        output_directory=None if out is None else Path(out),
        engine=engine,
        thread_count=workers,
        client=client,
        progress=checks.validate_bool("progress", progress),
    )


def _run_sweep(
    spec: SweepSpec,
    *,
    output_directory: Path | None,
    engine: str,
    thread_count: int | None,
    client: "Client | str | None",
    progress: bool,
) -> xr.Dataset:
    # Everything that can be validated is, before any run is computed or any file is written.
    is_saved = output_directory is not None
    resource_checks.require_counts_fit(spec)
    resource_checks.require_result_memory(spec)
    groups = build_groups(spec, is_saved=is_saved)
    require_axes_are_read(spec)
    inputs = build_input_dataset(spec)
    job = build_job(spec, groups)
    metric_dtypes = get_metric_dtypes(job)
    metric_bytes = sum(dtype.itemsize for dtype in metric_dtypes.values())
    resource_checks.require_result_memory(spec, metric_bytes)
    validate_metric_names(inputs, metric_dtypes, is_saved=is_saved)
    capacity = get_local_capacity(job, thread_count)
    if client is None:
        resource_checks.require_worker_memory(job, capacity.host_batch_count)

    with ExitStack() as stack:
        directory = None
        if output_directory is not None:
            directory = stack.enter_context(lock_directory(output_directory, job))
            job = replace(job, checkpoint_episodes=directory.history.checkpoint_episodes)
        workers = stack.enter_context(
            start_threads(job, capacity) if client is None else connect_cluster(job, client)
        )
        saved = load_saved_runs(directory, job) if directory else SavedRuns()
        plan = plan_tasks(
            job,
            workers,
            engine=engine,
            saved_batches=[saved_batch.batch for saved_batch in saved.batches],
            saved_engines=directory.history.engines if directory else {},
        )
        if directory:
            directory.write_started(plan.engines)
        if client is None:
            stack.enter_context(compile_in_background(job, plan.batches))
        tables = execute_batches(
            job, plan.batches, workers, saved=saved, directory=directory, progress=progress
        )
        result = build_result(
            spec,
            inputs,
            tables.metrics,
            checkpoint_episodes=job.checkpoint_episodes,
            engines=plan.list_engine_names(job),
            devices=tables.devices,
        )
        if directory:
            directory.write_finished(plan.engines, result)
    return result
