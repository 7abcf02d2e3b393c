"""The layouts of a planner's tables of transitions: dense, ELL and sliced ELL.

A table is `[stage, slot, pair]` in the first two, and `[stage, line, column]` in the third.
"""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from qjax.backends.xla.arrays import lanes, reductions, views
from qjax.backends.xla.arrays.fusion import materialize
from qjax.backends.xla.arrays.occupied import loop_over_occupied
from qjax.backends.xla.arrays.slices import RowLocations, Slices
from qjax.backends.xla.executors.pairs import flatten_pairs, unflatten_pairs
from qjax.model import slots
from qjax.model.ragged import Ragged
from qjax.model.stages import map_over_stages
from qjax.utils.pytree import Node

SlotReader = Callable[[views.Index], Array]
SlotTerms = Callable[[views.Index], list[Array]]


class Steps(NamedTuple):
    """The steps of one trajectory, each `[stage]`."""

    pairs: Array
    padded_pairs: Array  # padded to whole vectors
    next_states: Array


class PlayedRows(NamedTuple):
    """The rows that a trajectory played."""

    cells: tuple[Array, Array]  # each step's indices along the last two axes of a table
    layout: "RowLayout"  # of what `read_rows` returns
    read_rows: Callable[[Array], Array]  # gives `[slot, padded stage]` of a table


class RowLayout(Node):
    is_sparse: ClassVar[bool] = True

    def at(self, stage: views.Index) -> Self:
        """Return the layout of one stage."""
        return jax.tree.map(lambda table: views.read_entry(table, stage), self)

    def sum_rows(self, terms: SlotTerms, slot_count: int, is_hot: bool = True) -> list[Array]:
        """Sum `terms(slot)` over each pair's row of one stage, in order."""
        return reductions.sum_terms(terms, slot_count, is_hot)

    def make_pair_reader(self, values: Array) -> SlotReader:
        """Read `values[pair]` at each slot of one stage."""
        return lambda _: values

    def make_successor_reader(self, values: Array) -> SlotReader:
        """Read `values[S, 1]` or `values[S, pair]` at the next state of each slot of one stage."""
        raise NotImplementedError

    def locate_steps(self, steps: Steps, state_count: int) -> PlayedRows:
        raise NotImplementedError

    def locate_cells(self, stage: Array, pairs: Array, next_states: Array) -> tuple[Array, Array]:
        """Return the indices of these transitions along the last two axes of a table."""
        raise NotImplementedError

    def propagate_occupancy(
        self,
        counts: Array,
        stage: Array,
        actions: Array,
        occupancy: Array,
        n: Array,
        action_count: int,
    ) -> Array:
        """Compute the next stage's occupancy in the empirical model.

        Args:
            counts: the table of transition counts.
            stage: its index.
            actions: the policy `[S]` at this stage.
            occupancy: `[S]`, as fixed-point integers, whose sums are the same in any order.
            n: this stage's visits `[pair]`. The occupancy of an unvisited pair is dropped.
            action_count: A.
        """
        raise NotImplementedError

    def to_dense(self, table: Array, states: int, actions: int) -> Array:
        """Convert a table to `[stage, S, A, S]`."""
        raise NotImplementedError

    def find_used_cells(self, table: Array, pair_count: int) -> Array:
        """Return whether each cell of one run's `table` is in the row of some pair."""
        return lax.broadcasted_iota(jnp.int32, table.shape, 2) < pair_count


def convert_layout(successors: slots.Successors) -> tuple[RowLayout, Callable[[Array], Array]]:
    """Return the layout for a model's `successors`, and a function that converts a table to it."""
    if successors is None:
        return DenseLayout(), flatten_pairs
    if isinstance(successors, Ragged):
        slices, convert_table = Slices.from_ragged(successors)
        return SlicedEllLayout(slices), convert_table
    return EllLayout(flatten_pairs(successors)), flatten_pairs


def round_to_fixed_point(value: Array) -> Array:
    return jnp.round(value).astype(jnp.int32)


