"""Lookups and writes at an index that differs from run to run.

All code indexes from the left, so arrays may end in a *lane* axis that holds many runs side
by side (of length 1 for a table that they share). With lanes, a lookup is a chain of selects,
which vectorises. Without them, it is a plain indexed read or write.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.backends.xla.arrays.fusion import is_on_cpu, materialize, prevent_constant_folding
from qjax.backends.xla.arrays.reductions import (
    VECTOR_LENGTH,
    fold_indices,
    loop_over_stages,
    make_indices,
)
from qjax.backends.xla.arrays.views import (
    Index,
    Table,
    allocate_zeros,
    cast_to_unsigned,
    expand_leading_axes,
    gather,
    make_view,
    read_entry,
)
from qjax.utils.compensated import CompensatedSum

# A model past either limit is faster run by run, with its own tables as the vectors.
MAX_STATES = 8
MAX_TRANSITIONS = 170  # of one stage

NARROW, WIDE = 32, 64  # lanes in a CPU batch: fewer do not vectorise, and more leave the cache
SEARCH_WAYS = 5
IN_BOUNDS = "promise_in_bounds"


def fits_in_lanes(states: int, actions: int) -> bool:
    """Whether a model is small enough to be run in lanes."""
    return states <= MAX_STATES and states**2 * actions <= MAX_TRANSITIONS


def select_entry(table: Table, index: Array) -> Array:
    """Read `table[index]`, where each lane has its own index."""
    if index.ndim == 0:
        return read_entry(table, index)
    first = read_entry(table, 0)
    index = expand_leading_axes(index, first.shape)
    first = jnp.broadcast_to(first, jnp.broadcast_shapes(first.shape, index.shape))
    return fold_indices(
        lambda out, k: jnp.where(index == k, read_entry(table, k), out), first, 1, len(table)
    )


def get_aligned_length(length: int, states: int, actions: int) -> int:
    return length if fits_in_lanes(states, actions) else length + -length % VECTOR_LENGTH


def pad_to_vectors(table: Array, states: int, actions: int, axis: int = -1) -> Array:
    """Pad an axis to whole vectors, if the model is too large to be run in lanes."""
    padding = get_aligned_length(table.shape[axis], states, actions) - table.shape[axis]
    widths = [(0, padding * (k == axis % table.ndim)) for k in range(table.ndim)]
    return materialize(jnp.pad(table, widths)) if padding else table


def search_row(table: Table, row: Array, value: Array) -> Array:
    """Count the entries of the sorted `table[row]` up to `value`. The last is above it."""
    size = len(make_view(table, 0))
    if row.ndim:
        entries, count = select_entry(table, row), jnp.zeros(value.shape, jnp.int32)
        return sum(((entries[k] <= value).astype(jnp.int32) for k in range(size - 1)), count)
    if not is_on_cpu():
        return (read_entry(table, row) <= value).sum(dtype=jnp.int32)
    return bisect_row(functools.partial(read_entry, table, row), size, value)


def bisect_row(read: Callable[[Array], Array], size: int, value: Array) -> Array:
    """Search one row like `search_row`, where `read` gives the last entry for any index past it."""
    count = jnp.int32(0)
    while size > 1:
        # Several probes at a time, as their reads overlap.
        step = -(-size // SEARCH_WAYS)
        probes = (read(count + k - 1) for k in range(step, size, step))
        count = materialize(
            count + step * sum((probe <= value).astype(jnp.int32) for probe in probes)
        )
        size = step
    return count


def select_per_stage(table: Array, index: Array) -> Array:
    """Read `table[h, index[h]]` for every stage h."""
    return select_rows(table[:, None], index, len(index))[0]


def select_rows(table: Array, index: Array, stages: int = 0) -> Array:
    """Read `table[h, :, index[h]]` as `[k, h]`, with zeros past the last stage.

    A table of one stage can serve several `stages`.
    """
    stages = stages or len(table)
    if table.size == 0:
        return jnp.zeros((table.shape[1], *index.shape), table.dtype)
    # A CPU copies long rows faster in a loop, which takes longer to compile than a gather.
    if index.ndim == 1 and (table.shape[1] == 1 or not is_on_cpu()):
        rows = table.at[make_indices(stages) % len(table), :, index[:stages].astype(jnp.uint32)]
        return materialize(jnp.pad(rows.get(mode=IN_BOUNDS).T, [(0, 0), (0, len(index) - stages)]))
    if index.ndim == 1:

        def copy_row(rows: Array, stage: Array) -> Array:
            row = lax.dynamic_slice(
                table, cast_to_unsigned(stage, 0, read_entry(index, stage)), (1, len(rows), 1)
            )
            return lax.dynamic_update_slice(rows, row[0], cast_to_unsigned(0, stage))

        return loop_over_stages(
            copy_row, allocate_zeros((table.shape[1], len(index)), table.dtype), stages
        )

    def select_column(rows: Array, k: Index) -> Array:
        return jnp.where(index[:, None] == k, lax.dynamic_index_in_dim(table, k, 2, False), rows)

    first = jnp.broadcast_to(table[:, :, 0], (stages, table.shape[1], index.shape[-1]))
    return fold_indices(select_column, first, 1, table.shape[2]).swapaxes(0, 1)


def set_per_stage(table: Array, index: Array, value: Array) -> Array:
    """Do `table[h, index[h]] = value[h]` for every stage h."""
    if index.ndim == 1 and is_on_cpu():
        return set_cell_per_stage(table, (index,), value)
    if index.ndim == 1:
        return _index_per_stage(table, (index,)).set(
            value[: len(table)], mode=IN_BOUNDS, unique_indices=True
        )
    is_selected = _compute_selection_mask(table, (index,))
    if not is_on_cpu():
        return jnp.where(is_selected, value[:, None], table)
    # A single select would compile to a masked store, which is slow on AMD cores.
    return jnp.where(is_selected, 0, table) + jnp.where(is_selected, value[:, None], 0)


def set_cell_per_stage(table: Array, indices: tuple[Array, ...], values: Array) -> Array:
    """Do `table[h, *indices[h]] = values[h]` for every stage h, for one run on a CPU."""
    return _write_per_stage(
        table, indices, lambda _, stage: read_entry(values, stage).astype(table.dtype)
    )


def add_per_stage(table: CompensatedSum, amounts: Array, index: Array) -> CompensatedSum:
    """Do `table[h, index[h]] += amounts[h]` for every stage h."""
    old = materialize(select_per_stage(table.total, index))
    addend = materialize(materialize(amounts) + select_per_stage(table.compensation, index))
    new = CompensatedSum.from_terms(old, addend, materialize)
    return CompensatedSum(
        total=set_per_stage(table.total, index, new.total),
        compensation=set_per_stage(table.compensation, index, new.compensation),
    )


def increment_per_stage(table: Array, *indices: Array) -> Array:
    """Do `table[h, *indices[h]] += 1` for every stage h."""
    if indices[0].ndim == 1 and is_on_cpu():
        return _write_per_stage(table, indices, lambda old, _: old + 1)
    if indices[0].ndim == 1:
        return _index_per_stage(table, indices).add(1, mode=IN_BOUNDS, unique_indices=True)
    if is_on_cpu():
        return table + _compute_selection_mask(table, indices).astype(table.dtype)
    # A product of zeros and ones takes a GPU one multiply-add for each count. If its compiler
    # could see them, it would instead hold every count + 1 in a register, and select.
    one = prevent_constant_folding(jnp.int32(0)) + 1
    factors = [
        jnp.where(is_selected, one, 0) for is_selected in _match_indices(table.shape[1:], indices)
    ]
    return table + functools.reduce(operator.mul, factors)


def add_across_stages(table: Array, amounts: Array, *indices: Array) -> Array:
    """Do `table[0, *indices[h]] += amounts[h]` for every stage h. The sums must be exact."""
    if amounts.ndim == 1 and not is_on_cpu():
        return table.at[0, *(index.astype(jnp.uint32) for index in indices)].add(amounts)

    def add_stage(table: Array, stage: Array) -> Array:
        amount, *cell = (read_entry(array, stage) for array in (amounts, *indices))
        if amounts.ndim > 1:
            is_selected = _compute_selection_mask(table, tuple(index[None] for index in cell))
            return table + jnp.where(is_selected, expand_leading_axes(amount, table.shape), 0)
        total = (read_entry(table, 0, *cell) + amount).reshape((1,) * table.ndim)
        return lax.dynamic_update_slice(table, total, cast_to_unsigned(0, *cell))

    return materialize(loop_over_stages(add_stage, table, len(amounts)))


def add_at(table: Array, indices: tuple[Array, ...], amounts: Array) -> Array:
    """Do `table[indices] += amounts`, for one run's integers. A scalar index serves all."""
    if not is_on_cpu():
        return _index_clipped(table, indices).add(amounts)
    return _write_at(table, indices, len(amounts), lambda old, k: old + read_entry(amounts, k))


