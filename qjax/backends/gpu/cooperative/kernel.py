"""Builds the cooperative kernel for one batch, and converts the batch's state to and from it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from qjax.backends import devices
from qjax.backends.batch_layout import BatchLayout
from qjax.backends.executor import AgentExecutor
from qjax.backends.gpu.cooperative.agent import Policy, ThreadAgent
from qjax.backends.gpu.cooperative.counts import ThreadCounts
from qjax.backends.gpu.cooperative.environment import Model, ThreadEnvironment
from qjax.backends.gpu.cooperative.episode_loop import EpisodeLoop
from qjax.backends.gpu.cooperative.epoch_loop import EpochLoop
from qjax.backends.gpu.cooperative.guarding import ThreadGuard
from qjax.backends.gpu.cooperative.model_free import ThreadQLearner
from qjax.backends.gpu.cooperative.planning import ThreadPlanner
from qjax.backends.gpu.cooperative.tables import Allocator, load_scalars, read_arrays, store_scalars
from qjax.backends.gpu.simt import launching
from qjax.backends.gpu.simt.geometry import Geometry
from qjax.backends.gpu.simt.language import Index, Table, ThreadGroup, fold_range
from qjax.backends.state import CheckpointMetrics, Run, RunState
from qjax.backends.xla.environment_tables import EnvironmentTables
from qjax.backends.xla.epoch_loop import compute_max_trajectory_count
from qjax.backends.xla.executors.counts import Counts
from qjax.backends.xla.executors.guarding import GuardExecutor
from qjax.backends.xla.executors.model_free import QLearningExecutor
from qjax.backends.xla.executors.planning import PlannerExecutor
from qjax.backends.xla.executors.user_agent import FixedPolicyExecutor


class _ThreadFixedPolicy(ThreadAgent[None]):
    def __init__(self, group: ThreadGroup, shape: tuple[int, int, int], executor: Any) -> None:
        super().__init__(group, shape)
        self.policy: Table = executor.policy

    def get_policy(self, state: None) -> Policy:
        return lambda stage, visited: self.policy[stage, visited]


def _build_agent(
    group: ThreadGroup, shape: tuple[int, int, int], executor: AgentExecutor
) -> ThreadAgent:
    match executor:
        case GuardExecutor():
            return ThreadGuard(_build_agent(group, shape, executor.executor), executor)
        case PlannerExecutor():
            return ThreadPlanner(group, shape, executor)
        case QLearningExecutor():
            return ThreadQLearner(group, shape, executor)
        case FixedPolicyExecutor():
            return _ThreadFixedPolicy(group, shape, executor)
    raise NotImplementedError(f"the cooperative kernel has no {type(executor).__name__}")


def _is_counts(node: object) -> bool:
    return isinstance(node, Counts)


def _allocate_state(allocator: Allocator, run_state: RunState) -> RunState:
    def allocate_node(node: Any) -> Any:
        return (
            ThreadCounts.allocate(allocator, node) if _is_counts(node) else allocator.allocate(node)
        )

    return jax.tree.map(allocate_node, run_state, is_leaf=_is_counts)


def _read_state(tables: RunState, contents: dict[Table, Array], before: RunState) -> RunState:
    def read_node(old: Any, node: Any) -> Any:
        return node.read_counts(contents, old) if _is_counts(old) else contents[node]

    return jax.tree.map(read_node, before, tables, is_leaf=_is_counts)


def advance_runs(
    environment: EnvironmentTables,
    run: Run,
    completed_episode_count: Array,
    checkpoint_episodes: Array,
    layout: BatchLayout,
    start: str,
    execute: launching.Execute,
) -> tuple[RunState, CheckpointMetrics]:
    """Implement `Backend.advance_runs` with one launch."""
    traits, run_count, allocator = run.executor.traits, len(run.run_state.regret), Allocator()
    model = Model.allocate(allocator, environment)
    constants = allocator.allocate(run.with_state(None))  # type: ignore[arg-type]
    state_tables = _allocate_state(allocator, run.run_state)
    bounds = jnp.int32(jnp.append(completed_episode_count, checkpoint_episodes))
    episode_counts: Table = allocator.allocate(bounds[:, None], is_common=True)
    metrics: Any = jax.tree.map(
        lambda x: Table(checkpoint_episodes.shape, x.dtype, is_cold=True),
        jax.eval_shape(CheckpointMetrics.from_run, run),
    )

    def simulate_run(group: ThreadGroup) -> None:
        episodes = EpisodeLoop(
            agent=_build_agent(group, environment.shape, constants.executor),
            environment=ThreadEnvironment(group, model, constants.streams, traits.stationary),
            agent_stream=constants.agent_key,
            start=start,
        )
        loop: EpisodeLoop | EpochLoop = episodes
        if traits.uses_epochs:
            draws = model.tables.count_sampler.draws_per_stage[()]
            max_count = compute_max_trajectory_count(environment.shape, draws, traits)
            loop = EpochLoop(episodes, max_count if layout.samples_trajectories else None)

        def advance_to_checkpoint(run_state: RunState, index: Index) -> RunState:
            def store_metrics() -> None:
                for table, value in zip(metrics, values, strict=True):
                    if table is not None:
                        table[index] = value

            run_state = loop.advance(run_state, episode_counts[index], episode_counts[index + 1])
            values = CheckpointMetrics.from_run(constants.with_state(run_state))
            group.run_once(store_metrics)
            return run_state

        initial = load_scalars(state_tables)
        final = fold_range(len(checkpoint_episodes), advance_to_checkpoint, initial)
        group.barrier()  # if there were no episodes, another thread may still be loading them
        group.run_once(lambda: store_scalars(state_tables, final))

    device = devices.get_current_device()
    with devices.use_device(device._replace(is_cpu=False)):  # in the emulator too
        kernel = launching.build_kernel(
            simulate_run,
            Geometry.from_parallelism(environment.shape[1]),
            run_count,
            device.shared_memory,
        )
    contents = launching.launch_kernel(kernel, allocator.contents, run_count, execute)
    return _read_state(state_tables, contents, run.run_state), read_arrays(metrics, contents)
