"""The kernel's loop over episodes, which mirrors `xla/episode.py`."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from qjax.backends.gpu.cooperative.agent import Policy, Steps, ThreadAgent, ThreadNoise, Transitions
from qjax.backends.gpu.cooperative.environment import ThreadEnvironment
from qjax.backends.gpu.cooperative.epoch_counts import record_visits
from qjax.backends.gpu.simt.language import Table, fold_range, run_if
from qjax.backends.state import RunState
from qjax.backends.xla.episode import accumulate_regret
from qjax.utils.compensated import CompensatedSum


class EpisodeLoop(NamedTuple):
    """One run, as one of its threads sees it. A `RunState` holds tables in place of arrays."""

    agent: ThreadAgent
    environment: ThreadEnvironment
    agent_stream: Table
    start: str

    def advance(self, run_state: RunState, first: Array, end: Array) -> RunState:
        return fold_range(end - first, lambda x, k: self._simulate_episode(x, first + k), run_state)

    def plan(self, run_state: RunState, episode: Array) -> tuple[RunState, Policy]:
        noise = ThreadNoise([self.agent_stream[word] for word in range(3)], episode)
        agent_state = self.agent.plan(run_state.agent_state, noise)
        return run_state._replace(agent_state=agent_state), self.agent.get_policy(agent_state)

    def _simulate_episode(self, run_state: RunState, episode: Array) -> RunState:
        environment = self.environment
        run_state, policy = self.plan(run_state, episode)
        environment.draw_states(episode)
        environment.evaluate_policy(policy)
        if self.start == "realised":
            first_state = environment.model.sample_initial_state(environment.draws[0])
            episode_regret = environment.get_regret(first_state)
        else:
            episode_regret = environment.compute_average_regret()
        regret = accumulate_regret(
            CompensatedSum(run_state.regret, run_state.compensation),
            episode_regret,
            self.agent.is_plan_valid(),
        )
        run_state = self.observe_steps(run_state, environment.sample_steps(policy, episode))
        return run_state._replace(regret=regret.total, compensation=regret.compensation)

    def observe_steps(self, run_state: RunState, steps: Steps) -> RunState:
        visits: Any = run_state.visits
        group, horizon = self.environment.group, self.environment.horizon

        def record_step(row: Array) -> None:
            stage = row + horizon - len(visits)
            step = Transitions(stage, steps.states[stage], steps.actions[stage], jnp.int32(1), None)
            record_visits(visits, horizon, step)

        if visits is not None:
            run_if(steps.is_active, lambda: group.loop_owned(len(visits), record_step))
        return run_state._replace(agent_state=self.agent.update(run_state.agent_state, steps))
