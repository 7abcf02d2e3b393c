"""The kernel's loop over epochs, which mirrors `xla/epoch_loop.py`."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from qjax.backends.gpu.cooperative.environment import ThreadEnvironment
from qjax.backends.gpu.cooperative.episode_loop import EpisodeLoop
from qjax.backends.gpu.cooperative.epoch_counts import ThreadEpochSampler
from qjax.backends.gpu.simt.language import Index, Table, ThreadGroup, loop_range, run_if, update_if
from qjax.backends.state import RunState
from qjax.backends.xla.episode import accumulate_regret
from qjax.utils.compensated import CompensatedSum


class EpochLoop(NamedTuple):
    episodes: EpisodeLoop
    max_trajectory_count: Array | None  # the longest epoch that is sampled as trajectories

    @property
    def environment(self) -> ThreadEnvironment:
        return self.episodes.environment

    @property
    def group(self) -> ThreadGroup:
        return self.environment.group

    def advance(self, run_state: RunState, first: Array, end: Array) -> RunState:
        """Simulate the epochs that end by episode `end`. A finished run repeats its last plan."""

        def advance_epoch(carry: tuple[RunState, Array]) -> tuple[RunState, Array]:
            run_state, is_complete = self._simulate_epoch(carry[0], end)
            is_unfinished = is_complete & (run_state.get_epoch().first_episode < end)
            return run_state, self.group.vote_any(is_unfinished)

        run_state, _ = lax.while_loop(lambda x: x[1], advance_epoch, (run_state, first < end))
        return run_state

    def _simulate_epoch(self, before: RunState, end: Array) -> tuple[RunState, Array]:
        agent, max_trajectory_count = self.episodes.agent, self.max_trajectory_count
        epoch: Any = before.epoch
        first = epoch.first_episode
        after, policy = self.episodes.plan(before, first)
        length = agent.compute_epoch_length(after.agent_state, policy, epoch.start_counts, first)
        is_complete = length <= end - first
        is_short = jnp.bool(max_trajectory_count is not None and length <= max_trajectory_count)
        sampler = ThreadEpochSampler(
            environment=self.environment,
            policy=policy,
            first_episode=first,
            length=length,
            is_active=is_complete & ~is_short,
            start_counts=Table((self.environment.state_count,), jnp.int32),  # all 0 between epochs
            visits=before.visits,  # type: ignore[arg-type]
        )

        self.environment.evaluate_policy(policy)
        episode_regret, is_valid = self.environment.compute_average_regret(), agent.is_plan_valid()
        run_if((self.group.lane == 0) & ~is_short, sampler.sample_start_counts)
        if max_trajectory_count is not None:
            run_if(is_short, sampler.count_trajectory_starts)
        self.group.barrier()
        if self.episodes.start == "realised":
            episode_regret = self._compute_realised_regret(sampler)
        regret = accumulate_regret(
            CompensatedSum(epoch.regret, before.compensation),
            episode_regret * jnp.float32(jnp.minimum(length, end - first)),
            is_valid,
        )

        def observe_counts(run_state: RunState) -> RunState:
            agent_state, _ = agent.update_from_counts(run_state.agent_state, sampler)
            return run_state._replace(agent_state=agent_state)

        if max_trajectory_count is not None:
            trajectory_count = jnp.where(is_complete & is_short, length, 0)
            after = self._simulate_trajectories(after, sampler, trajectory_count)
        after = update_if(self.group.vote_any(sampler.is_active), observe_counts, after)
        self._record_epoch(epoch, sampler, is_complete)
        after = after._replace(
            regret=regret.total,
            compensation=jnp.where(is_complete, regret.compensation, before.compensation),
            epoch=epoch._replace(
                first_episode=first + jnp.where(is_complete, length, 0),
                regret=jnp.where(is_complete, regret.total, epoch.regret),
                plan_count=epoch.plan_count + is_complete,
            ),
        )
        return after, is_complete

    def _compute_realised_regret(self, sampler: ThreadEpochSampler) -> Array:
        def add_start(total: Array, state: Array) -> Array:
            fraction = jnp.float32(sampler.start_counts[state]) / jnp.float32(sampler.length)
            return total + fraction * self.environment.get_regret(state)

        own_part = self.group.fold_owned(self.environment.state_count, add_start, jnp.float32(0))
        (regret,) = self.group.reduce(jnp.add, 0.0, own_part)
        return regret

    def _simulate_trajectories(
        self, run_state: RunState, sampler: ThreadEpochSampler, episode_count: Array
    ) -> RunState:
        def simulate_trajectory(carry: tuple[RunState, Array]) -> tuple[RunState, Array]:
            run_state, offset = carry
            episode = sampler.first_episode + offset
            self.environment.draw_states(episode)
            self.group.barrier()
            steps = self.environment.sample_steps(sampler.policy, episode, offset < episode_count)
            return self.episodes.observe_steps(run_state, steps), offset + 1

        run_state, _ = lax.while_loop(
            lambda carry: self.group.vote_any(carry[1] < episode_count),
            simulate_trajectory,
            (run_state, jnp.int32(0)),
        )
        return run_state

    def _record_epoch(self, epoch: Any, sampler: ThreadEpochSampler, is_complete: Array) -> None:
        def record_state(state: Array) -> None:
            def record_action(stage: Index) -> None:
                epoch.policy[stage, state] = sampler.policy(stage, state)

            epoch.start_counts[state] += jnp.where(is_complete, sampler.start_counts[state], 0)
            sampler.start_counts[state] = 0
            loop_range(self.environment.horizon, record_action)

        self.group.loop_owned(self.environment.state_count, record_state)