def _select_rows(steps: Steps, table: Array) -> Array:
    return materialize(lanes.select_rows(table, steps.padded_pairs, len(steps.pairs)))


class DenseLayout(RowLayout):
    """Slot k of every row is next state k."""

    is_sparse: ClassVar[bool] = False

    def make_successor_reader(self, values: Array) -> SlotReader:
        return partial(views.read_entry, values)

    def locate_steps(self, steps: Steps, state_count: int) -> PlayedRows:
        return PlayedRows((steps.next_states, steps.pairs), self, partial(_select_rows, steps))

    def locate_cells(self, stage: Array, pairs: Array, next_states: Array) -> tuple[Array, Array]:
        return next_states, pairs

    def propagate_occupancy(
        self,
        counts: Array,
        stage: Array,
        actions: Array,
        occupancy: Array,
        n: Array,
        action_count: int,
    ) -> Array:
        def select_played(table: Array) -> Array:
            unpadded = table[:, : action_count * len(actions)]
            by_action = unpadded.reshape(len(table), action_count, *actions.shape)
            return lanes.select_entry(by_action.swapaxes(0, 1), actions)

        divisors = reductions.maximum(select_played(n[None]), 1)
        weights = materialize(jnp.float32(occupancy)[None] / divisors)
        flows = round_to_fixed_point(weights * select_played(views.read_entry(counts, stage)))
        return materialize(flows).sum(1, jnp.int32)

    def to_dense(self, table: Array, states: int, actions: int) -> Array:
        return unflatten_pairs(table, states, actions)


