"""The executors of agents that are written for one run, as `init`, `policy` and `update`."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from qjax.agents.program import UserAgent, UserProgram
from qjax.agents.task import Task, Trajectory
from qjax.backends.executor import AgentExecutor, Plan, Traits
from qjax.model.slots import Successors
from qjax.sampling.streams import Noise
from qjax.utils import checks


class UserAgentExecutor(AgentExecutor[object]):
    """Calls any JAX code, which `jax.vmap` maps over the lanes."""

    program: UserProgram
    allowed: Array | None = None  # [H, A, S]

    @property
    def traits(self) -> Traits:
        return Traits(is_fusible=False, fits_kernel=False, is_elementwise=False)

    @property
    def user_program(self) -> UserProgram:
        return self.program

    def start(self, task: Task, successors: Successors) -> tuple[AgentExecutor, object]:
        allowed = None if task.allowed is None else jnp.int32(task.allowed).swapaxes(1, 2)
        return replace(self, allowed=allowed), self.program.init(task)

    def plan(self, state: object, noise: Noise) -> Plan[object]:
        horizon, states, action_count = self.program.shape

        def call_policy(agent: UserAgent, state: object, key_data: Array) -> Array:
            key = jax.random.wrap_key_data(key_data[:2], impl="threefry2x32")
            actions = agent.policy(state, jax.random.fold_in(key, noise.episode))
            checks.validate_shape(
                "the agent's policy", actions, (horizon, states), "actions [H, S]"
            )
            return actions

        has_lanes = noise.key.ndim > 1
        mapped = jax.vmap(call_policy, -1, -1) if has_lanes else call_policy
        requested = mapped(self.program.agent, state, noise.key)
        actions = requested.astype(jnp.int32)
        exists = (requested >= 0) & (requested < action_count) & (requested == actions)
        if self.allowed is not None:
            exists &= jnp.take_along_axis(self.allowed, actions[:, None], 1, "clip")[:, 0] > 0
        return Plan(actions, state, is_valid=exists.all((0, 1)))

    def update(self, state: object, trajectory: Trajectory) -> object:
        update, has_lanes = type(self.program.agent).update, trajectory.states.ndim > 1
        mapped = jax.vmap(update, -1, -1) if has_lanes else update
        return mapped(self.program.agent, state, trajectory)

    def get_quantity(self, name: str, state: Any, noise: Noise) -> Array | None:
        return state if name == "state" else None


class FixedPolicyExecutor(AgentExecutor[None]):
    """Keeps the policy among the run's constants, so that XLA computes its regret only once."""

    program: UserProgram | None  # until `start`
    policy: Array | None = None

    def start(self, task: Task, successors: Successors) -> tuple[AgentExecutor, None]:
        assert self.program is not None
        return FixedPolicyExecutor(program=None, policy=self.program.agent.init(task)), None

    def plan(self, state: None, noise: Noise) -> Plan[None]:
        assert self.policy is not None
        return Plan(self.policy, state)

    def update(self, state: None, trajectory: Trajectory) -> None:
        return state
