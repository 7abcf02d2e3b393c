"""Adds one trajectory to a planner's counts."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qjax.agents.task import Trajectory
from qjax.backends.xla.arrays import lanes
from qjax.backends.xla.arrays.fusion import materialize
from qjax.backends.xla.executors.counts import Counts, Rows, get_row_totals
from qjax.backends.xla.executors.layouts import PlayedRows, RowLayout, Steps
from qjax.offline.dataset import RewardMoments
from qjax.utils.compensated import CompensatedSum


class LocatedTrajectory(NamedTuple):
    """The first stages of a trajectory, with their indices in the tables of counts."""

    steps: Steps
    played: PlayedRows
    rewards: Array
    padded_rewards: Array

    @classmethod
    def from_trajectory(
        cls, trajectory: Trajectory, stage_count: int, layout: RowLayout, states: int, actions: int
    ) -> "LocatedTrajectory":
        pairs = materialize(
            trajectory.actions[:stage_count] * states + trajectory.states[:stage_count]
        )
        # Unless stages share counts, what follows the last is worth 0, and counts as state 0.
        next_states = jnp.concatenate([trajectory.states[1:], 0 * trajectory.states[:1]])
        steps = Steps(
            pairs=pairs,
            padded_pairs=lanes.pad_to_vectors(pairs, states, actions, axis=0),
            next_states=next_states[:stage_count],
        )
        rewards = trajectory.rewards[:stage_count]
        padded_rewards = lanes.pad_to_vectors(rewards, states, actions, axis=0)
        return cls(steps, layout.locate_steps(steps, states), rewards, padded_rewards)

    def read_rows(self, counts: Counts) -> Rows:
        """Read the row that was played at each stage, padded to whole vectors."""
        dtype = counts.transitions.dtype if counts.half is None else jnp.float32
        row_counts = counts.read_transitions(lambda x: self.played.read_rows(x).astype(dtype))
        visits = jax.tree.map(self._read_pairs, counts.visits)
        rows = Rows(
            counts=row_counts,
            n=get_row_totals(row_counts, visits),
            layout=self.played.layout,
            rewards=self.padded_rewards,
        )
        if counts.moments is None:
            return rows
        return rows._replace(
            reward_sums=self.played.read_rows(
                counts.moments.sums.reshape(counts.transitions.shape)
            ),
            reward_squares=self._read_pairs(counts.moments.squares),
        )

    def _read_pairs(self, table: Array) -> Array:
        rows = lanes.select_rows(table[:, None], self.steps.padded_pairs, len(self.steps.pairs))
        return materialize(rows)[0]

    def add_per_stage(self, counts: Counts) -> Counts:
        """Count each step in its stage's table."""
        cells = self.played.cells
        transitions = materialize(lanes.increment_per_stage(counts.transitions, *cells))
        return Counts(
            transitions=transitions,
            half=counts.half and counts.half.copy_cells(transitions, cells),
            visits=jax.tree.map(
                lambda x: lanes.increment_per_stage(x, self.steps.pairs), counts.visits
            ),
            moments=self._add_rewards(counts, lanes.add_per_stage),
            arrivals=self._add_arrivals(counts),
        )

    def add_across_stages(self, counts: Counts, layout: RowLayout) -> Counts:
        """Count all steps in the one table that stages share."""
        assert counts.compensation is not None

        def add_steps(table: CompensatedSum, amounts: Array, *indices: Array) -> CompensatedSum:
            addends = lanes.add_across_stages(table.compensation, amounts, *indices)
            return CompensatedSum.from_terms(table.total, addends, materialize)

        transitions = add_steps(
            CompensatedSum(counts.transitions, counts.compensation),
            jnp.ones_like(self.rewards),
            *self.played.cells,
        )
        updated = counts._replace(
            transitions=transitions.total,
            moments=self._add_rewards(counts, add_steps),
            arrivals=self._add_arrivals(counts),
            compensation=transitions.compensation,
        )
        return updated.recount_visits(layout)

    def _add_arrivals(self, counts: Counts) -> Array | None:
        if counts.arrivals is None:
            return None
        return lanes.increment_per_stage(
            counts.arrivals, self.steps.next_states[: len(counts.arrivals)]
        )

    def _add_rewards(
        self, counts: Counts, add_at: Callable[[CompensatedSum, Array, Array], CompensatedSum]
    ) -> RewardMoments | None:
        if (old := counts.moments) is None:
            return None
        lines, columns = self.played.cells
        cells = materialize(lines * counts.transitions.shape[2] + columns)
        sums = add_at(CompensatedSum(old.sums, old.sums_compensation), self.rewards, cells)
        squares = add_at(
            CompensatedSum(old.squares, old.squares_compensation),
            self.rewards * self.rewards,
            self.steps.pairs,
        )
        return RewardMoments(
            sums=sums.total,
            squares=squares.total,
            sums_compensation=sums.compensation,
            squares_compensation=squares.compensation,
        )