class _SparseLayout(RowLayout):
    """Each row lists its next states in rising order."""

    def get_successors(self) -> Array:
        raise NotImplementedError

    @property
    def max_row_length(self) -> int:
        raise NotImplementedError

    def locate_rows(self, stages: Array, pairs: Array) -> RowLocations:
        raise NotImplementedError

    def loop_over_slots(
        self, step: Callable[[Array, Array], Array], initial: Array, lengths: Array
    ) -> Array:
        """Apply `step(slot, carry)` for at least as many slots as the longest of `lengths`."""
        raise NotImplementedError

    def locate_cells(self, stage: Array, pairs: Array, next_states: Array) -> tuple[Array, Array]:
        rows, iteration_count = (
            self.locate_rows(stage, pairs),
            (self.max_row_length - 1).bit_length(),
        )

        def bisect_step(slot: Array, iteration: views.Index) -> Array:
            probe = slot + (2**iteration_count // 2 >> iteration)
            line = rows.first_lines + probe - 1
            is_before = (
                views.gather_clipped(self.get_successors(), stage, line, rows.columns) < next_states
            )
            return materialize(jnp.where(is_before & (probe < rows.lengths), probe, slot))

        slot = reductions.fold_indices(bisect_step, 0 * pairs, 0, iteration_count)
        return rows.first_lines + slot, rows.columns

    def propagate_occupancy(
        self,
        counts: Array,
        stage: Array,
        actions: Array,
        occupancy: Array,
        n: Array,
        action_count: int,
    ) -> Array:
        def propagate_states(next_occupancy: Array, states: Array, mass: Array) -> Array:
            pairs = materialize(views.gather(actions, states) * len(actions) + states)
            weights = materialize(jnp.float32(mass) / reductions.maximum(views.gather(n, pairs), 1))
            rows = self.locate_rows(stage, pairs)

            def add_slot(slot: Array, next_occupancy: Array) -> Array:
                successors, slot_counts = (
                    views.gather_clipped(table, stage, rows.first_lines + slot, rows.columns)
                    for table in (self.get_successors(), counts)
                )
                flows = jnp.where(
                    slot < rows.lengths, round_to_fixed_point(weights * slot_counts), 0
                )
                return lanes.add_at(next_occupancy, (materialize(successors),), materialize(flows))

            return self.loop_over_slots(
                add_slot, next_occupancy, jnp.where(mass > 0, rows.lengths, 0)
            )

        return loop_over_occupied(propagate_states, jnp.zeros_like(occupancy), occupancy)


def _find_lines(steps: Steps, rows: RowLocations, successors: Array) -> Array:
    """Find each step's next state in its row of `successors[slot, padded stage]`."""
    stage_count = len(steps.pairs)
    slot = slots.find_slot(steps.next_states, successors[:, :stage_count], axis=0)
    return materialize(rows.first_lines[:stage_count] + slot)


class EllLayout(_SparseLayout):
    """All rows are padded to one length."""

    successors: Array  # [stage, slot, pair]

    def get_successors(self) -> Array:
        return self.successors

    @property
    def max_row_length(self) -> int:
        return self.successors.shape[1]

    def make_successor_reader(self, values: Array) -> SlotReader:
        return partial(views.read_entry, lanes.gather_by_slot(values, self.successors))

    def locate_rows(self, stages: Array, pairs: Array) -> RowLocations:
        lengths = jnp.full_like(pairs, self.max_row_length)
        return RowLocations(first_lines=0 * pairs, columns=pairs, lengths=lengths)

    def locate_steps(self, steps: Steps, state_count: int) -> PlayedRows:
        rows = self.locate_rows(
            reductions.make_indices(len(steps.padded_pairs)), steps.padded_pairs
        )
        successors = _select_rows(steps, self.successors)
        cells = _find_lines(steps, rows, successors), steps.pairs
        return PlayedRows(cells, EllLayout(successors), partial(_select_rows, steps))

    def loop_over_slots(
        self, step: Callable[[Array, Array], Array], initial: Array, lengths: Array
    ) -> Array:
        return reductions.loop_over_stages(
            lambda carry, slot: step(jnp.int32(slot), carry), initial, self.max_row_length
        )

    def to_dense(self, table: Array, states: int, actions: int) -> Array:
        successors = unflatten_pairs(self.successors, states, actions)
        return slots.convert_layout(unflatten_pairs(table, states, actions), successors)


class SlicedEllLayout(_SparseLayout):
    """Rows are sorted by length, and padded only within each slice."""

    slices: Slices

    def get_successors(self) -> Array:
        return self.slices.successors

    @property
    def max_row_length(self) -> int:
        return self.slices.max_row_length

    def sum_rows(self, terms: SlotTerms, slot_count: int, is_hot: bool = True) -> list[Array]:
        return self.slices.sum_rows(terms)

    def make_pair_reader(self, values: Array) -> SlotReader:
        return self.slices.make_line_reader(values)

    def make_successor_reader(self, values: Array) -> SlotReader:
        pairs = self.slices.pairs[self.slices.line_slices]
        return partial(
            views.read_entry, lanes.gather_by_slot(values, self.slices.successors, pairs)
        )

    def locate_rows(self, stages: Array, pairs: Array) -> RowLocations:
        return self.slices.locate_rows(stages, pairs)

    def locate_steps(self, steps: Steps, state_count: int) -> PlayedRows:
        rows = self.locate_rows(
            reductions.make_indices(len(steps.padded_pairs)), steps.padded_pairs
        )
        successors = self.slices.read_rows(rows, self.slices.successors, fill_value=state_count - 1)
        cells = _find_lines(steps, rows, successors), rows.columns[: len(steps.pairs)]
        return PlayedRows(cells, EllLayout(successors), partial(self.slices.read_rows, rows))

    def loop_over_slots(
        self, step: Callable[[Array, Array], Array], initial: Array, lengths: Array
    ) -> Array:
        return lax.fori_loop(jnp.int32(0), lengths.max(), step, initial)

    def to_dense(self, table: Array, states: int, actions: int) -> Array:
        dense = map_over_stages(lambda slices, x: slices.to_dense(x, states), self.slices, table)
        return unflatten_pairs(dense, states, actions)

    def find_used_cells(self, table: Array, pair_count: int) -> Array:
        return jnp.broadcast_to(map_over_stages(Slices.find_used_cells, self.slices), table.shape)
