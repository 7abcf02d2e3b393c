"""Epochs, whose episodes share one plan. Each run counts its episodes separately."""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from qjax.backends.batch_layout import BatchLayout
from qjax.backends.executor import Traits
from qjax.backends.state import Epoch, Run, RunState
from qjax.backends.xla.arrays import reductions, views
from qjax.backends.xla.arrays.fusion import materialize
from qjax.backends.xla.environment_tables import EnvironmentTables
from qjax.backends.xla.episode import accumulate_regret, observe_trajectory
from qjax.sampling import counter_rng
from qjax.sampling.streams import Noise
from qjax.utils.compensated import CompensatedSum

# A CPU's cost of sampling one stage as counts, in steps of a trajectory.
STEPS_PER_DRAW, STEPS_PER_SAMPLE = 0.05, 32.0
STEPS_PER_SHARED_COUNT = 0.03  # a stationary agent reads them all after each trajectory


def simulate_epochs(
    environment: EnvironmentTables,
    run: Run,
    first_episode: Array,
    end_episode: Array,
    start: str,
    layout: BatchLayout,
) -> RunState:
    """Simulate the epochs that end by `end_episode`."""

    def advance_epoch(carry: tuple[RunState, Array]) -> tuple[RunState, Array]:
        run_state, is_complete = _simulate_epoch(
            environment, run.with_state(carry[0]), end_episode, start, layout.samples_trajectories
        )
        return run_state, (is_complete & (run_state.get_epoch().first_episode < end_episode)).any()

    initial = run.run_state, first_episode < end_episode
    run_state, _ = lax.while_loop(lambda carry: carry[1], advance_epoch, initial)
    return run_state


def _simulate_epoch(
    environment: EnvironmentTables,
    run: Run,
    end_episode: Array,
    start: str,
    samples_trajectories: bool,
) -> tuple[RunState, Array]:
    """Simulate one epoch, and return whether it ends by `end_episode`.

    If it does not, only its regret up to `end_episode` is added, and it is planned again later.
    """
    before, epoch = run.run_state, run.run_state.get_epoch()
    first_episode = epoch.first_episode
    policy, agent_state, is_valid = run.executor.plan(
        before.agent_state, Noise(run.agent_key, first_episode)
    )
    length = materialize(
        run.executor.compute_epoch_length(agent_state, policy, epoch.start_counts, first_episode)
    )
    is_complete = length <= end_episode - first_episode

    sample_starts = partial(
        environment.get_count_sampler().sample_start_counts, run.streams, first_episode, length
    )
    if samples_trajectories:
        is_short = length <= compute_max_trajectory_count(
            environment.shape, environment.get_count_sampler().draws_per_stage, run.executor.traits
        )
        trajectory_starts = _count_trajectory_starts(
            environment, run, jnp.where(is_short, length, 0)
        )
        start_counts = lax.cond(is_short, lambda: trajectory_starts, sample_starts)
    else:
        start_counts = sample_starts()

    start_distribution = None
    if start == "realised":
        start_distribution = materialize(jnp.float32(start_counts) / jnp.float32(length)[None])
    episode_regret = materialize(environment.compute_regret(policy, start_distribution))
    episode_count = jnp.float32(jnp.minimum(length, end_episode - first_episode))
    regret = accumulate_regret(
        CompensatedSum(epoch.regret, before.compensation),
        materialize(reductions.add_in_order(episode_regret * episode_count)),
        is_valid,
    )
    start_counts = materialize(jnp.where(is_complete[None], start_counts, 0))

    def simulate_trajectory(offset: Array, run_state: RunState) -> RunState:
        episode = first_episode + offset
        draws = materialize(counter_rng.draw_integer(run.streams, episode))
        trajectory, _ = environment.simulate_episode(policy, draws, start=None)
        return observe_trajectory(
            environment, run.with_state(run_state), policy, trajectory, episode
        )

    def sample_counts(_: Array, run_state: RunState) -> RunState:
        return _apply_sampled_counts(environment, run.with_state(run_state), policy, start_counts)

    after, zero = before._replace(agent_state=agent_state), jnp.int32(0)
    if samples_trajectories:  # as loops, since a branch would copy the tables
        trajectory_count = jnp.where(is_complete & is_short, length, 0)
        after = lax.fori_loop(zero, trajectory_count, simulate_trajectory, after)
        after = lax.fori_loop(zero, jnp.int32(is_complete & ~is_short), sample_counts, after)
    else:
        after = sample_counts(zero, after)
    after = after._replace(
        regret=regret.total,
        compensation=jnp.where(is_complete, regret.compensation, before.compensation),
        epoch=Epoch(
            first_episode=first_episode + jnp.where(is_complete, length, 0),
            regret=jnp.where(is_complete, regret.total, epoch.regret),
            plan_count=epoch.plan_count + is_complete,
            start_counts=epoch.start_counts + start_counts,
            policy=policy,
        ),
    )
    return after, is_complete


