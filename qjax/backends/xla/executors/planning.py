"""The executor of a `PlannerProgram`.

With known rewards the last stage has no tables. The stage before it then always sees the same next
values, so its Q is cached, and changes only where it is played.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from qjax.agents import epochs
from qjax.agents.clipping import clip_q, clip_v
from qjax.agents.initial_counts import build_initial_counts
from qjax.agents.prior import Prior
from qjax.agents.task import Task, Trajectory
from qjax.agents.value_iteration import PlannerProgram
from qjax.backends.executor import (
    AgentExecutor,
    EpochTotals,
    Plan,
    SampleCounts,
    SampledTransitions,
    Traits,
)
from qjax.backends.xla.arrays import lanes, reductions, views
from qjax.backends.xla.arrays.fusion import materialize
from qjax.backends.xla.executors import epoch_length, epoch_updates, evaluation
from qjax.backends.xla.executors.counts import Counts, Rows
from qjax.backends.xla.executors.elementwise import apply_elementwise
from qjax.backends.xla.executors.evaluation import GraphInputs, GraphValues
from qjax.backends.xla.executors.pairs import unflatten_pairs
from qjax.backends.xla.executors.planner_tables import PlannerTables
from qjax.backends.xla.executors.row_evaluation import evaluate_rows, sample_shared_models
from qjax.backends.xla.executors.trajectory_updates import LocatedTrajectory
from qjax.backends.xla.samplers import variates
from qjax.ir.graph import ARITHMETIC, ELEMENTWISE, Graph, Operation
from qjax.model import slots
from qjax.model.bellman import run_backward_induction
from qjax.model.stages import broadcast_stages
from qjax.sampling.streams import Noise


class PlannerState(NamedTuple):
    """The two caches are functions of `counts`. `PlannerExecutor.replace_counts` rebuilds them."""

    counts: Counts
    cached: GraphValues  # `Graph.cached`, each [stage, pair]
    cached_q: GraphValues  # each [1, pair]: the backups of the last learned stage, if they are kept
    previous_q: Array | None  # [stage, pair], if Q may not rise
    trusts: Array | None = None  # if it tests its envelope: 1, or 0 once that is rejected


class PlannerExecutor(AgentExecutor[PlannerState]):
    program: PlannerProgram
    started_tables: PlannerTables | None = None

    @property
    def graph(self) -> Graph:
        return self.program.graph

    @property
    def tables(self) -> PlannerTables:
        assert self.started_tables is not None
        return self.started_tables

    @property
    def traits(self) -> Traits:
        graph, uses_epochs = self.graph, self.program.replan is not None
        is_random = graph.is_random or self.program.random_rewards
        is_arithmetic = graph.needs_only(ARITHMETIC)
        return Traits(
            is_fusible=graph.needs_only(ELEMENTWISE),
            fits_kernel=is_arithmetic and not (is_random or graph.stationary or uses_epochs),
            is_elementwise=graph.is_elementwise,
            is_dense=graph.uses("posterior"),  # its prior covers every state
            stationary=graph.stationary,
            uses_epochs=uses_epochs,
            tests_envelope=bool(graph.violations),
            plans=True,
        )

    @property
    def stage_count(self) -> int:
        """The number of stages that have tables."""
        return self.program.learned_stage_count

    @property
    def replanned_stage_count(self) -> int:
        """The number of stages that are backed up in every plan."""
        caches_last_q = self.graph.depends_only_on_counts_and_values and not self.graph.stationary
        return max(self.stage_count - caches_last_q, 0)

    @property
    def padded_pair_count(self) -> int:
        _, states, actions = self.program.shape
        return lanes.get_aligned_length(states * actions, states, actions)

    def start(self, task: Task, successors: slots.Successors) -> tuple[Self, PlannerState]:
        program = self.program
        initial, successors = build_initial_counts(
            program.prior,
            None if self.traits.is_dense else successors,
            program.shape,
            random_rewards=program.random_rewards,
            stationary=self.graph.stationary,
        )
        counts, layout = Counts.from_initial_counts(
            initial, successors, self.stage_count, has_arrivals=self.graph.uses("next_visits")
        )
        started = replace(
            self,
            program=replace(program, constants=[], prior=Prior()),  # the tables replace both
            started_tables=PlannerTables.from_program(program, task, layout),
        )
        previous_q = None
        if program.has_monotone_q:
            # No backup can lower the padding, so back ends that skip it have the same state.
            is_pair = np.arange(self.padded_pair_count) < math.prod(program.shape[1:])
            previous_q = jnp.tile(
                jnp.float32(np.where(is_pair, np.inf, -np.inf)), (self.stage_count, 1)
            )
        cached, cached_q = started._compute_caches(counts, is_hot=False)
        return started, PlannerState(counts, cached, cached_q, previous_q)

    def replace_counts(self, state: PlannerState, counts: Counts) -> PlannerState:
        """Return the state with other counts, and with caches that are rebuilt from them."""
        cached, cached_q = materialize(self._compute_caches(counts, is_hot=True))
        return state._replace(counts=counts, cached=cached, cached_q=cached_q)

    def _compute_caches(self, counts: Counts, is_hot: bool) -> tuple[GraphValues, GraphValues]:
        graph, tables = self.graph, self.tables

        def evaluate_stage(
            stage: Array | int, targets: Iterable[int], known: GraphValues
        ) -> GraphValues:
            rows = counts.get_stage_rows(stage, tables.layout, tables.rewards)
            known = tables.get_fixed_values(graph, stage) | known
            values = evaluate_rows(
                self.program, targets, known, rows, next_values=tables.last_values, is_hot=is_hot
            )
            return {k: jnp.broadcast_to(value, rows.n.shape) for k, value in values.items()}

        if not self.stage_count:
            return {}, {}
        if graph.stationary:
            return {k: x[None] for k, x in evaluate_stage(0, graph.cached, {}).items()}, {}
        cached = reductions.map_first_axis(
            lambda stage: evaluate_stage(stage, graph.cached, {}),
            reductions.make_indices(self.stage_count),
        )
        last, cached_q = self.replanned_stage_count, {}
        if last < self.stage_count:
            known = {k: table[last] for k, table in cached.items()}
            cached_q = {k: q[None] for k, q in evaluate_stage(last, graph.outputs, known).items()}
        return {k: table[:last] for k, table in cached.items() if last}, cached_q

    def get_stage_rows(self, counts: Counts, stage: views.Index) -> Rows:
        rows = counts.get_stage_rows(stage, self.tables.layout, self.tables.rewards)
        if self.tables.q_bounds is None:
            return rows
        return rows._replace(q_bounds=views.make_view(self.tables.q_bounds, stage))

    def plan(self, state: PlannerState, noise: Noise) -> Plan[PlannerState]:
        outputs = self._run_backward_pass(
            state, noise, ["q"] if self.program.has_monotone_q else []
        )
        is_valid = None
        if not self.program.is_nan_free and self.stage_count:
            is_valid = reductions.are_all_zero(outputs["is_nan"])
        return Plan(outputs["policy"], state._replace(previous_q=outputs.get("q")), is_valid)

    def _evaluate_per_episode(self, noise: Noise, episode_number: Array) -> GraphValues:
        def read_input(operation: Operation) -> Array:
            if operation.get_param("name") == "shared_normal":
                return variates.sample_normal(noise, (1, *lane_shape), 1)
            return episode_number

        lane_shape = self.tables.last_actions.shape[1:]
        inputs = GraphInputs(lane_shape=lane_shape, read_input=read_input, is_hot=True)
        targets = self.graph.per_episode
        return materialize(
            evaluation.evaluate_graph(self.graph, targets, self.tables.fixed, inputs)
        )

    def _run_backward_pass(
        self, state: PlannerState, noise: Noise, extra_outputs: list[str]
    ) -> dict[str, Array]:
        """Compute "policy" `[H, S]`, and on request "v" `[stage, S]` and "q" `[stage, pair]`."""
        program, graph, tables = self.program, self.graph, self.tables
        horizon, states, actions = program.shape
        lane_shape = tables.last_actions.shape[1:]
        episode_number = views.expand_leading_axes(jnp.float32(noise.episode) + 1, (1, *lane_shape))
        per_episode = self._evaluate_per_episode(noise, episode_number)
        models = None
        if graph.stationary and self.traits.is_dense and self.stage_count:
            shared_rows = state.counts.get_stage_rows(0, tables.layout)
            models = sample_shared_models(
                program, tables.get_fixed_values(graph, 0), shared_rows, noise
            )
        trusts = jnp.int32(1) if state.trusts is None else state.trusts

        def select_actions(
            qs: list[Array], stage: views.Index
        ) -> tuple[list[Array], dict[str, Array]]:
            q_cap, previous_q = (
                views.read_optional(x, stage) for x in (tables.q_cap, state.previous_q)
            )
            clipped = [apply_elementwise(clip_q, qs[0], q_cap, previous_q), *qs[1:]]
            if not isinstance(stage, int):
                clipped = materialize(clipped)
            by_action = (
                q[: actions * states].reshape(actions, states, *lane_shape) for q in clipped
            )
            policy, v, *other_sides = reductions.select_greedy(*by_action)
            v = apply_elementwise(clip_v, v, views.read_optional(tables.v_cap, stage))
            rows = {"policy": policy, "v": v, "q": clipped[0]}
            if not program.is_nan_free:
                is_nan = functools.reduce(jnp.logical_or, (q != q for q in qs))
                rows["is_nan"] = is_nan[: actions * states].astype(jnp.int32)
            return [v, *other_sides], {name: rows[name] for name in outputs}

        def compute_qs(next_values: list[Array], stage: Array, transitions: Array) -> list[Array]:
            rows = self.get_stage_rows(state.counts._replace(transitions=transitions), stage)
            cached = {k: views.read_entry(table, stage) for k, table in state.cached.items()}
            arrivals = views.read_optional(state.counts.arrivals, stage)
            known = tables.get_fixed_values(graph, stage) | per_episode | cached
            stage_inputs = {
                "trusts": views.expand_leading_axes(trusts, (1, *lane_shape)) > 0,
                "repeats": jnp.ones_like(episode_number),
            }
            if program.replan is not None and graph.uses("repeats"):
                eta = jnp.asarray(program.replan)
                stage_inputs["repeats"] = epoch_length.compute_length_ratios(
                    rows.n, eta, states, actions
                )
            if arrivals is not None:
                stage_inputs["next_visits"] = arrivals.astype(jnp.float32)[:, None]
            qs = evaluate_rows(
                program,
                graph.outputs,
                known,
                rows,
                next_values=next_values,
                noise=noise.derive(stage, materialize),
                stage_inputs=stage_inputs,
                models=models,
            )
            return [jnp.broadcast_to(qs[k], rows.n.shape) for k in graph.outputs]

        def back_up_stage(
            next_values: list[Array], stage: Array
        ) -> tuple[list[Array], dict[str, Array]]:
            reader = functools.partial(compute_qs, next_values, stage)
            return select_actions(state.counts.read_transitions(reader, stage), stage)

        def allocate_output(length: int, dtype: DTypeLike) -> Array:
            return views.allocate_zeros((self.stage_count, length, *lane_shape), dtype)

        lengths = {"v": states, "q": self.padded_pair_count}
        outputs = {name: allocate_output(lengths[name], jnp.float32) for name in extra_outputs}
        outputs["policy"] = views.broadcast_once(
            tables.last_actions, (horizon, states, *lane_shape)
        )
        if not program.is_nan_free:
            outputs["is_nan"] = allocate_output(actions * states, jnp.int32)
        values, last = tables.last_values, self.replanned_stage_count
        if state.cached_q:
            values, rows = select_actions([state.cached_q[k][0] for k in graph.outputs], last)
            outputs = {name: views.write_row(outputs[name], last, rows[name]) for name in outputs}
        unroll = reductions.should_unroll(self.stage_count)
        return run_backward_induction(back_up_stage, values, outputs, last, unroll)

    def locate_trajectory(self, trajectory: Trajectory, stage_count: int) -> LocatedTrajectory:
        _, states, actions = self.program.shape
        return LocatedTrajectory.from_trajectory(
            trajectory, stage_count, self.tables.layout, states, actions
        )

    def update(self, state: PlannerState, trajectory: Trajectory) -> PlannerState:
        program, graph, tables = self.program, self.graph, self.tables
        if not self.stage_count:
            return state
        located = self.locate_trajectory(trajectory, self.counted_step_count)
        if graph.stationary:  # one pass over a stage costs little beside a plan
            return self.replace_counts(
                state, located.add_across_stages(state.counts, tables.layout)
            )

        counts = located.add_per_stage(state.counts)
        pairs, rows, last = (
            located.steps.pairs,
            located.read_rows(counts),
            self.replanned_stage_count,
        )
        values = materialize(evaluate_rows(program, graph.cached, tables.fixed, rows))
        cached = {
            k: lanes.set_per_stage(table, pairs[:last], values[k][:last])
            for k, table in state.cached.items()
        }
        cached_q = state.cached_q
        if cached_q:
            batch_rank = rows.n.ndim
            rows, values = jax.tree.map(
                lambda x: lax.slice_in_dim(x, last, last + 1, axis=x.ndim - batch_rank),
                (rows, values),
            )
            known = tables.get_fixed_values(graph, last) | values
            qs = materialize(
                evaluate_rows(program, graph.outputs, known, rows, next_values=tables.last_values)
            )
            cached_q = {k: lanes.set_per_stage(x, pairs[last:], qs[k]) for k, x in cached_q.items()}
        return state._replace(counts=counts, cached=cached, cached_q=cached_q)

    @property
    def counted_step_count(self) -> int:
        """The steps of an episode that it learns from. Shared counts include the last one."""
        return (
            self.program.shape[0]
            if self.graph.stationary and self.stage_count
            else self.stage_count
        )

    def compute_epoch_length(
        self, state: PlannerState, policy: Array, start_counts: Array, episode_count: Array
    ) -> Array:
        assert self.program.replan is not None
        eta, t, pair_limit = jnp.asarray(self.program.replan), jnp.float32(episode_count), None
        if self.stage_count:
            pair_limit = epoch_length.compute_pair_limit(
                state.counts,
                self.tables.layout,
                policy,
                start_counts=start_counts,
                episode_count=t,
                eta=eta,
                stage_count=self.counted_step_count,
                action_count=self.program.shape[2],
            )
        return apply_elementwise(epochs.compute_epoch_length, pair_limit, t, eta)

    def update_from_counts(
        self, state: PlannerState, policy: Array, sample_counts: SampleCounts
    ) -> tuple[PlannerState, EpochTotals]:
        layout, action_count = self.tables.layout, self.program.shape[2]

        def add_transitions(counts: Counts, stage: Array, sampled: SampledTransitions) -> Counts:
            actions = views.read_entry(policy, stage)
            return epoch_updates.add_transitions(
                counts, layout, stage, actions, sampled, action_count
            )

        totals, counts = sample_counts(self.counted_step_count, add_transitions, state.counts)
        if self.stage_count:
            counts = materialize(
                epoch_updates.add_totals(counts, layout, policy, totals, action_count)
            )
            state = self.replace_counts(state, counts)
        return state, totals

    def randomize_counts(self, state: PlannerState, key: Array) -> PlannerState:
        if not self.stage_count:
            return state
        _, states, actions = self.program.shape
        counts = state.counts.randomize(self.tables.layout, states * actions, key)
        return self.replace_counts(state, counts)

    def get_visits(self, state: PlannerState) -> Array | None:
        if self.graph.stationary:
            return None
        visits = state.counts.visits
        if visits is None:
            visits = state.counts.transitions.sum(1, dtype=jnp.int32)
        return unflatten_pairs(visits, *self.program.shape[1:])

    def get_quantity(self, name: str, state: PlannerState, noise: Noise) -> Array | None:
        tables, (horizon, states, actions) = self.tables, self.program.shape
        match name:
            case "trusts":
                return state.trusts
            case "counts" if not self.stage_count:
                return jnp.zeros((horizon, states, actions, states), jnp.int32)
            case "counts":
                counts = tables.layout.to_dense(state.counts.transitions, states, actions)
                counts = broadcast_stages(counts, self.stage_count)[: horizon - 1]
                return jnp.pad(counts, [(0, 1), (0, 0), (0, 0), (0, 0)])
            case "v":
                v, last_v = (
                    self._run_backward_pass(state, noise, ["v"])["v"],
                    tables.last_values[0][None],
                )
                return jnp.concatenate([v, last_v, jnp.zeros_like(last_v)])[: horizon + 1]
            case "q":
                q = unflatten_pairs(
                    self._run_backward_pass(state, noise, ["q"])["q"], states, actions
                )
                return q if tables.last_q is None else jnp.concatenate([q, tables.last_q[None]])
        return None
