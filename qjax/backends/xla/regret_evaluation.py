"""The exact regret of a policy: the sum over stages of its expected action gap.

So it is never negative, and exactly 0 for an optimal policy.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from qjax.backends.xla.arrays import lanes, reductions, views
from qjax.backends.xla.arrays.fusion import materialize
from qjax.backends.xla.arrays.slices import Slices
from qjax.model import slots
from qjax.model.mdp import MDP
from qjax.model.ragged import Ragged
from qjax.model.stages import map_over_stages
from qjax.model.values import compute_action_gaps
from qjax.utils.precision import cast_to_float64, run_in_float64
from qjax.utils.pytree import Node


class RegretEvaluator[Carry](Node):
    """Call `begin`, then `advance` for each `iteration` below H - 1, then `finish`.

    `policy` is `[H, S]`, and `initial` is the distribution `[S]` of the first state.
    """

    gaps: Array  # [H, A, S]

    def begin(self, policy: Array, initial: Array) -> Carry:
        raise NotImplementedError

    def advance(self, carry: Carry, policy: views.Table, iteration: Array) -> Carry:
        raise NotImplementedError

    def finish(self, carry: Carry, policy: views.Table, initial: Array) -> Array:
        raise NotImplementedError


def build_regret_evaluator(
    mdp: MDP, probabilities: Array, successors: slots.Successors
) -> RegretEvaluator:
    """`probabilities` and `successors` are those of the stages that have a next one."""
    gaps = materialize(compute_action_gaps(mdp)).swapaxes(1, 2)
    probabilities = _normalize_rows(probabilities, successors)
    if successors is None:
        return DenseRegretEvaluator(gaps, lanes.pad_to_vectors(probabilities, *mdp.shape[1:]))
    if isinstance(successors, Ragged):
        slices, convert_table = Slices.from_ragged(successors)
        return RaggedRegretEvaluator(gaps, convert_table(probabilities), slices)
    return EllRegretEvaluator(
        gaps, jnp.moveaxis(probabilities, 1, -1), jnp.moveaxis(successors, 1, -1)
    )


@run_in_float64
def _normalize_rows(probabilities: Array, successors: slots.Successors) -> Array:
    """Rows may miss 1 by a little, which would compound over a long horizon."""
    sums = slots.sum_rows(cast_to_float64(probabilities), successors)
    divisors = map_over_stages(slots.broadcast_to_slots, jnp.where(sums > 0, sums, 1), successors)
    return jnp.float32(cast_to_float64(probabilities) / divisors)


def _select_played(table: Array, policy: views.Table, stage: views.Index) -> Array:
    """Read `table[H, A, ..., S]` at the action that each state plays at this stage."""
    return lanes.select_entry(views.make_view(table, stage), views.read_entry(policy, stage))


class _ForwardCarry(NamedTuple):
    occupancy: Array  # [S], padded to whole vectors
    regret: Array  # [S]: so far, by the state in which it arose


class DenseRegretEvaluator(RegretEvaluator[_ForwardCarry]):
    """Propagates the occupancy forward, which reads the played rows as whole vectors."""

    probabilities: Array  # [H-1, S, A, S], padded to whole vectors

    def begin(self, policy: Array, initial: Array) -> _ForwardCarry:
        occupancy = lanes.pad_to_vectors(initial, len(initial), self.gaps.shape[1], axis=0)
        return _ForwardCarry(occupancy, views.allocate_zeros(initial.shape, jnp.float32))

    def advance(self, carry: _ForwardCarry, policy: views.Table, iteration: Array) -> _ForwardCarry:
        def compute_term(state: views.Index) -> Array:
            rows = views.make_view(self.probabilities, iteration, state)
            row = lanes.select_entry(rows, views.read_entry(policy, iteration, state))
            return (
                views.expand_leading_axes(views.read_entry(carry.occupancy, state), row.shape) * row
            )

        return _ForwardCarry(
            occupancy=materialize(reductions.sum_terms(compute_term, len(carry.regret))),
            regret=self._add_stage_regret(carry, policy, iteration),
        )

    def finish(self, carry: _ForwardCarry, policy: views.Table, initial: Array) -> Array:
        by_state = materialize(self._add_stage_regret(carry, policy, len(self.gaps) - 1))
        return reductions.sum_terms(lambda state: views.read_entry(by_state, state), len(by_state))

    def _add_stage_regret(
        self, carry: _ForwardCarry, policy: views.Table, stage: views.Index
    ) -> Array:
        occupancy = carry.occupancy[: len(carry.regret)]
        return carry.regret + occupancy * _select_played(self.gaps, policy, stage)


class _BackwardEvaluator(RegretEvaluator[Array]):
    """Carries each state's future regret backward, as any number of slots may lead to one state."""

    def begin(self, policy: Array, initial: Array) -> Array:
        return _select_played(self.gaps, policy, len(self.gaps) - 1)

    def finish(self, carry: Array, policy: views.Table, initial: Array) -> Array:
        return reductions.compute_expectation(initial, carry)


class EllRegretEvaluator(_BackwardEvaluator):
    probabilities: Array  # [H-1, A, slot, S], like `successors`
    successors: Array

    def advance(self, carry: Array, policy: views.Table, iteration: Array) -> Array:
        stage = len(self.gaps) - 2 - iteration
        tables = self.gaps, self.probabilities, self.successors
        gaps, probabilities, successors = materialize(
            [_select_played(table, policy, stage) for table in tables]
        )
        future_regret = lanes.gather_by_slot(carry, successors)
        return gaps + reductions.compute_expectation(probabilities, future_regret)


class RaggedRegretEvaluator(_BackwardEvaluator):
    probabilities: Array  # [H-1, line, column]
    slices: Slices

    def advance(self, carry: Array, policy: views.Table, iteration: Array) -> Array:
        stage, states = len(self.gaps) - 2 - iteration, len(carry)

        def compute_term(line: views.Index) -> list[Array]:
            successors = views.read_entry(self.slices.successors, stage, line)
            return [
                views.read_entry(self.probabilities, stage, line) * views.gather(carry, successors)
            ]

        pairs = views.read_entry(policy, stage) * states + jnp.arange(states, dtype=jnp.int32)
        gaps = _select_played(self.gaps, policy, stage)
        (future_regret,) = self.slices.at(stage).sum_rows(compute_term, pairs)
        return gaps + future_regret