def compute_max_trajectory_count(
    shape: tuple[int, int, int], draws: Array, traits: Traits
) -> Array:
    """Return the longest epoch that is cheaper to sample as trajectories than as counts.

    `draws` is `CountSampler.draws_per_stage`.
    """
    horizon, _, actions = shape
    shared_cost = traits.stationary * STEPS_PER_SHARED_COUNT * actions / horizon
    return (STEPS_PER_SAMPLE + STEPS_PER_DRAW * draws) / (1 + shared_cost * draws)


def _count_trajectory_starts(
    environment: EnvironmentTables, run: Run, episode_count: Array
) -> Array:
    epoch = run.run_state.get_epoch()

    def count_start(offset: Array, counts: Array) -> Array:
        draw = counter_rng.draw_integer(run.streams[:, 0], epoch.first_episode + offset)
        state = materialize(environment.sample_initial_state(materialize(draw)))
        return views.write_row(counts, state, views.read_entry(counts, state) + 1)

    return lax.fori_loop(
        jnp.int32(0), episode_count, count_start, jnp.zeros_like(epoch.start_counts)
    )


def _apply_sampled_counts(
    environment: EnvironmentTables, run: Run, policy: Array, start_counts: Array
) -> RunState:
    (horizon, _, actions), before = environment.shape, run.run_state
    sample_counts = environment.get_count_sampler().bind_epoch(
        run.streams, before.get_epoch().first_episode, policy, start_counts
    )
    agent_state, totals = run.executor.update_from_counts(before.agent_state, policy, sample_counts)
    visits = before.visits
    if visits is not None and (stage_count := len(visits)):
        state_visits = totals.state_visits[horizon - stage_count : horizon]
        visits = visits + _expand_by_action(state_visits, policy[-stage_count:], actions)
    return before._replace(agent_state=agent_state, visits=visits)


def _expand_by_action(state_visits: Array, policy: Array, actions: int) -> Array:
    """Convert visits `[stage, S]` to `[stage, S, A]`."""
    shape = *policy.shape[:2], actions, *policy.shape[2:]
    is_played = lax.broadcasted_iota(jnp.int32, shape, 2) == policy[:, :, None]
    return jnp.where(is_played, state_visits[:, :, None], 0)


def sample_pending_visits(environment: EnvironmentTables, run: Run, episode_count: Array) -> Array:
    """Sample the visits `[H, S, A]` of the unfinished epoch. The agent never sees them."""
    (horizon, _, actions), epoch = environment.shape, run.run_state.get_epoch()
    sampler = replace(environment.get_count_sampler(), reward_odds=None)
    start_counts = sampler.sample_start_counts(
        run.streams, epoch.first_episode, episode_count - epoch.first_episode
    )
    sample_counts = sampler.bind_epoch(run.streams, epoch.first_episode, epoch.policy, start_counts)
    totals, _ = sample_counts(horizon - 1, lambda *_: None, None)
    return _expand_by_action(totals.state_visits[:horizon], epoch.policy, actions)