def set_at(table: Array, indices: tuple[Array, ...], values: Array, where: Array) -> Array:
    """Do `table[indices] = values` for some of one run's cells, which all differ."""
    if not is_on_cpu():
        columns = jnp.where(where, indices[-1], table.shape[-1])
        return table.at[jnp.minimum(indices[0], len(table) - 1), *indices[1:-1], columns].set(
            values, mode="drop"
        )

    def select_value(old: Array, k: Array) -> Array:
        return jnp.where(read_entry(where, k), read_entry(values, k), old)

    return _write_at(table, indices, len(values), select_value)


def _index_clipped(table: Array, indices: tuple[Array, ...]) -> Any:
    return table.at[tuple(jnp.minimum(x, n - 1) for x, n in zip(indices, table.shape, strict=True))]


def _index_per_stage(table: Array, indices: tuple[Array, ...]) -> Any:
    return table.at[make_indices(len(table)), *(index.astype(jnp.uint32) for index in indices)]


def _compute_selection_mask(table: Array, indices: tuple[Array, ...]) -> Array:
    shape = table.shape[1 : len(indices) + 1]
    # One comparison is faster, but in a narrow batch LLVM unrolls so short a loop into scalar code.
    if table.shape[-1] >= WIDE:
        flat = materialize(jnp.ravel_multi_index(indices, shape, mode="ignore"))
        entry_indices = np.arange(math.prod(shape), dtype=np.int32).reshape(1, *shape, 1)
        return entry_indices == jnp.expand_dims(flat, range(1, len(indices) + 1))
    return functools.reduce(operator.and_, _match_indices(shape, indices))


