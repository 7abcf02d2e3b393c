"""The guard: a conservative-exploration constraint against the safe policy's floor.

It is qjax's own, and docs/learners.md says what it guarantees. Returns and floors are for rewards
in [0, 1], and so are measured from the least possible return.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from qjax.agents.base import Agent, BuiltInAgent
from qjax.agents.program import AgentProgram
from qjax.agents.registry import BUILT_IN_AGENTS, AgentEntry
from qjax.agents.sampling import envelope_sampling
from qjax.agents.task import Task, Trajectory
from qjax.agents.trust import update_trust
from qjax.model.mdp import MDP
from qjax.offline.envelope import Envelope, check_envelope, rescale_floor
from qjax.rules import sharp
from qjax.utils import checks
from qjax.utils.barrier import Barrier, skip_barrier
from qjax.utils.compensated import CompensatedSum

BUDGET = 0.05


def compute_balance_change[T: (Array, float)](returns: T, floors: T, budget: T) -> T:
    """Compute what episodes add to the balance."""
    return returns - (1 - budget) * floors


class GuardIncrements[T: (Array, float)](NamedTuple):
    balance: T
    safe_episode_count: T
    surplus: T  # what the safe policy has earned above its floor


def requires_safe_policy(balance: Array | float, trusts: Array | int) -> Array | bool:
    """Return whether the next episode must follow the safe policy."""
    return (balance < 0) & (trusts > 0)


def compute_increments[T: (Array, float)](
    *, is_safe: T, episode_count: T | int, returns: T, floors: T, surplus: T, budget: T
) -> GuardIncrements[T]:
    """Compute what some episodes of one policy add to the guard's totals, in JAX or in float64.

    Args:
        is_safe: 1 if the safe policy was required, or else 0.
        episode_count: the number of episodes.
        returns, floors: their total return, and the total floor that it is measured against.
        surplus: how much their steps of the safe policy earned above its floor.
        budget: the fraction of the floor that exploration may lose.
    """
    return GuardIncrements(
        balance=compute_balance_change(returns, floors, budget),
        safe_episode_count=is_safe * episode_count,
        surplus=is_safe * surplus,
    )


def compute_max_epoch_length(balance: Array, max_floor: Array, budget: Array) -> Array:
    """Compute the longest epoch in which only the last episode can start with `balance < 0`."""
    required = (1 - budget) * max_floor
    return jnp.where(required > 0, 1 + abs(balance) / required, jnp.inf)


def refutes_floor(
    n: Array, surplus: Array, max_floor: Array, horizon: int, delta: ArrayLike
) -> Array:
    """Return whether n safe episodes, which earned `surplus` above their floors, refute those.

    If they are true, that never happens, with probability 1 - δ/2.
    """
    mean, top = surplus / jnp.maximum(n, 1), jnp.full_like(surplus, horizon)
    variance = jnp.maximum((top - mean) * (mean + max_floor), 0)  # Bhatia and Davis's bound
    eps = sharp.compute_rate(sharp.Visits(n), 2, delta)
    bound_mean = jnp.vectorize(sharp.bound_mean, excluded={5})
    return bound_mean(n, mean, variance, top, eps, (1, 1)) < 0


class GuardState[State](NamedTuple):
    agent_state: State  # of the guarded agent
    balance: Array
    compensation: Array  # of `balance`
    is_safe: Array  # 1 if the current plan is the safe policy, or else 0
    safe_episode_count: Array
    surplus: Array  # what the safe episodes earned above their floors
    trusts: Array  # 1, or 0 once the envelope is rejected

    @classmethod
    def from_agent_state(cls, agent_state: State) -> "GuardState[State]":
        zero, no_episodes = jnp.float32(0), jnp.int32(0)
        return cls(
            agent_state=agent_state,
            balance=zero,
            compensation=zero,
            is_safe=no_episodes,
            safe_episode_count=no_episodes,
            surplus=zero,
            trusts=no_episodes + 1,
        )

    def share_trust(
        self, apply_trust: Callable[[State, Array], tuple[State, Array]]
    ) -> "GuardState[State]":
        """Reject the envelope in both the guard and its agent, once either has."""
        agent_state, trusts = apply_trust(self.agent_state, self.trusts)
        return self._replace(agent_state=agent_state, trusts=trusts)


class Guard(NamedTuple):
    """The guard's constants, and its transition function, which all back ends share."""

    safe_policy: Array  # [H, S]
    floor: Array  # [S], at the first stage
    max_floor: Array
    budget: Array
    delta: Array

    def limit_epoch_length(self, state: GuardState, length: Array) -> Array:
        max_length = compute_max_epoch_length(state.balance, self.max_floor, self.budget)
        return jnp.where((state.trusts > 0) & (max_length < length), jnp.int32(max_length), length)

    def add_episodes[State](
        self,
        state: GuardState[State],
        episode_count: Array | int,
        returns: Array,
        floors: Array,
        barrier: Barrier = skip_barrier,
    ) -> GuardState[State]:
        """Account for episodes of one plan, with these total `returns` and `floors`."""
        increments = compute_increments(
            is_safe=state.is_safe,
            episode_count=episode_count,
            returns=returns,
            floors=floors,
            surplus=returns - floors,
            budget=self.budget,
        )
        balance = CompensatedSum(state.balance, state.compensation).add(increments.balance, barrier)
        safe_episode_count = state.safe_episode_count + increments.safe_episode_count
        surplus = barrier(state.surplus + increments.surplus)
        horizon = len(self.safe_policy)
        is_refuted = refutes_floor(
            jnp.float32(safe_episode_count), surplus, self.max_floor, horizon, self.delta
        )
        return state._replace(
            balance=balance.total,
            compensation=balance.compensation,
            safe_episode_count=safe_episode_count,
            surplus=surplus,
            trusts=update_trust(state.trusts, ~is_refuted),
        )


