"""Sets up a batch of runs: builds their agents from their logs and envelopes, and starts them.

As in `offline_phase`, the width of the program does not depend on the size of the sweep.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from qjax.agents.base import Agent
from qjax.agents.prior import Variant
from qjax.backends import devices
from qjax.backends.devices import Device
from qjax.backends.state import Run
from qjax.backends.xla.arrays.lanes import WIDE
from qjax.backends.xla.collecting import LogCounts, build_dataset
from qjax.backends.xla.compiling import jit_with_options
from qjax.backends.xla.environment_tables import EnvironmentTables
from qjax.backends.xla.episode import initialize_run
from qjax.backends.xla.executors import build_executor
from qjax.model.mdp import MDP
from qjax.model.rewards import compute_steps_left
from qjax.offline.dataset import Dataset
from qjax.offline.envelope import Envelope
from qjax.offline.fitting import build_envelope
from qjax.sweeps import offline_phase
from qjax.sweeps.agent_specs import AgentSettings, Offline, build_agent
from qjax.sweeps.axes import FIT_AXES, OPTION_AXES, Options
from qjax.sweeps.bound_program import BoundProgram
from qjax.sweeps.compilation_groups import CompilationGroup, CompilationKey
from qjax.sweeps.offline_phase import EnvelopeTables, OfflinePhase
from qjax.sweeps.run_arrays import map_over_runs, stack_trees
from qjax.sweeps.seeds import derive_roots
from qjax.sweeps.sweep_spec import Case, SweepSpec
from qjax.utils import checks


class RunSettings(NamedTuple):
    """What may differ between the cases of a group."""

    traced_options: Options  # with the sweep's "c1" and "c2"
    variant: Variant | None
    agent_settings: AgentSettings
    mdp: MDP
    logged_mdp: MDP | None  # None for `mdp`
    envelope: Envelope | None  # from `envelope=`
    reads_fit: ArrayLike


class OfflineResults(NamedTuple):
    """Each is zeros for a run that does not read it."""

    counts: LogCounts
    envelope_tables: EnvelopeTables


class BatchInputs(NamedTuple):
    """The arguments of `advance` that a batch is set up with."""

    environment: EnvironmentTables
    run: Run


def set_up_batch(
    offline: OfflinePhase, rows: np.ndarray, group: CompilationGroup, *, width: int, host: Device
) -> BatchInputs:
    """Set up runs before their first episode.

    Args:
        offline: that of the sweep.
        rows: the runs, `[run]`. They are repeated to fill the batch.
        group: their compilation group.
        width: the batch size.
        host: the CPU. It sets up the runs of every back end, so a seed has the same log on all.

    Returns:
        Arrays on the host with a last axis of length `width`, or 1 for the tables of a single MDP.
    """
    spec, chunk_size = offline.spec, group.setup_batch_size

    def set_up_chunk(first: int) -> Run:
        chunk_rows = rows[first : first + chunk_size]
        with devices.use_device(host):
            run = _bind_setup(offline, chunk_rows, group)()
            run.streams.block_until_ready()
            return run

    firsts = range(0, len(rows), chunk_size)
    if len(rows) > max(WIDE, chunk_size):  # a GPU's batch is far wider than a core's
        with ThreadPoolExecutor() as threads:
            chunks = list(threads.map(set_up_chunk, firsts))
    else:
        chunks = list(map(set_up_chunk, firsts))
    lanes = np.arange(width) % len(rows)

    def select_lanes(*leaves: Array) -> np.ndarray:
        parts = [np.asarray(leaf)[..., : len(rows)] for leaf in leaves]
        return np.concatenate(parts, -1).take(lanes, -1)

    if len(rows) == width == chunk_size and devices.get_current_device() == host:
        (run,) = chunks
    else:
        run = jax.tree.map(select_lanes, *chunks)
    mdp_indices = spec.cases["mdp"][rows // spec.seed_count]
    with devices.use_device(host):
        table_indices = mdp_indices[lanes if len(spec.models) > 1 else [0]]
        return BatchInputs(stack_trees(spec.environments, table_indices), run)


def compute_run_shapes(offline: OfflinePhase, group: CompilationGroup) -> BatchInputs:
    """Compute the shapes that `set_up_batch` gives one run of a group, without the last axis."""
    chunk = _bind_placeholder_setup(offline, group).compute_shapes()
    run = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype), chunk)
    mdp_index = offline.spec.cases[group.case_indices[0]]["mdp"]
    return BatchInputs(environment=offline.spec.environments[mdp_index], run=run)


def compile_setup(offline: OfflinePhase, group: CompilationGroup) -> None:
    """Compile the program that starts the runs of a group."""
    _bind_placeholder_setup(offline, group).compile()


def _bind_placeholder_setup(offline: OfflinePhase, group: CompilationGroup) -> BoundProgram:
    rows = np.array([group.case_indices[0] * offline.spec.seed_count])
    return _bind_setup(offline, rows, group, is_placeholder=True)


def _bind_setup(
    offline: OfflinePhase, rows: np.ndarray, group: CompilationGroup, is_placeholder: bool = False
) -> BoundProgram:
    """Bind `_initialize_runs` to these runs. A placeholder computes no log and no envelope."""
    spec, key, width = offline.spec, group.key, group.setup_batch_size
    build_settings = partial(_build_run_settings, spec, key)
    settings = offline.stack_settings(build_settings, rows, width, "run settings")
    results = None
    if spec.fits_envelopes:
        cases = spec.cases[spec.list_case_indices(rows)]
        reads_data = any(spec.get_agent_spec(case).may_read_data for case in cases)
        if reads_data and not is_placeholder:
            counts = offline.get_logs(rows, width)
        else:
            counts = offline.get_zeros(offline_phase.allocate_counts, rows, width)
        if is_placeholder:
            tables = offline.get_zeros(offline_phase.allocate_envelope, rows, width)
        else:
            tables = offline.get_envelopes(rows, width)
        tables = offline_phase.select_tables(tables, has_floor=key.passes_floor)
        results = OfflineResults(counts, tables)
    roots: ArrayLike = np.zeros((3, width), np.uint32)
    if not is_placeholder:
        roots = derive_roots(spec.get_padded_seeds(rows, width)).online
    initialize = jit_with_options(_initialize_runs, "key", is_hot=False)
    return BoundProgram(initialize, roots, settings, results, np.int32(spec.episodes), key=key)


def _build_run_settings(spec: SweepSpec, key: CompilationKey, case: Case) -> RunSettings:
    variant = spec.get_agent_spec(case).variant
    traced_options = {"c1": spec.c1, "c2": spec.c2} | {
        axis.name: spec.get_value(axis.name, case)
        for axis in OPTION_AXES
        if key.is_traced(axis.name)
    }
    return RunSettings(
        traced_options={name: np.float32(value) for name, value in traced_options.items()},
        variant=variant and jax.tree.map(np.int32, variant),
        agent_settings=spec.get_agent_settings(case),
        mdp=spec.get_model(case).padded,
        logged_mdp=spec.get_log_source(case).logged_mdp,
        envelope=spec.get_envelope(case),
        reads_fit=np.bool_(spec.reads_fit(case)),
    )


def _restore_envelope(
    data: Dataset, tables: EnvelopeTables, reads_fit: ArrayLike, options: Options
) -> Envelope:
    """Build a run's envelope. Without a fit, it has the bounds that the reward range gives."""

    def select_table(name: str) -> Array:
        low, high = data.reward_range
        reward = high if name.endswith("upper") else low
        steps_left = compute_steps_left(data.shape[0], tables[name])
        return jnp.where(reads_fit, tables[name], reward * steps_left)

    fit_options = {axis.name: options[axis.name] for axis in FIT_AXES}
    return build_envelope(data, {name: select_table(name) for name in tables}, **fit_options)


