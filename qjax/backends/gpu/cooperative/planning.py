"""A `PlannerExecutor` in the kernel. A stage takes one backup for each pair, and one barrier."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from qjax.agents import epochs, trust
from qjax.agents.clipping import clip_q, clip_v
from qjax.backends.gpu.cooperative import variates
from qjax.backends.gpu.cooperative.agent import (
    EpochSampler,
    Policy,
    Steps,
    ThreadAgent,
    ThreadNoise,
    Transitions,
    compute_pair,
)
from qjax.backends.gpu.cooperative.backups import StageInputs
from qjax.backends.gpu.cooperative.epoch_length import compute_pair_limit
from qjax.backends.gpu.cooperative.formulas import Scalars
from qjax.backends.gpu.cooperative.greedy import select_greedy
from qjax.backends.gpu.cooperative.rows import build_rows
from qjax.backends.gpu.cooperative.stages import loop_owned_pairs, loop_stages
from qjax.backends.gpu.simt.language import Flag, Index, Table, ThreadGroup, loop_range, run_if
from qjax.backends.xla.executors.planning import PlannerExecutor

type State = Any  # a `PlannerState` of tables, whose counts are `ThreadCounts`


class ThreadPlanner(ThreadAgent[State]):
    def __init__(self, group: ThreadGroup, shape: tuple[int, int, int], executor: PlannerExecutor):
        super().__init__(group, shape)
        horizon, state_count, _ = shape
        self.executor, self.program, self.graph = executor, executor.program, executor.graph
        self.tables: Any = executor.tables
        self.rows = build_rows(self.tables.layout, state_count)
        self.policy = Table((horizon, state_count), jnp.int32)
        # Stages alternate between two rows, so that one barrier separates them.
        self.values = [Table((2, state_count), jnp.float32) for _ in self.graph.outputs]
        self.has_nan, self.has_violation = Flag(), Flag()
        if executor.stage_count < horizon:
            group.loop_owned(state_count, self._copy_last_action)

    def _copy_last_action(self, state: Array) -> None:
        self.policy[self.shape[0] - 1, state] = self.tables.last_actions[state]

    def _get_inputs(self, state: State, stage: Index) -> StageInputs:
        return StageInputs(self.program, self.tables, state.counts, self.rows, stage)

    def get_policy(self, state: State) -> Policy:
        return lambda stage, visited: self.policy[stage, visited]

    def is_plan_valid(self) -> Array | None:
        return None if self.program.is_nan_free else ~self.has_nan.is_set()

    def plan(self, state: State, noise: ThreadNoise) -> State:
        last, state_count = self.executor.replanned_stage_count, self.shape[1]

        def read_cached_q(_: Array, pair: Array) -> list[Array]:
            return [state.cached_q[k][0, pair] for k in self.graph.outputs]

        def copy_last_values(own_state: Array) -> None:
            for values, last_values in zip(self.values, self.tables.last_values, strict=True):
                values[last & 1, own_state] = last_values[own_state]

        if state.cached_q:
            self._select_actions(state, last, read_cached_q)
        else:
            self.group.loop_owned(state_count, copy_last_values)
        inputs = self._get_inputs(state, 0)._replace(trusts=state.trusts, episode_noise=noise)
        per_episode = inputs.evaluate_shared(self.graph.per_episode, {}, self.group)
        loop_stages(
            last,
            lambda k: self._back_up_stage(state, inputs._replace(stage=last - 1 - k), per_episode),
            should_unroll=not self.graph.is_random,
        )
        return state

    def _back_up_stage(self, state: State, inputs: StageInputs, per_episode: Scalars) -> None:
        graph, stage, next_row = self.graph, inputs.stage, (inputs.stage + 1) & 1
        assert inputs.episode_noise is not None
        self.group.barrier()
        inputs = inputs._replace(
            read_next_value=lambda side, next_state: self.values[side][next_row, next_state],
            stage_noise=variates.derive_noise(inputs.episode_noise, stage)
            if graph.is_random
            else None,
        )
        needed = graph.find_ancestors(graph.outputs, [*graph.fixed, *graph.cached])
        shared = [k for k in needed if "pair" not in graph.operations[k].varies_with]
        known = inputs.evaluate_shared(shared, per_episode, self.group)

        def back_up_pair(own_state: Array, pair: Array) -> list[Array]:
            cached = {k: table[stage, pair] for k, table in state.cached.items()}
            values = inputs.evaluate_pair(graph.outputs, known | cached, own_state, pair)
            return [values[k] for k in graph.outputs]

        self._select_actions(state, stage, back_up_pair)

    def _select_actions(
        self, state: State, stage: Index, compute_qs: Callable[[Array, Array], list[Array]]
    ) -> None:
        (_, state_count, action_count), tables = self.shape, self.tables

        def compute_clipped_qs(own_state: Array, action: Index) -> list[Array]:
            pair = compute_pair(own_state, action, state_count)
            q, *other_sides = qs = compute_qs(own_state, pair)
            if not self.program.is_nan_free:
                self.has_nan.set_if(functools.reduce(jnp.logical_or, (x != x for x in qs)))
            q_cap, previous_q = (
                _read_optional(x, stage, pair) for x in (tables.q_cap, state.previous_q)
            )
            q = clip_q(q, q_cap, previous_q)
            if state.previous_q is not None:
                state.previous_q[stage, pair] = q
            return [q, *other_sides]

        def select_action(own_state: Array) -> None:
            action, (v, *other_sides) = select_greedy(
                functools.partial(compute_clipped_qs, own_state),
                action_count,
                side_count=len(self.values),
                should_unroll=not self.graph.is_random,
            )
            self.policy[stage, own_state] = action
            v = clip_v(v, _read_optional(tables.v_cap, stage, own_state))
            for values, value in zip(self.values, (v, *other_sides), strict=True):
                values[stage & 1, own_state] = value

        self.group.loop_owned(state_count, select_action)

    def update(self, state: State, steps: Steps) -> State:
        group, stage_count = self.group, self.executor.stage_count
        if not stage_count:
            return state

        def locate_step(stage: Index) -> tuple[Array, Array]:
            played_state = steps.states[stage]
            return played_state, compute_pair(played_state, steps.actions[stage], self.shape[1])

        def count_step(stage: Index, pair: Array) -> None:
            next_state, one = steps.states[stage + 1], jnp.float32(1)
            reward = steps.get_reward(stage) if self.program.random_rewards else None
            cell = self.rows.locate(stage, pair, next_state)
            state.counts.add_transitions(cell, next_state, one, reward)
            state.counts.add_visits(stage, pair, one, None if reward is None else reward**2)

        def update_stage(stage: Array) -> None:
            played_state, pair = locate_step(stage)
            count_step(stage, pair)
            self._refresh_caches(state, stage, played_state, pair)

        def count_owned_step(stage: Index) -> None:
            played_state, pair = locate_step(stage)
            run_if(played_state % group.size == group.lane, lambda: count_step(stage, pair))

        def update_shared_counts() -> None:
            loop_range(self.executor.counted_step_count, count_owned_step)
            self._refresh_shared_caches(state)

        def test_played_pairs() -> None:
            group.loop_owned(stage_count, lambda h: self._test_pair(state, h, *locate_step(h)))

        if self.graph.stationary:  # several steps may play one pair
            run_if(steps.is_active, update_shared_counts)
        else:
            run_if(steps.is_active, lambda: group.loop_owned(stage_count, update_stage))
        if self.graph.violations:
            if self.graph.stationary or trust.TESTS_UNPLAYED_PAIRS:
                group.barrier()
            test_all_pairs = functools.partial(self._test_all_pairs, state)
            run_if(
                steps.is_active, test_all_pairs if trust.TESTS_UNPLAYED_PAIRS else test_played_pairs
            )
        return self._finish_update(state)

    def _refresh_caches(self, state: State, stage: Index, played_state: Array, pair: Array) -> None:
        graph, last = self.graph, self.executor.replanned_stage_count
        inputs = self._get_inputs(state, stage)
        values = inputs.evaluate_pair(graph.cached, {}, played_state, pair) if graph.cached else {}

        def store_cached() -> None:
            for k, table in state.cached.items():
                table[stage, pair] = values[k]

        def store_cached_q() -> None:
            last_inputs = inputs._replace(
                read_next_value=lambda side, next_state: self.tables.last_values[side][next_state]
            )
            qs = last_inputs.evaluate_pair(graph.outputs, values, played_state, pair)
            for k, table in state.cached_q.items():
                table[0, pair] = qs[k]

        if state.cached_q:
            run_if(stage < last, store_cached)
            run_if(stage == last, store_cached_q)
        else:
            store_cached()

    def _refresh_shared_caches(self, state: State) -> None:
        def refresh_pair(own_state: Array, pair: Array) -> None:
            state.counts.recount_shared_visits(self.rows, pair)
            self._refresh_caches(state, 0, own_state, pair)

        loop_owned_pairs(self.group, self.shape, refresh_pair)

    def _test_pair(self, state: State, stage: Index, tested_state: Array, pair: Array) -> None:
        violations = self.graph.violations
        values = self._get_inputs(state, stage).evaluate_pair(violations, {}, tested_state, pair)
        self.has_violation.set_if(values[violations[0]])

    def _test_all_pairs(self, state: State) -> None:
        def test_stage(stage: Index) -> None:
            test_pair = functools.partial(self._test_pair, state, stage)
            loop_owned_pairs(self.group, self.shape, test_pair)

        loop_range(self.executor.stage_count, test_stage)

    def _finish_update(self, state: State) -> State:
        self.group.barrier()
        if not self.graph.violations:
            return state
        return state._replace(trusts=trust.update_trust(state.trusts, ~self.has_violation.is_set()))

    def compute_epoch_length(
        self, state: State, policy: Policy, start_counts: Table, episode_count: Array
    ) -> Array:
        replan: Any = self.program.replan
        eta, t, pair_limit = replan[()], jnp.float32(episode_count), None
        if self.executor.stage_count:
            pair_limit = compute_pair_limit(
                self.group,
                self._get_inputs(state, 0),
                policy,
                start_counts=start_counts,
                episode_count=t,
                eta=eta,
                stage_count=self.executor.counted_step_count,
            )
        return epochs.compute_epoch_length(pair_limit, t, eta)

    def update_from_counts(self, state: State, sampler: EpochSampler) -> tuple[State, Array]:
        def get_pair(sampled: Transitions) -> Array:
            return compute_pair(sampled.state, sampled.action, self.shape[1])

        def add_transitions(sampled: Transitions, next_state: Array) -> None:
            cell = self.rows.locate(sampled.stage, get_pair(sampled), next_state)
            state.counts.add_transitions(
                cell, next_state, sampled.episode_count, sampled.reward_sum
            )

        def add_visits(sampled: Transitions) -> None:
            stage, pair = sampled.stage, get_pair(sampled)
            # A reward is 0 or 1, and so equals its square.
            state.counts.add_visits(stage, pair, sampled.episode_count, sampled.reward_sum)
            if not self.graph.stationary:
                self._refresh_caches(state, stage, sampled.state, pair)

        stage_count = self.executor.counted_step_count
        returns = sampler.sample_counts(stage_count, add_transitions, add_visits)
        if self.graph.stationary and stage_count:
            run_if(sampler.is_active, lambda: self._refresh_shared_caches(state))
        if self.graph.violations:
            run_if(sampler.is_active, lambda: self._test_all_pairs(state))
        return self._finish_update(state), returns


def _read_optional(table: Table | None, *indices: Index) -> Array | None:
    return None if table is None else table[indices]
