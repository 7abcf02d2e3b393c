"""A planner's counts, and how to read the rows of some pairs."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from qjax.agents.initial_counts import InitialCounts
from qjax.backends.xla.arrays import lanes, reductions, views
from qjax.backends.xla.executors.half_counts import HalfCounts
from qjax.backends.xla.executors.layouts import DenseLayout, RowLayout, convert_layout
from qjax.backends.xla.executors.pairs import flatten_pairs
from qjax.model import slots
from qjax.model.stages import broadcast_stages, map_over_stages
from qjax.offline.dataset import RewardMoments


class Rows(NamedTuple):
    """Some pairs: those of one stage, or the one that was played at each stage."""

    counts: views.Table  # [slot, pair], like `reward_sums`
    n: Array
    layout: RowLayout
    rewards: Array | None  # if they are known
    reward_sums: views.Table | None = None  # if they are random
    reward_squares: Array | None = None
    q_bounds: views.Table | None = None  # [2, pair]: the envelope's U^Q and W^Q


class Counts(NamedTuple):
    """If stages share their counts, the first three fields have one stage."""

    transitions: Array  # in a `RowLayout`
    visits: Array | None  # [stage, pair], kept only if rows are too long to sum each time
    moments: RewardMoments | None  # with flat sums [stage, cell]
    arrivals: Array | None  # [stage, S]: how often each state was reached from this stage
    compensation: Array | None = None  # shared counts would overflow int32, so they are floats
    half: HalfCounts | None = None  # a copy of `transitions`, only inside a CPU's episode loop

    @classmethod
    def from_initial_counts(
        cls,
        initial: InitialCounts,
        successors: slots.Successors,
        stage_count: int,
        has_arrivals: bool,
    ) -> tuple["Counts", RowLayout]:
        """Lay out the first `stage_count` stages. A table of one stage initialises them all."""
        layout, convert_table = convert_layout(successors)

        def flatten_cells(table: Array) -> Array:
            converted = convert_table(table)
            return converted.reshape(len(converted), -1)

        visits = moments = arrivals = None
        if not lanes.fits_in_lanes(*slots.get_pairs_shape(initial.counts, successors)):
            visits = flatten_pairs(slots.sum_rows(initial.counts, successors))
        if initial.moments is not None:
            moments = RewardMoments(
                sums=flatten_cells(initial.moments.sums),
                squares=flatten_pairs(initial.moments.squares),
                sums_compensation=flatten_cells(initial.moments.sums_compensation),
                squares_compensation=flatten_pairs(initial.moments.squares_compensation),
            )
        if has_arrivals:
            arrivals = map_over_stages(slots.sum_by_next_state, initial.counts, successors)

        def take_stages[T](tables: T) -> T:
            return jax.tree.map(
                lambda x: broadcast_stages(x[: max(stage_count, 1)], stage_count), tables
            )

        counts = cls(convert_table(initial.counts), visits, moments, arrivals)
        if initial.compensation is None:
            return take_stages(counts), jax.tree.map(lambda x: x[:stage_count], layout)
        compensation = convert_table(initial.compensation)
        return counts._replace(arrivals=take_stages(arrivals), compensation=compensation), layout

    @property
    def is_shared(self) -> bool:
        """Whether all stages share their counts."""
        return self.compensation is not None

    def read_transitions[T](self, reader: Callable[[Array], T], stage: Array | None = None) -> T:
        """Call `reader` on `transitions`, or on a copy that equals it at `stage` or at all stages.

        The copy has another dtype, on which the types of `reader`'s results must not depend.
        """
        if self.half is None:
            return reader(self.transitions)
        return self.half.read(reader, self.transitions, stage)

    def get_stage_rows(
        self, stage: views.Index, layout: RowLayout, rewards: Array | None = None
    ) -> Rows:
        counts = views.make_view(self.transitions, stage)
        visits = views.read_optional(self.visits, stage)
        rows = Rows(
            counts=counts,
            layout=layout.at(stage),
            rewards=views.read_optional(rewards, stage),
            n=get_row_totals(counts, visits),
        )
        if self.moments is None:
            return rows
        return rows._replace(
            reward_sums=views.make_view(self.moments.sums.reshape(self.transitions.shape), stage),
            reward_squares=views.read_entry(self.moments.squares, stage),
        )

    def count_stage_visits(self, stage: views.Index, layout: RowLayout) -> Array:
        return sum_rows(views.make_view(self.transitions, stage), layout.at(stage))

    def recount_visits(self, layout: RowLayout) -> "Counts":
        """Recompute `visits` from shared counts."""
        if self.visits is None:
            return self
        return self._replace(visits=self.count_stage_visits(0, layout)[None])

    def randomize(self, layout: RowLayout, pair_count: int, key: Array) -> "Counts":
        """Draw counts for one run, with up to 10⁶ visits of each pair, and none in padding."""
        stages, slot_count, width = self.transitions.shape
        scale_key, slot_key = jax.random.split(key)
        # Most are large, as a bonus leaves its cap only after many visits.
        exponents = 6 * jax.random.uniform(scale_key, (stages, 1, width), jnp.float32) ** 0.25
        scales = jnp.int32(10**exponents) - 1
        weights = jax.random.exponential(slot_key, self.transitions.shape, jnp.float32)
        transitions = jnp.round(scales * weights / slot_count).astype(self.transitions.dtype)
        transitions = jnp.where(layout.find_used_cells(transitions, pair_count), transitions, 0)
        counts = self._replace(transitions=transitions)
        visits = reductions.map_first_axis(
            lambda stage: counts.count_stage_visits(stage, layout), reductions.make_indices(stages)
        )
        if moments := self.moments:  # half of the rewards are 1, and the others 0
            sums = jnp.float32(transitions).reshape(stages, -1) / 2
            moments = moments._replace(sums=sums, squares=jnp.float32(visits) / 2)
        return counts._replace(visits=None if self.visits is None else visits, moments=moments)


def sum_rows(table: views.Table, layout: RowLayout) -> Array:
    (totals,) = layout.sum_rows(lambda slot: [views.read_entry(table, slot)], len(table))
    return totals


def get_row_totals(counts: views.Table, visits: Array | None) -> Array:
    """Return n as floats. A model too small to keep `visits` is dense."""
    return (sum_rows(counts, DenseLayout()) if visits is None else visits).astype(jnp.float32)
