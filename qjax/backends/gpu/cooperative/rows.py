"""One thread's view of a row of transitions, in each layout of `xla.executors.layouts`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from qjax.backends.gpu.simt.language import Index, Position, Table, fold_range, fold_vectors
from qjax.backends.xla.arrays.lanes import bisect_row
from qjax.backends.xla.executors.layouts import EllLayout, RowLayout, SlicedEllLayout

MAX_SCANNED_LENGTH = 9

type Cell = tuple[Index, Position, Index]  # indices into a table of transitions


class Slot(NamedTuple):
    cell: Cell
    successor: Position


def search_sorted(read: Callable[[Position], Array], length: int, value: Array) -> Array:
    """Count the entries up to `value`, in a sorted row whose last entry is above it."""
    if length <= MAX_SCANNED_LENGTH:
        return fold_vectors(length - 1, lambda count, k: count + (read(k) <= value), jnp.int32(0))
    return search_ragged(read, length, length, value)


def search_ragged(
    read: Callable[[Array], Array], length: Index, max_length: int, value: Array
) -> Array:
    """Search like `search_sorted`, in a row whose `length` differs between threads."""
    return bisect_row(lambda slot: read(jnp.minimum(slot, length - 1)), max_length, value)


class Rows(Protocol):
    """The rows of a table `[stage, slot, pair]`, with pair = action · S + state."""

    def fold[T](self, stage: Index, pair: Array, step: Callable[[T, Slot], T], initial: T) -> T:
        """Fold the slots of one row, in order."""

    def locate(self, stage: Index, pair: Array, next_state: Array) -> Cell: ...


def build_rows(layout: RowLayout, state_count: int) -> Rows:
    """`layout` holds tables in place of arrays."""
    if isinstance(layout, SlicedEllLayout):
        return _SlicedEllRows(layout.slices)
    if isinstance(layout, EllLayout):
        return _EllRows(layout.successors)  # type: ignore[arg-type]
    return _DenseRows(state_count)


@dataclass(frozen=True)
class _DenseRows:
    state_count: int

    def fold[T](self, stage: Index, pair: Array, step: Callable[[T, Slot], T], initial: T) -> T:
        return fold_vectors(
            self.state_count, lambda carry, k: step(carry, Slot((stage, k, pair), k)), initial
        )

    def locate(self, stage: Index, pair: Array, next_state: Array) -> Cell:
        return stage, next_state, pair


@dataclass(frozen=True)
class _EllRows:
    successors: Table

    def fold[T](self, stage: Index, pair: Array, step: Callable[[T, Slot], T], initial: T) -> T:
        def fold_slot(carry: T, slot: Position) -> T:
            return step(carry, Slot((stage, slot, pair), self.successors[stage, slot, pair]))

        return fold_vectors(self.successors.shape[1], fold_slot, initial)

    def locate(self, stage: Index, pair: Array, next_state: Array) -> Cell:
        slot = search_sorted(
            lambda k: self.successors[stage, k, pair], self.successors.shape[1], next_state - 1
        )
        return stage, slot, pair


@dataclass(frozen=True)
class _SlicedEllRows:
    slices: Any  # a `Slices` of tables

    def _locate_row(self, stage: Index, pair: Array) -> tuple[Array, Array, Array]:
        """Return the row's first line, its column and its length."""
        slices = self.slices
        slice_index, column = jnp.divmod(
            jnp.uint32(slices.positions[stage, pair]), slices.pairs.shape[-1]
        )
        return slices.first_lines[stage, slice_index], column, slices.lengths[stage, pair]

    def fold[T](self, stage: Index, pair: Array, step: Callable[[T, Slot], T], initial: T) -> T:
        first_line, column, length = self._locate_row(stage, pair)

        def fold_slot(carry: T, slot: Index) -> T:
            cell = stage, first_line + slot, column
            return step(carry, Slot(cell, self.slices.successors[cell]))

        return fold_range(length, fold_slot, initial)

    def locate(self, stage: Index, pair: Array, next_state: Array) -> Cell:
        first_line, column, length = self._locate_row(stage, pair)
        slot = search_ragged(
            lambda k: self.slices.successors[stage, first_line + k, column],
            length,
            self.slices.max_row_length,
            next_state - 1,
        )
        return stage, first_line + slot, column
