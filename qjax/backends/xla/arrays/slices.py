"""Ragged rows in a form that vectorises, known as sliced ELLPACK.

The rows are sorted by length, and grouped as the columns of *slices*. A table `[line, column]`
holds one slice below the other, each with as many lines as its longest row.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.backends.xla.arrays import fusion, lanes, reductions, views
from qjax.backends.xla.arrays.fusion import materialize
from qjax.model.ragged import Ragged
from qjax.model.stages import map_over_stages
from qjax.utils.pytree import STATIC, Node

COLUMN_COUNTS = (64, 32, 8)  # LLVM unrolls 16 into scalar code
MAX_PADDING_FRACTION = 0.15  # of the entries, which the widest slices may add


class RowLocations(NamedTuple):
    """The positions of some sparse rows along the last two axes of a table."""

    first_lines: Array
    columns: Array
    lengths: Array


class Slices(Node):
    """Each field has a first axis for the stage, until `at`. Pair = action · S + state."""

    successors: Array  # [line, column]
    line_slices: Array  # [line]: its slice. The last slice is empty, and has the unused lines
    pairs: Array  # [slice, column]
    first_lines: Array  # [slice]: its first line
    positions: Array  # [pair]: slice · columns + column
    lengths: Array  # [pair]
    max_row_length: int = field(metadata=STATIC)

    @classmethod
    def from_ragged(cls, rows: Ragged) -> tuple["Slices", Callable[[Array], Array]]:
        """Return the layout, and a function that converts a table `[stage, entry]` to it."""
        slices, entries = map_over_stages(_build_slices, rows)
        return slices, lambda table: map_over_stages(_take_entries, table, entries)

    def at(self, stage: views.Index) -> "Slices":
        return jax.tree.map(lambda table: views.read_entry(table, stage), self)

    def make_line_reader(self, table: Array) -> Callable[[views.Index], Array]:
        """Read `table[pair]` for the pairs that a line belongs to."""
        if len(table) == 1:
            return lambda _: table
        sliced = materialize(views.gather(table, self.pairs))
        return lambda line: views.read_entry(sliced, views.read_entry(self.line_slices, line))

    def sum_rows(
        self, term: Callable[[views.Index], list[Array]], pairs: Array | None = None
    ) -> list[Array]:
        """Sum `term(line)` over the row of each pair, or of each of `pairs`."""
        slices = materialize(self)
        totals = (slices._sum_in_order if fusion.is_on_cpu() else slices._sum_by_doubling)(term)
        positions = self.positions if pairs is None else views.gather(self.positions, pairs)
        return materialize([views.gather(table.ravel(), positions) for table in totals])

    def _sum_in_order(self, term: Callable[[views.Index], list[Array]]) -> list[Array]:
        def add_line(line: Array, totals: list[Array]) -> list[Array]:
            slice_index = views.read_entry(self.line_slices, line)
            both = zip(totals, term(line), strict=True)
            return [
                views.write_row(table, slice_index, views.read_entry(table, slice_index) + x)
                for table, x in both
            ]

        zeros = [views.allocate_zeros(self.pairs.shape, x.dtype) for x in term(0)]
        return lax.fori_loop(np.uint32(0), np.uint32(len(self.line_slices)), add_line, zeros)

    def _sum_by_doubling(self, term: Callable[[views.Index], list[Array]]) -> list[Array]:
        """Sum in few launches. A scatter would round differently from one call to the next."""

        def add_shifted(terms: Array, power: int) -> Array:
            is_same = (
                self.line_slices
                == jnp.pad(self.line_slices, (0, 2**power), constant_values=-1)[2**power :]
            )
            below = jnp.pad(terms, [(0, 2**power), (0, 0)])[2**power :]
            return terms + jnp.where(is_same[:, None], below, 0)

        is_used = self.line_slices[self.first_lines] == jnp.arange(len(self.first_lines))
        powers = range((self.max_row_length - 1).bit_length())
        return [
            jnp.where(
                is_used[:, None], functools.reduce(add_shifted, powers, terms)[self.first_lines], 0
            )
            for terms in reductions.map_first_axis(
                term, reductions.make_indices(len(self.line_slices))
            )
        ]

    def locate_rows(self, stages: Array, pairs: Array) -> RowLocations:
        positions = views.gather_clipped(self.positions, stages, pairs)
        lengths = views.gather_clipped(self.lengths, stages, pairs)
        slice_indices, columns = jnp.divmod(positions, self.pairs.shape[-1])
        first_lines = views.gather_clipped(self.first_lines, stages, slice_indices)
        return materialize(RowLocations(first_lines, columns, lengths))

    def read_rows(self, rows: RowLocations, table: Array, fill_value: int = 0) -> Array:
        """Read one row for each stage of `table[stage, line, column]`, as `[slot, stage]`."""
        first_lines, columns, lengths = (x[None] for x in rows)
        slots = jnp.arange(self.max_row_length, dtype=jnp.int32)[:, None]
        stages = reductions.make_indices(first_lines.size)[None]
        entries = views.gather_clipped(table, stages, first_lines + slots, columns)
        return materialize(jnp.where(slots < lengths, entries, fill_value))

    def find_used_cells(self) -> Array:
        """Return whether each cell `[line, column]` of one stage is within its row."""
        line_count, column_count = self.successors.shape
        lengths = jnp.zeros(self.pairs.size, jnp.int32).at[self.positions].max(self.lengths)
        slots = jnp.arange(line_count, dtype=jnp.int32) - self.first_lines[self.line_slices]
        return slots[:, None] < lengths.reshape(-1, column_count)[self.line_slices]

    def to_dense(self, table: Array, states: int) -> Array:
        """Convert one stage's table to `[S, pair]`."""
        zeros = jnp.zeros((states, len(self.positions)), table.dtype)
        return zeros.at[self.successors, self.pairs[self.line_slices]].add(table)


