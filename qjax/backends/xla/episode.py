"""The start of a run, and one episode of it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from qjax.agents.task import Task, Trajectory
from qjax.backends.executor import AgentExecutor
from qjax.backends.state import Epoch, Run, RunState
from qjax.backends.xla.arrays import lanes, reductions
from qjax.backends.xla.arrays.fusion import materialize
from qjax.backends.xla.environment_tables import EnvironmentTables
from qjax.model.mdp import MDP
from qjax.model.rewards import RewardRange
from qjax.sampling import counter_rng
from qjax.sampling.streams import Noise, derive_stream_keys
from qjax.utils.compensated import CompensatedSum


class EpisodeOutcome(NamedTuple):
    run_state: RunState  # whose cumulative regret does not include this episode yet
    policy: Array
    is_valid: Array | None
    first_state: Array
    regret: Array | None


def initialize_run(
    key: Array, mdp: MDP, executor: AgentExecutor, episodes: ArrayLike, count_visits: bool = True
) -> Run:
    """Set up one run of T = `episodes` episodes."""
    horizon, states, actions = mdp.shape
    streams = derive_stream_keys(key, (horizon * (1 + mdp.random_rewards) + 1,), materialize)
    executor, agent_state = executor.start(Task.from_mdp(mdp, episodes), mdp.successors)
    initial_visits = visits = epoch = None
    if count_visits:
        initial_visits = executor.get_visits(agent_state)
        uncounted_stages = horizon - (0 if initial_visits is None else len(initial_visits))
        visits = jnp.zeros((uncounted_stages, states, actions), jnp.int32)
    if executor.traits.uses_epochs:
        policy = jnp.zeros((horizon, states), jnp.int32)
        epoch = Epoch(
            first_episode=jnp.int32(0),
            regret=jnp.float32(0),
            plan_count=jnp.int32(0),
            start_counts=policy[0],
            policy=policy,
        )
    return Run(
        executor=executor,
        streams=streams[:, :-1],
        agent_key=streams[:, -1],
        reward_range=RewardRange(*map(jnp.float32, mdp.reward_range)),
        initial_visits=initial_visits,
        run_state=RunState(
            agent_state=agent_state,
            regret=jnp.float32(0),
            compensation=jnp.float32(0),
            visits=visits,
            epoch=epoch,
        ),
    )


def simulate_episode(
    environment: EnvironmentTables, run: Run, episode: Array, start: str
) -> RunState:
    """Simulate episode number `episode` of one run, or of runs in lanes."""
    outcome, before = sample_episode(environment, run, episode, start), run.run_state
    assert outcome.regret is not None
    regret = accumulate_regret(
        CompensatedSum(before.regret, before.compensation), outcome.regret, outcome.is_valid
    )
    return outcome.run_state._replace(regret=regret.total, compensation=regret.compensation)


def sample_episode(
    environment: EnvironmentTables, run: Run, episode: Array, start: str | None
) -> EpisodeOutcome:
    """Plan, sample a trajectory and learn from it. With `start=None`, compute no regret."""
    before = run.run_state
    plan = run.executor.plan(before.agent_state, Noise(run.agent_key, episode))
    draws = materialize(counter_rng.draw_integer(run.streams, episode))
    trajectory, regret = environment.simulate_episode(plan.policy, draws, start)
    run = run.with_state(before._replace(agent_state=plan.agent_state))
    return EpisodeOutcome(
        run_state=observe_trajectory(environment, run, plan.policy, trajectory, episode),
        policy=plan.policy,
        is_valid=plan.is_valid,
        first_state=trajectory.states[0],
        regret=regret,
    )


def observe_trajectory(
    environment: EnvironmentTables, run: Run, policy: Array, trajectory: Trajectory, episode: Array
) -> RunState:
    observed = trajectory
    if run.executor.traits.stationary:  # episode numbers leave the upper half of the counters free
        draw = materialize(counter_rng.draw_integer(run.streams[:, 0], ~episode))
        observed = environment.append_final_state(trajectory, policy, draw)
    agent_state = run.executor.update(run.run_state.agent_state, observed)
    visits = run.run_state.visits
    if visits is not None and (stage_count := len(visits)):
        visits = lanes.increment_per_stage(
            visits, trajectory.states[-stage_count:], trajectory.actions[-stage_count:]
        )
    return run.run_state._replace(agent_state=agent_state, visits=visits)


def accumulate_regret(
    regret: CompensatedSum, increment: Array, is_valid: Array | None
) -> CompensatedSum:
    """Add to the cumulative regret, which becomes NaN after an invalid plan."""
    regret = regret.add_non_negative(increment, materialize, reductions.maximum)
    if is_valid is None:
        return regret
    return regret._replace(total=jnp.where(is_valid, regret.total, jnp.nan))
