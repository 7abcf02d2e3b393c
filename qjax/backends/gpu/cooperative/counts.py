"""A planner's counts inside the kernel.

Every count is a `CompensatedSum`. A backup then reads floats, and the compensation that keeps a
count exact stays in global memory, untouched below 2**24.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from qjax.backends.gpu.cooperative.rows import Cell, Rows
from qjax.backends.gpu.cooperative.tables import Allocator, read_arrays
from qjax.backends.gpu.simt.language import Index, Position, Table, run_if
from qjax.backends.xla.executors.counts import Counts
from qjax.offline.dataset import RewardMoments
from qjax.utils.barrier import skip_barrier
from qjax.utils.compensated import CompensatedSum

MAX_EXACT_COUNT = 2.0**24


class SumTable(NamedTuple):
    total: Table
    compensation: Table

    @classmethod
    def allocate(cls, allocator: Allocator, total: Array, compensation: Array) -> "SumTable":
        return cls(allocator.allocate(total), allocator.allocate(compensation, is_cold=True))

    def add(self, cell: tuple[Position, ...], amount: Array) -> None:
        old = CompensatedSum(self.total[cell], self.compensation[cell])
        is_integer = jnp.issubdtype(amount.dtype, jnp.integer)
        new = old.add_integers(amount, skip_barrier) if is_integer else old.add(amount)
        self.total[cell], self.compensation[cell] = new

    def add_count(self, cell: Cell, amount: Array) -> None:
        """Add to a sum of whole numbers."""
        total = self.total[cell] + jnp.float32(amount)
        lax.cond(
            total < MAX_EXACT_COUNT,
            lambda: self.total.__setitem__(cell, total),
            lambda: self.add(cell, amount),
        )


class ThreadCounts(NamedTuple):
    """The tables of a `Counts`."""

    transitions: SumTable
    visits: Table | None
    reward_sums: SumTable | None  # in the layout of `transitions`
    reward_squares: SumTable | None
    arrivals: Table | None

    @classmethod
    def allocate(cls, allocator: Allocator, counts: Counts) -> "ThreadCounts":
        if counts.compensation is None:
            zeros = jnp.zeros(counts.transitions.shape, jnp.float32)
            transitions = CompensatedSum(zeros, zeros).add_integers(
                counts.transitions, skip_barrier
            )
        else:
            transitions = CompensatedSum(counts.transitions, counts.compensation)
        reward_sums = reward_squares = None
        if (moments := counts.moments) is not None:
            sums = (
                x.reshape(counts.transitions.shape)
                for x in (moments.sums, moments.sums_compensation)
            )
            reward_sums = SumTable.allocate(allocator, *sums)
            reward_squares = SumTable.allocate(
                allocator, moments.squares, moments.squares_compensation
            )
        return cls(
            transitions=SumTable.allocate(allocator, *transitions),
            visits=allocator.allocate(counts.visits),
            reward_sums=reward_sums,
            reward_squares=reward_squares,
            arrivals=allocator.allocate(counts.arrivals),
        )

    def read_counts(self, contents: dict[Table, Array], before: Counts) -> Counts:
        """Invert `allocate`."""
        arrays: Any = read_arrays(self, contents)
        total, compensation = arrays.transitions
        if before.compensation is None:  # the float nearest to an int32 may be 2**31
            total, compensation = jnp.int32(jnp.uint32(total)) + jnp.int32(compensation), None
        moments = None
        if before.moments is not None:
            flat_shape = before.moments.sums.shape
            moments = RewardMoments(
                sums=arrays.reward_sums.total.reshape(flat_shape),
                squares=arrays.reward_squares.total,
                sums_compensation=arrays.reward_sums.compensation.reshape(flat_shape),
                squares_compensation=arrays.reward_squares.compensation,
            )
        return Counts(total, arrays.visits, moments, arrays.arrivals, compensation)

    def get_visits(self, rows: Rows, stage: Index, pair: Array) -> Array:
        """Return n, as a float."""
        if self.visits is None:
            return self._sum_row(rows, stage, pair)
        return jnp.float32(self.visits[stage, pair])

    def _sum_row(self, rows: Rows, stage: Index, pair: Array) -> Array:
        # Adding -0 changes no float, so the compiler drops that term.
        return rows.fold(
            stage, pair, lambda n, slot: n + self.transitions.total[slot.cell], jnp.float32(-0.0)
        )

    def add_transitions(
        self, cell: Cell, next_state: Array, amount: Array, reward_sum: Array | None
    ) -> None:
        """Count `amount` transitions of one cell, whose first index is the stage of the episode."""
        self.transitions.add_count(cell, amount)
        if self.reward_sums is not None and reward_sum is not None:
            self.reward_sums.add(cell, reward_sum)
        if (arrivals := self.arrivals) is not None:
            stage = cell[0]
            run_if(
                stage < len(arrivals), lambda: arrivals.add_atomically((stage, next_state), amount)
            )

    def add_visits(
        self, stage: Index, pair: Array, amount: Array, squared_reward_sum: Array | None
    ) -> None:
        if self.visits is not None and self.visits.dtype == jnp.int32:
            self.visits[stage, pair] += jnp.int32(amount)
        if self.reward_squares is not None and squared_reward_sum is not None:
            self.reward_squares.add((stage, pair), squared_reward_sum)

    def recount_shared_visits(self, rows: Rows, pair: Array) -> None:
        if self.visits is not None:
            self.visits[0, pair] = self._sum_row(rows, 0, pair)
