"""The environment's side of an episode, for a group of threads."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from qjax.backends.gpu.cooperative.agent import Policy, Steps, compute_pair
from qjax.backends.gpu.cooperative.rows import Rows, Slot, build_rows, search_ragged, search_sorted
from qjax.backends.gpu.cooperative.stages import fold_stages, loop_stages
from qjax.backends.gpu.cooperative.tables import Allocator
from qjax.backends.gpu.simt.language import (
    Index,
    Position,
    Table,
    ThreadGroup,
    fold_vectors,
    run_if,
)
from qjax.backends.xla.environment_tables import EnvironmentTables
from qjax.backends.xla.executors.layouts import DenseLayout, EllLayout, RowLayout, SlicedEllLayout
from qjax.backends.xla.regret_evaluation import EllRegretEvaluator, RaggedRegretEvaluator
from qjax.backends.xla.samplers.transitions import EllTransitionSampler, RaggedTransitionSampler
from qjax.sampling import counter_rng


class Model(NamedTuple):
    """The true model, as tables."""

    tables: Any  # an `EnvironmentTables` of tables
    probabilities: Table  # in the layout of `rows`
    rows: Rows

    @classmethod
    def allocate(cls, allocator: Allocator, environment: EnvironmentTables) -> "Model":
        tables, probabilities, layout = allocator.allocate(
            (environment, *_convert_to_rows(environment)),
            is_common=environment.initial.shape[-1] == 1,
        )
        return cls(tables, probabilities, build_rows(layout, environment.shape[1]))

    def sample_initial_state(self, draw: Array) -> Array:
        thresholds = self.tables.initial_thresholds
        return search_sorted(lambda k: thresholds[0, k], thresholds.shape[1], draw)

    def sample_next_state(self, stage: Index, row: Array, draw: Array) -> Array:
        sampler = self.tables.transition_sampler
        thresholds: Any = sampler.thresholds
        if isinstance(sampler, RaggedTransitionSampler):
            start, end = sampler.row_starts[stage, row], sampler.row_starts[stage, row + 1]
            slot = search_ragged(
                lambda k: thresholds[stage, start + k], end - start, sampler.max_row_length, draw
            )
            return sampler.successors[stage, start + slot]
        slot = search_sorted(lambda k: thresholds[stage, row, k], thresholds.shape[2], draw)
        is_sparse = isinstance(sampler, EllTransitionSampler)
        return sampler.successors[stage, row, slot] if is_sparse else slot

    def get_row(self, state: Array, action: Array) -> Array:
        return state * self.tables.shape[2] + action


def _convert_to_rows(environment: EnvironmentTables) -> tuple[Array, RowLayout]:
    """Give the probabilities the layout of a planner's counts, so that neighbours read together."""
    evaluator: Any = environment.regret_evaluator
    if isinstance(evaluator, RaggedRegretEvaluator):
        return evaluator.probabilities, SlicedEllLayout(evaluator.slices)
    if isinstance(evaluator, EllRegretEvaluator):
        probabilities, successors = (
            lax.collapse(table.swapaxes(1, 2), 2, 4)
            for table in (evaluator.probabilities, evaluator.successors)
        )
        return probabilities, EllLayout(successors)
    unpadded = evaluator.probabilities[:, :, :, : environment.shape[1]]
    return lax.collapse(unpadded.swapaxes(1, 3), 2, 4), DenseLayout()


class ThreadEnvironment:
    def __init__(self, group: ThreadGroup, model: Model, streams: Table, stationary: bool) -> None:
        """`streams` are the run's. If `stationary`, a state follows the last stage too."""
        self.group, self.model, self.streams, self.stationary = group, model, streams, stationary
        self.horizon, self.state_count, _ = model.tables.shape
        self.future_regrets = Table((2, self.state_count), jnp.float32)  # stages alternate rows
        self.draws = Table((self.horizon,), jnp.int32)
        self.states = Table((self.horizon + 1,), jnp.int32)
        self.actions = Table((self.horizon,), jnp.int32)

    def get_stream(self, index: Index) -> list[Array]:
        return [self.streams[word, index] for word in range(3)]

    def evaluate_policy(self, policy: Policy) -> None:
        """Compute the regret from each first state. It ends in a barrier."""
        model, last = self.model, self.horizon - 1

        def evaluate_stage(stage: Index, is_last: bool = False) -> None:
            def add_slot(total: Array, slot: Slot) -> Array:
                future_regret = self.future_regrets[next_row, slot.successor]
                return total + model.probabilities[slot.cell] * future_regret

            def evaluate_state(state: Array) -> None:
                action = policy(stage, state)
                regret = model.tables.regret_evaluator.gaps[stage, action, state]
                if not is_last:
                    pair = compute_pair(state, action, self.state_count)
                    regret = model.rows.fold(stage, pair, add_slot, regret)
                self.future_regrets[stage & 1, state] = regret

            next_row = (stage + 1) & 1
            self.group.loop_owned(self.state_count, evaluate_state)
            self.group.barrier()

        evaluate_stage(last, is_last=True)
        loop_stages(last, lambda k: evaluate_stage(last - 1 - k))

    def get_regret(self, first_state: Position) -> Array:
        return self.future_regrets[0, first_state]

    def compute_average_regret(self) -> Array:
        def add_state(total: Array, state: Position) -> Array:
            return total + self.model.tables.initial[state] * self.get_regret(state)

        return fold_vectors(self.state_count, add_state, jnp.float32(0))

    def draw_states(self, episode: Array) -> None:
        """Draw for each stage's state. A barrier must precede `sample_steps`."""

        def draw_stage(stage: Array) -> None:
            self.draws[stage] = counter_rng.draw_integer(self.get_stream(stage), episode)

        self.group.loop_owned(self.horizon, draw_stage)

    def sample_steps(self, policy: Policy, episode: Array, is_active: Array | bool = True) -> Steps:
        """Sample one trajectory, in one thread, as each step depends on the last."""
        model = self.model

        def record_step(stage: Index, state: Array) -> Array:
            self.states[stage] = state
            self.actions[stage] = action = policy(stage, state)
            return model.get_row(state, action)

        def advance_stage(row: Array, stage: Index) -> Array:
            return record_step(
                stage + 1, model.sample_next_state(stage, row, self.draws[stage + 1])
            )

        def follow_policy() -> None:
            first_row = record_step(0, model.sample_initial_state(self.draws[0]))
            last_row = fold_stages(self.horizon - 1, advance_stage, first_row)
            if self.stationary:
                draw = counter_rng.draw_integer(self.get_stream(0), ~episode)
                self.states[self.horizon] = model.sample_next_state(0, last_row, draw)

        def get_reward(stage: Index) -> Array:
            row = model.get_row(self.states[stage], self.actions[stage])
            mean = model.tables.rewards[stage, row]
            if self.streams.shape[1] == self.horizon:
                return mean
            draw = counter_rng.draw_integer(self.get_stream(self.horizon + stage), episode)
            return counter_rng.convert_to_bernoulli(draw, mean)

        run_if((self.group.lane == 0) & is_active, follow_policy)
        self.group.barrier()
        return Steps(self.states, self.actions, get_reward, is_active)