def _match_indices(shape: tuple[int, ...], indices: tuple[Array, ...]) -> list[Array]:
    """For each index `[stage, lane]`, whether it names each entry along its own axis."""
    entry_indices = np.indices(shape[: len(indices)], np.int32, sparse=True)
    axes = range(1, len(indices) + 1)
    return [
        axis_indices[None, ..., None] == jnp.expand_dims(index, axes)
        for axis_indices, index in zip(entry_indices, indices, strict=True)
    ]


def _write_per_stage(
    table: Array, indices: tuple[Array, ...], update: Callable[[Array, Array], Array]
) -> Array:
    return _write_at(table, (None, *indices), len(table), update)


def _write_at(
    table: Array,
    indices: tuple[Array | None, ...],
    count: int,
    update: Callable[[Array, Array], Array],
) -> Array:
    """Write for each k below `count`. An index is an array over k, a scalar, or None for k."""

    def write_entry(table: Array, k: Array) -> Array:
        cell = [k if x is None else read_entry(x, k) if x.ndim else x for x in indices]
        value = update(read_entry(table, *cell), k).reshape((1,) * table.ndim)
        return lax.dynamic_update_slice(table, value, cast_to_unsigned(*cell))

    return loop_over_stages(write_entry, table, count)


def gather_by_slot(values: Array, successors: Array, pairs: Array | None = None) -> Array:
    """Gather the value of each slot from `values[S, 1]` or `values[S, pair]`.

    Slots are the first axis, and pairs the second, unless `pairs` says whose each slot is.
    """
    if values.ndim == 2 and values.shape[1] > 1:
        if pairs is None:
            pairs = expand_leading_axes(
                jnp.arange(values.shape[1], dtype=jnp.int32), successors.shape
            )
        successors = successors * values.shape[1] + pairs
    return materialize(gather(values.ravel(), successors))