def _take_entries(table: Array, entries: Array) -> Array:
    return jnp.take(table, entries, mode="fill", fill_value=0)


def _build_slices(rows: Ragged) -> tuple[Slices, Array]:
    """Return the slices, and the index of each cell's entry, which is out of range for padding."""
    entries, starts = len(rows.pairs), rows.compute_row_offsets()
    starts, lengths = (
        lanes.pad_to_vectors(table.reshape(rows.shape).T.ravel(), *rows.shape)
        for table in (starts[:-1], jnp.diff(starts))
    )
    columns = next(
        (x for x in COLUMN_COUNTS if x * rows.max_row_length <= MAX_PADDING_FRACTION * entries),
        COLUMN_COUNTS[-1],
    )
    count = math.ceil(min(rows.max_nonempty_rows, len(lengths)) / columns) + 1
    order = jnp.argsort(-lengths).astype(jnp.int32)
    ranks = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=jnp.int32))
    pairs, row_lengths = (
        jnp.pad(table, (0, 2 * columns))[: count * columns].reshape(count, columns)
        for table in (order, lengths[order])
    )
    # No slice is deeper than the shortest row of the one before it.
    lines = jnp.arange(entries // columns + rows.max_row_length, dtype=jnp.int32)
    ends = row_lengths[:, 0].cumsum(dtype=jnp.int32)
    line_slices = jnp.searchsorted(ends[:-1], lines, "right").astype(jnp.int32)
    slots = (lines - (first_lines := ends - row_lengths[:, 0])[line_slices])[:, None]
    entry_indices = jnp.where(
        slots < row_lengths[line_slices], starts[pairs[line_slices]] + slots, entries
    )
    positions = jnp.minimum(ranks, count * columns - 1)
    successors = _take_entries(rows.states, entry_indices)
    slices = Slices(
        successors=successors,
        line_slices=line_slices,
        pairs=pairs,
        first_lines=first_lines,
        positions=positions,
        lengths=lengths,
        max_row_length=rows.max_row_length,
    )
    return slices, entry_indices