class GuardProgram(AgentProgram[GuardState]):
    program: AgentProgram
    guard: Guard

    def with_replan(self, replan: ArrayLike) -> "GuardProgram":
        return replace(self, program=self.program.with_replan(replan))

    def init(self, task: Task) -> GuardState:
        return GuardState.from_agent_state(self.program.init(task)).share_trust(
            self.program.apply_trust
        )

    def policy(self, task: Task, state: GuardState, key: Array) -> Array:
        is_safe = requires_safe_policy(state.balance, state.trusts)
        policy = self.program.policy(task, state.agent_state, key)
        return jnp.where(is_safe, self.guard.safe_policy, policy)

    def update(self, task: Task, state: GuardState, trajectory: Trajectory) -> GuardState:
        state = state._replace(
            agent_state=self.program.update(task, state.agent_state, trajectory),
            is_safe=jnp.int32(requires_safe_policy(state.balance, state.trusts)),
        )
        floor = self.guard.floor[trajectory.states[0]]
        state = self.guard.add_episodes(state, 1, trajectory.rewards.sum(), floor)
        return state.share_trust(self.program.apply_trust)


def check_budget(budget: ArrayLike) -> checks.Flag:
    budget = checks.validate_scalar("budget", budget)
    return checks.require("budget", budget, (budget >= 0) & (budget <= 1), "a share from 0 to 1")


class GuardedAgent(BuiltInAgent):
    agent: Agent
    envelope: Envelope
    budget: ArrayLike

    def check_settings(self) -> checks.Flag:
        return check_budget(self.budget)

    def check(self, mdp: MDP, episodes: ArrayLike) -> checks.Flag:
        valid = self.check_settings() & check_envelope(self.envelope, mdp)
        return valid & self.agent.check(mdp, episodes)

    def build_program(self, shape: tuple[int, int, int], random_rewards: bool) -> GuardProgram:
        floor = rescale_floor(self.envelope)[0]
        guard = Guard(
            safe_policy=self.envelope.safe_policy,
            floor=floor,
            max_floor=floor.max(),
            budget=jnp.float32(self.budget),
            delta=jnp.float32(self.envelope.delta),
        )
        return GuardProgram(self.agent.build_program(shape, random_rewards), guard)


def unwrap_guard(agent: Agent) -> Agent:
    return agent.agent if isinstance(agent, GuardedAgent) else agent


def guarded(agent: Agent, envelope: Envelope, budget: ArrayLike = BUDGET) -> Agent:
    """Let `agent` play only while the balance is 0 or more, and else play the safe policy.

    Each episode adds its return to the balance, less 1 - `budget` times `envelope.floor` at its
    start. The agent learns from every episode. Without a floor there is no guard.

    Args:
        agent: the agent that explores. It must not be guarded already.
        envelope: the bounds, from `fit_envelope` or `fit`.
        budget: the fraction of the floor that exploration may lose.

    Returns:
        An agent for `run` or `sweep`.
    """
    if not isinstance(agent, Agent) or isinstance(agent, GuardedAgent):
        raise TypeError(f"agent must be an Agent with no guard yet, got {agent!r:.80}")
    check_envelope(envelope)
    (guard := GuardedAgent(agent, envelope, budget)).check_settings()
    return guard


def build_guarded_sampling(
    envelope: Envelope, *, budget: ArrayLike = BUDGET, stationary: bool = False
) -> Agent:
    return guarded(envelope_sampling(envelope, stationary=stationary), envelope, budget)


BUILT_IN_AGENTS["guarded"] = AgentEntry(build_guarded_sampling, "Guarded sampling")
