"""The episode loop in ordinary JAX operations."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from qjax.backends.batch_layout import BatchLayout
from qjax.backends.state import CheckpointMetrics, Run, RunState, scan_checkpoints
from qjax.backends.xla import deferred_regret, epoch_loop
from qjax.backends.xla.arrays import fusion
from qjax.backends.xla.environment_tables import EnvironmentTables
from qjax.backends.xla.episode import simulate_episode
from qjax.backends.xla.executors.counts import Counts
from qjax.backends.xla.executors.half_counts import HalfCounts
from qjax.backends.xla.regret_evaluation import DenseRegretEvaluator

# Outside a command buffer, the host waits for a GPU at every iteration of a loop of unknown length.
GPU_CHUNK_EPISODES = 64

# Below these sizes of one run's dense tables, their extra work costs more than the cache misses.
MIN_BYTES_FOR_HALF_COUNTS = 2**18
MIN_STATES_FOR_DEFERRED_REGRET = 48


def simulate_batch(
    environment: EnvironmentTables,
    run: Run,
    completed_episode_count: Array,
    checkpoint_episodes: Array,
    layout: BatchLayout,
    start: str,
) -> tuple[RunState, CheckpointMetrics]:
    loop: Callable[..., tuple[RunState, CheckpointMetrics]]
    loop = partial(_simulate_to_checkpoints, start=start, layout=layout)
    if run.executor.traits.is_fusible:
        loop = fusion.compile_as_one_kernel(loop)
    return _map_over_batch(
        loop, layout, environment, run, completed_episode_count, checkpoint_episodes
    )


def sample_pending_visits(
    environment: EnvironmentTables, run: Run, episode_count: Array, layout: BatchLayout
) -> Array | None:
    """Sample the visits of a batch's unfinished epochs, if it uses epochs."""
    if not run.executor.traits.uses_epochs:
        return None
    sample_visits = fusion.compile_as_one_kernel(epoch_loop.sample_pending_visits)
    return _map_over_batch(sample_visits, layout, environment, run, episode_count)


def _map_over_batch[T](
    function: Callable[..., T],
    layout: BatchLayout,
    environment: EnvironmentTables,
    run: Run,
    *shared: Array,
) -> T:
    """Call a `function` that is written for one run, or for runs in lanes."""
    if layout.in_lanes:
        return function(environment, run, *shared)
    if layout.width == 1:
        result = function(_get_first_lane(environment), _get_first_lane(run), *shared)
        return jax.tree.map(lambda leaf: leaf[..., None], result)
    if environment.initial.shape[-1] == 1:
        mapped = jax.vmap(lambda run: function(_get_first_lane(environment), run, *shared), -1, -1)
        return mapped(run)
    return jax.vmap(lambda *batched: function(*batched, *shared), -1, -1)(environment, run)


def _simulate_to_checkpoints(
    environment: EnvironmentTables,
    run: Run,
    completed_episode_count: Array,
    checkpoint_episodes: Array,
    start: str,
    layout: BatchLayout,
) -> tuple[RunState, CheckpointMetrics]:
    simulate = epoch_loop.simulate_epochs if run.executor.traits.uses_epochs else _simulate_episodes
    advance = partial(simulate, environment, start=start, layout=layout)
    # Beside a draw from the posterior, reading the counts takes no time.
    if _is_dense_cpu_run(environment, run, layout) and not run.executor.traits.is_dense:
        episode_count = checkpoint_episodes[-1] - completed_episode_count
        add_half_counts = partial(_add_half_counts, episode_count=episode_count)
        run = run.with_state(_map_counts(add_half_counts, run.run_state))
    run_state, metrics = scan_checkpoints(
        advance, run, completed_episode_count, checkpoint_episodes
    )
    return _map_counts(lambda counts: counts._replace(half=None), run_state), metrics


def _is_dense_cpu_run(environment: EnvironmentTables, run: Run, layout: BatchLayout) -> bool:
    """Return whether it is one run of a dense model, and learns from every episode in a kernel."""
    traits = run.executor.traits
    return (
        fusion.is_on_cpu()
        and layout.width == 1
        and isinstance(environment.regret_evaluator, DenseRegretEvaluator)
        and traits.is_fusible
        and (traits.plans or traits.is_q_learning)
        and not traits.uses_epochs
    )


def _add_half_counts(counts: Counts, episode_count: Array) -> Counts:
    if counts.is_shared or counts.transitions.nbytes < MIN_BYTES_FOR_HALF_COUNTS:
        return counts
    return counts._replace(half=HalfCounts.from_integers(counts.transitions, episode_count))


def _map_counts(function: Callable[[Counts], Counts], run_state: RunState) -> RunState:
    """Apply `function` to the counts of any planner in `run_state`."""

    def is_counts(node: object) -> bool:
        return isinstance(node, Counts)

    return jax.tree.map(lambda x: function(x) if is_counts(x) else x, run_state, is_leaf=is_counts)


def _simulate_episodes(
    environment: EnvironmentTables,
    run: Run,
    first_episode: Array,
    end_episode: Array,
    start: str,
    layout: BatchLayout,
) -> RunState:
    is_large = len(environment.initial) >= MIN_STATES_FOR_DEFERRED_REGRET
    if is_large and _is_dense_cpu_run(environment, run, layout):
        return deferred_regret.simulate_episodes(
            environment, run, first_episode, end_episode, start
        )

    def advance_episode(episode: Array, run_state: RunState) -> RunState:
        return simulate_episode(environment, run.with_state(run_state), episode, start)

    def has_full_chunk(carry: tuple[RunState, Array]) -> Array:
        return end_episode - carry[1] >= GPU_CHUNK_EPISODES

    def advance_chunk(carry: tuple[RunState, Array]) -> tuple[RunState, Array]:
        run_state, first = carry
        run_state = lax.fori_loop(
            0, GPU_CHUNK_EPISODES, lambda k, x: advance_episode(first + jnp.int32(k), x), run_state
        )
        return run_state, first + GPU_CHUNK_EPISODES

    run_state = run.run_state
    if layout.uses_fixed_length_loops:
        run_state, first_episode = lax.while_loop(
            has_full_chunk, advance_chunk, (run_state, first_episode)
        )
    return lax.fori_loop(first_episode, end_episode, advance_episode, run_state)


def _get_first_lane[T](tree: T) -> T:
    return jax.tree.map(lambda leaf: leaf[..., 0], tree)
