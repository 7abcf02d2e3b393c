"""The executor of a `GuardProgram`, which wraps any other executor."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from qjax.agents.guard import Guard, GuardState, requires_safe_policy
from qjax.agents.program import UserProgram
from qjax.agents.task import Task, Trajectory
from qjax.backends.executor import AgentExecutor, EpochTotals, Plan, SampleCounts, Traits
from qjax.backends.xla.arrays import lanes, reductions, views
from qjax.backends.xla.arrays.fusion import materialize
from qjax.model.slots import Successors
from qjax.sampling.streams import Noise


class GuardExecutor(AgentExecutor[GuardState]):
    executor: AgentExecutor
    guard: Guard
    rewards: Array | None = None  # [H, A, S], for epochs

    @property
    def traits(self) -> Traits:
        return self.executor.traits._replace(tests_envelope=True, has_guard=True)

    @property
    def user_program(self) -> UserProgram | None:
        return self.executor.user_program

    def start(self, task: Task, successors: Successors) -> tuple[AgentExecutor, GuardState]:
        executor, agent_state = self.executor.start(task, successors)
        rewards = task.rewards.swapaxes(1, 2) if self.traits.uses_epochs else None
        started = replace(self, executor=executor, rewards=rewards)
        return started, GuardState.from_agent_state(agent_state).share_trust(executor.apply_trust)

    def plan(self, state: GuardState, noise: Noise) -> Plan[GuardState]:
        policy, agent_state, is_valid = self.executor.plan(state.agent_state, noise)
        is_safe = materialize(jnp.int32(requires_safe_policy(state.balance, state.trusts)))
        mask = views.expand_leading_axes(is_safe, policy.shape) > 0
        policy = materialize(jnp.where(mask, self.guard.safe_policy, policy))
        return Plan(policy, state._replace(agent_state=agent_state, is_safe=is_safe), is_valid)

    def update(self, state: GuardState, trajectory: Trajectory) -> GuardState:
        state = state._replace(agent_state=self.executor.update(state.agent_state, trajectory))
        floor = lanes.select_entry(self.guard.floor, trajectory.states[0])
        returns, floor = materialize((_sum_first_axis(trajectory.rewards), floor))
        state = self.guard.add_episodes(state, 1, returns, floor, materialize)
        return state.share_trust(self.executor.apply_trust)

    def compute_epoch_length(
        self, state: GuardState, policy: Array, start_counts: Array, episode_count: Array
    ) -> Array:
        length = self.executor.compute_epoch_length(
            state.agent_state, policy, start_counts, episode_count
        )
        return self.guard.limit_epoch_length(state, length)

    def update_from_counts(
        self, state: GuardState, policy: Array, sample_counts: SampleCounts
    ) -> tuple[GuardState, EpochTotals]:
        agent_state, totals = self.executor.update_from_counts(
            state.agent_state, policy, sample_counts
        )

        def add_stage(returns: Array, stage: Array) -> Array:
            if totals.reward_sums is not None:
                return returns + views.read_entry(totals.reward_sums, stage)
            assert self.rewards is not None
            actions = views.read_entry(policy, stage)
            rewards = lanes.select_entry(views.make_view(self.rewards, stage), actions)
            return returns + rewards * jnp.float32(views.read_entry(totals.state_visits, stage))

        start_counts = materialize(jnp.float32(totals.state_visits[0]))
        state_returns = reductions.loop_over_stages(
            add_stage, jnp.zeros_like(start_counts), len(policy)
        )
        state = self.guard.add_episodes(
            state._replace(agent_state=agent_state),
            episode_count=materialize(totals.state_visits[0].sum(0, jnp.int32)),
            returns=materialize(_sum_first_axis(materialize(state_returns))),
            floors=materialize(reductions.compute_expectation(start_counts, self.guard.floor)),
            barrier=materialize,
        )
        return state.share_trust(self.executor.apply_trust), totals

    def randomize_counts(self, state: GuardState, key: Array) -> GuardState:
        return state._replace(agent_state=self.executor.randomize_counts(state.agent_state, key))

    def get_visits(self, state: GuardState) -> Array | None:
        return self.executor.get_visits(state.agent_state)

    def get_quantity(self, name: str, state: GuardState, noise: Noise) -> Array | None:
        if name in ("balance", "trusts"):
            return getattr(state, name)
        return self.executor.get_quantity(name, state.agent_state, noise)


def _sum_first_axis(terms: Array) -> Array:
    return reductions.sum_terms(lambda k: views.read_entry(terms, k), len(terms), is_hot=False)
