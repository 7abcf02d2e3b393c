"""A `QLearningExecutor` in the kernel, with one thread for each step of an episode."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from qjax.agents.clipping import clip_v
from qjax.agents.model_free import QLearning
from qjax.backends.gpu.cooperative.agent import Policy, Steps, ThreadAgent, compute_pair
from qjax.backends.gpu.cooperative.counts import SumTable
from qjax.backends.gpu.cooperative.greedy import select_greedy
from qjax.backends.gpu.simt.language import ThreadGroup, update_if

type State = Any  # a `QLearningState` of tables


class ThreadQLearner(ThreadAgent[State]):
    def __init__(self, group: ThreadGroup, shape: tuple[int, int, int], executor: Any) -> None:
        super().__init__(group, shape)
        self.first_bonus, self.v_cap = executor.first_bonus, executor.v_cap

    def get_policy(self, state: State) -> Policy:
        return lambda stage, visited: state.policy[stage, visited]

    def update(self, state: State, steps: Steps) -> State:
        horizon, state_count, action_count = self.shape

        def update_q(stage: Array) -> None:
            cell = stage, compute_pair(steps.states[stage], steps.actions[stage], state_count)
            state.visits[cell] = n = state.visits[cell] + 1
            next_value = update_if(
                stage + 1 < horizon,
                lambda _: state.values[stage + 1, steps.states[stage + 1]],
                jnp.float32(0),
            )
            error = QLearning.compute_td_error(
                reward=steps.get_reward(stage), next_value=next_value, q=state.q[cell]
            )
            increment = QLearning.compute_q_increment(
                horizon, jnp.float32(n), error - state.compensation[cell], self.first_bonus[()]
            )
            SumTable(state.q, state.compensation).add(cell, increment)

        def update_policy(stage: Array) -> None:
            visited = steps.states[stage]
            action, (v,) = select_greedy(
                lambda a: [state.q[stage, compute_pair(visited, a, state_count)]], action_count
            )
            initial_q = jnp.float32(QLearning.get_initial_q(horizon))
            v_cap = initial_q if self.v_cap is None else self.v_cap[stage, 0]
            state.policy[stage, visited], state.values[stage, visited] = action, clip_v(v, v_cap)

        self.group.loop_owned(horizon, update_q)
        self.group.barrier()  # each step reads the next stage's values before those change
        self.group.loop_owned(horizon, update_policy)
        self.group.barrier()
        return state
