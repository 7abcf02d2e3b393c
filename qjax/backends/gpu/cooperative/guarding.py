"""A `GuardExecutor` in the kernel. Every thread of a run keeps the same balance."""

import jax.numpy as jnp
from jax import Array

from qjax.agents.guard import Guard, GuardState, requires_safe_policy
from qjax.backends.gpu.cooperative.agent import (
    EpochSampler,
    Policy,
    Steps,
    ThreadAgent,
    ThreadNoise,
)
from qjax.backends.gpu.cooperative.stages import fold_stages
from qjax.backends.gpu.cooperative.tables import load_scalars
from qjax.backends.gpu.simt.language import Index, Table, update_if
from qjax.backends.xla.executors.guarding import GuardExecutor


class ThreadGuard(ThreadAgent[GuardState]):
    def __init__(self, agent: ThreadAgent, executor: GuardExecutor) -> None:
        super().__init__(agent.group, agent.shape)
        self.agent, self.apply_trust = agent, executor.executor.apply_trust
        self.guard: Guard = load_scalars(executor.guard)

    def plan(self, state: GuardState, noise: ThreadNoise) -> GuardState:
        is_safe = jnp.int32(requires_safe_policy(state.balance, state.trusts))
        return state._replace(
            agent_state=self.agent.plan(state.agent_state, noise), is_safe=is_safe
        )

    def get_policy(self, state: GuardState) -> Policy:
        def get_action(stage: Index, visited: Array) -> Array:
            action = self.agent.get_policy(state.agent_state)(stage, visited)
            return jnp.where(state.is_safe > 0, self.guard.safe_policy[stage, visited], action)

        return get_action

    def is_plan_valid(self) -> Array | None:
        return self.agent.is_plan_valid()

    def update(self, state: GuardState, steps: Steps) -> GuardState:
        def add_episode(state: GuardState) -> GuardState:
            returns = fold_stages(
                self.shape[0], lambda total, stage: total + steps.get_reward(stage), jnp.float32(0)
            )
            return self.guard.add_episodes(state, 1, returns, self.guard.floor[steps.states[0]])

        state = update_if(steps.is_active, add_episode, state)
        state = state._replace(agent_state=self.agent.update(state.agent_state, steps))
        return state.share_trust(self.apply_trust)

    def compute_epoch_length(
        self, state: GuardState, policy: Policy, start_counts: Table, episode_count: Array
    ) -> Array:
        length = self.agent.compute_epoch_length(
            state.agent_state, policy, start_counts, episode_count
        )
        return self.guard.limit_epoch_length(state, length)

    def update_from_counts(
        self, state: GuardState, sampler: EpochSampler
    ) -> tuple[GuardState, Array]:
        def add_floor(total: Array, start: Array) -> Array:
            return total + jnp.float32(sampler.get_start_count(start)) * self.guard.floor[start]

        agent_state, own_returns = self.agent.update_from_counts(state.agent_state, sampler)
        own_floors = self.group.fold_owned(self.shape[1], add_floor, jnp.float32(0))
        returns, floors = self.group.reduce(jnp.add, 0.0, own_returns, own_floors)
        state = update_if(
            sampler.is_active,
            lambda state: self.guard.add_episodes(state, sampler.length, returns, floors),
            state._replace(agent_state=agent_state),
        )
        return state.share_trust(self.apply_trust), own_returns
