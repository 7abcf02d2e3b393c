"""Connects the inputs of a planner's graph to one pair's counts, and to noise."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from qjax.agents import epochs
from qjax.agents.value_iteration import PlannerProgram
from qjax.backends.gpu.cooperative import variates
from qjax.backends.gpu.cooperative.agent import ThreadNoise, compute_pair
from qjax.backends.gpu.cooperative.counts import ThreadCounts
from qjax.backends.gpu.cooperative.formulas import Formulas, ReadEntry, Scalars
from qjax.backends.gpu.cooperative.greedy import MAX_UNROLLED_ACTIONS
from qjax.backends.gpu.cooperative.rows import Rows, Slot
from qjax.backends.gpu.simt.language import Index, Position, ThreadGroup, fold_range
from qjax.ir.graph import Operation
from qjax.sampling.streams import FIRST_DRAW_STREAM


class StageInputs(NamedTuple):
    """All that a planner's graph reads at one stage. Those that it will not read may be None."""

    program: PlannerProgram
    tables: Any  # a `PlannerTables` of tables
    counts: ThreadCounts
    rows: Rows
    stage: Index
    read_next_value: Callable[[int, Position], Array] | None = None  # from a side and a state
    trusts: Array | None = None
    episode_noise: ThreadNoise | None = None
    stage_noise: ThreadNoise | None = None

    def evaluate_shared(
        self, targets: Iterable[int], known: Scalars, group: ThreadGroup
    ) -> Scalars:
        """Evaluate operations that do not vary with the pair, in all threads."""
        return self._get_formulas()._replace(group=group).evaluate(targets, known)

    def evaluate_pair(
        self, targets: Iterable[int], known: Scalars, state: Array, pair: Array
    ) -> Scalars:
        inputs = _PairInputs(self, state, pair, self.counts.get_visits(self.rows, self.stage, pair))
        formulas = self._get_formulas()._replace(read_scalar=inputs.read, expect=inputs.expect)
        return formulas.evaluate(targets, known)

    def _get_formulas(self) -> Formulas:
        return Formulas(
            self.program.graph, self.tables.fixed, self.stage, self.read_scalar, self._read_vector
        )

    def read_scalar(self, operation: Operation) -> Array:
        name = operation.get_param("name")
        if name == "trusts":
            return jnp.bool(True) if self.trusts is None else self.trusts > 0
        assert self.episode_noise is not None
        if name == "shared_normal":
            return variates.sample_normal(self.episode_noise, 0)
        assert name == "episode"
        return jnp.float32(self.episode_noise.episode) + 1

    def _read_vector(self, operation: Operation, state: Position) -> Array:
        if operation.get_param("name") == "next_visits":
            assert self.counts.arrivals is not None
            return jnp.float32(self.counts.arrivals[self.stage, state])
        assert self.read_next_value is not None
        return self.read_next_value(operation.get_param("side"), state)


class _PairInputs(NamedTuple):
    shared: StageInputs
    state: Array
    pair: Array
    n: Array

    def read(self, operation: Operation) -> Array:
        shared, cell = self.shared, (self.shared.stage, self.pair)
        match operation.get_param("name"):
            case "n":
                return self.n
            case "reward":
                return shared.tables.rewards[cell]
            case "squared_reward" if shared.counts.reward_squares is not None:
                return shared.counts.reward_squares.total[cell] / jnp.maximum(self.n, 1)
            case "squared_reward":
                return shared.tables.rewards[cell] ** 2
            case "q_upper" | "q_lower" as name:
                return shared.tables.q_bounds[shared.stage, int(name == "q_lower"), self.pair]
            case "normal" if shared.stage_noise is not None:
                return variates.sample_normal(shared.stage_noise, self.pair)
            case "exponential" if shared.stage_noise is not None:
                return -jnp.log(variates.bind_entry(shared.stage_noise, self.pair)(0))
            case "repeats":
                return self._compute_length_ratio()
        return shared.read_scalar(operation)

    def _compute_length_ratio(self) -> Array:
        shared, (_, state_count, action_count) = self.shared, self.shared.program.shape
        replan: Any = shared.program.replan
        if replan is None:
            return jnp.float32(1)

        def add_action(total: Array, action: Index) -> Array:
            pair = compute_pair(self.state, action, state_count)
            return total + shared.counts.get_visits(shared.rows, shared.stage, pair)

        state_visits = fold_range(action_count, add_action, jnp.float32(0), MAX_UNROLLED_ACTIONS)
        return epochs.compute_length_ratio(self.n, state_visits, replan[()])

    def expect(self, operation: Operation, read_value: ReadEntry, others: list[Array]) -> Array:
        shared, program = self.shared, self.shared.program
        if operation.get_param("weights") == "posterior":
            return variates.sample_posterior_mean(
                self._get_posterior_noise(operation),
                shared.counts.transitions.total,
                shared.stage,
                self.pair,
                prior=others[0],
                read_value=read_value,
            )
        is_counts = operation.get_param("weights") == "counts"
        weights = shared.counts.transitions if is_counts else shared.counts.reward_sums
        assert weights is not None
        skips_zeros = not program.is_nan_free and program.graph.may_be_infinite(
            operation.operands[0]
        )

        def add_slot(total: Array, slot: Slot) -> Array:
            weight = weights.total[slot.cell]
            term = weight * read_value(slot.successor)
            return total + (jnp.where(weight == 0, 0, term) if skips_zeros else term)

        total = shared.rows.fold(shared.stage, self.pair, add_slot, jnp.float32(0))
        return total / jnp.maximum(self.n, 1)

    def _get_posterior_noise(self, draw: Operation) -> ThreadNoise:
        shared, graph = self.shared, self.shared.program.graph
        assert shared.episode_noise is not None
        assert shared.stage_noise is not None
        noise = shared.stage_noise
        if graph.is_draw_shared(draw):
            noise = variates.derive_noise(shared.episode_noise, 0)
        index = graph.get_draw_index(draw)
        return variates.derive_noise(noise, FIRST_DRAW_STREAM + index) if index else noise