def _build_run_agent(
    settings: RunSettings, results: OfflineResults | None, key: CompilationKey
) -> Agent:
    options: Options = {**dict(key.static_options), **settings.traced_options}
    data = None
    envelope = settings.envelope
    if results is not None:
        data = build_dataset(settings.logged_mdp or settings.mdp, results.counts)
        envelope = _restore_envelope(data, results.envelope_tables, settings.reads_fit, options)
    assert envelope is not None
    offline = Offline(
        data=data if key.passes_data else None,
        envelope=envelope,
        delta=options["delta"],
        bonus_scale=options["bonus_scale"],
        c1=options["c1"],
        c2=options["c2"],
    )
    source = settings.variant if key.source is None else key.source
    assert source is not None
    return build_agent(source, offline, settings.agent_settings, stationary=options["stationary"])


def _initialize_runs(
    roots: Array,
    settings: RunSettings,
    results: OfflineResults | None,
    episodes: Array,
    key: CompilationKey,
) -> Run:
    def initialize_one_run(
        root: Array, settings: RunSettings, results: OfflineResults | None
    ) -> Run:
        mdp = settings.mdp
        agent = _build_run_agent(settings, results, key)
        replan = settings.traced_options.get("replan")
        executor = build_executor(agent, mdp.shape, mdp.random_rewards, replan)
        run = initialize_run(root, mdp, executor, episodes, key.counts_visits)
        if key.source is None:
            return run
        # A builder may compute settings from traced values, which only this check sees.
        regret = checks.mask_invalid(agent.check(mdp, episodes), run.run_state.regret)
        return run._replace(run_state=run.run_state._replace(regret=regret))

    return map_over_runs(initialize_one_run, roots, settings, results)
